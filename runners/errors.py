"""Ways in which a run ends early. A user's mistake is an `agents.InputError` instead."""

import signal

__all__ = ["Interrupted", "RunError"]


class RunError(RuntimeError):
    """The run cannot go on. Its last good checkpoint stays."""


class Interrupted(KeyboardInterrupt):
    """A signal stopped the run, after it had saved."""

    def __init__(self, signal_number: int, env_steps: int) -> None:
        super().__init__(
            f"Stopped by {signal.Signals(signal_number).name} and saved at step {env_steps:,}."
        )
        self.signal_number = signal_number
