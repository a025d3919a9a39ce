"""Reads the runs of older format versions as those of today. No other file knows their formats.

Agents' descriptions and parameters are upgraded by `agents.policy.upgrade`.
"""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from agents.policy import tensor_file, upgrade
from agents.policy.tensor_file import Arrays, Contents

# Each is a pattern and its replacement.
_RENAMED_IN_3 = [
    (r"^(state/)?loop/fault$", r"\1loop/error_flag"),
    (r"^(state/)?loop/ring\b", r"\1loop/buffer_state"),
    (r"^environments/course\b", "environments/curricula_state"),
]
_MOVED_IN_2 = [
    *upgrade.MOVED_PARAMETERS,
    # What lay among the counters of an agent with reward signals or cloning.
    (r"^agent/counters/agent/", "agent/counters/"),
    (r"^agent/counters/signals/", "agent/signals/"),
    (r"^agent/counters/cloning/", "agent/cloning_optimizer/"),
    (r"^agent/counters/expert/", "agent/demonstrations/"),
]
# An optimizer's state for statistics, which was always zero, and a copy of the last rewards.
_DROPPED_IN_2 = re.compile(r"agent/optimizer_state/.*\binput_moments/.*|loop/pending/stack/rewards")


def checkpoint(saved: Contents) -> Contents:
    """Upgrades all that does not depend on the agent. `state` does the rest."""
    if saved.version >= 3:
        return saved
    header = {**saved.header, "tracks": _renamed(saved.header["tracks"])}
    sums = header.pop("tally")
    header["metric_sums"] = _with_counts(*sums) if saved.version == 1 else sums
    return saved._replace(header=header, arrays=_renamed(saved.arrays))


def state(
    saved: Contents, paths: Iterable[str], track_paths: Iterable[str]
) -> tuple[Arrays, dict[str, Any]]:
    """Returns a checkpoint's arrays and its tracks' chunks, given the paths that are wanted."""
    arrays, tracks = tensor_file.section(saved.arrays, "state"), saved.header["tracks"]
    if saved.version > 1:
        return arrays, tracks
    arrays = upgrade.moved(arrays, paths := set(paths), _MOVED_IN_2)
    kept = {p: array for p, array in arrays.items() if p in paths or not _DROPPED_IN_2.fullmatch(p)}
    return kept, upgrade.moved(tracks, track_paths, _MOVED_IN_2)


def _renamed(by_path: Mapping[str, Any]) -> dict[str, Any]:
    for old, new in _RENAMED_IN_3:
        by_path = {re.sub(old, new, path): entry for path, entry in by_path.items()}
    return dict(by_path)


def _with_counts(totals: dict[str, float], updates: int) -> list[Any]:
    """Adds each metric's count: the updates, or for 'loss/a' those that 'new_updates/a' counts."""
    counts = {
        name: int(totals.get(f"new_updates/{name.partition('/')[2]}", updates)) for name in totals
    }
    return [totals, updates, counts]
