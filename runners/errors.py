"""Ways in which a run ends early. A user's mistake is an `agents.InputError` instead."""

from runners.support.errors import Interrupted, OutOfTime, RunError

__all__ = ["Interrupted", "OutOfTime", "RunError"]
