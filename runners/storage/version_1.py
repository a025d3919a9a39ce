"""Reads the checkpoints of format version 1 as those of today."""

import re
from collections.abc import Iterable
from typing import Any

from agents.policy import version_1
from agents.policy.tensor_file import Arrays

_MOVED = [
    *version_1.MOVED_PARAMETERS,
    # What lay among the counters of an agent with reward signals or cloning.
    (r"^agent/counters/agent/", "agent/counters/"),
    (r"^agent/counters/signals/", "agent/signals/"),
    (r"^agent/counters/cloning/", "agent/cloning_optimizer/"),
    (r"^agent/counters/expert/", "agent/demonstrations/"),
]
# An optimizer's state for statistics, which was always zero, and a copy of the last rewards.
_DROPPED = re.compile(r"agent/optimizer_state/.*\binput_moments/.*|loop/pending/stack/rewards")


def state(saved: Arrays, wanted: Iterable[str]) -> Arrays:
    wanted = set(wanted)
    arrays = version_1.moved(saved, wanted, _MOVED)
    return {p: array for p, array in arrays.items() if p in wanted or not _DROPPED.fullmatch(p)}


def tracks(saved: dict[str, Any], wanted: Iterable[str]) -> dict[str, Any]:
    return version_1.moved(saved, wanted, _MOVED)


def metric_sums(totals: dict[str, float], updates: int) -> list[Any]:
    """Adds each metric's count: the updates, or for 'loss/a' those that 'new_updates/a' counts."""
    counts = {
        name: int(totals.get(f"new_updates/{name.partition('/')[2]}", updates)) for name in totals
    }
    return [totals, updates, counts]
