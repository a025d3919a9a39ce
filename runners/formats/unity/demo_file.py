"""Reads the episodes in the .demo files that Unity ML-Agents records."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np

from agents.errors import InputError
from agents.imitation.demonstrations import Alignment
from replay_memory.records import Tree
from runners.formats.recordings import Recording, Trajectory
from runners.formats.unity.frames import FormatError, Frames, LimitError
from runners.formats.unity.table import Table

MAX_FILE_BYTES = 256 * 2**20


class Demo(NamedTuple):
    """`records` and `reward_sum` cover every record, also those that form no step."""

    recording: Recording
    records: int
    reward_sum: float
    alignment: Alignment


def files(path: Path) -> list[Path]:
    if path.is_file():
        return [path]
    if not (found := sorted(file for file in path.glob("*.demo") if file.is_file())):
        raise InputError(
            f"There is no .demo file at {path}. Name one, or a folder that holds some."
        )
    return found


def read(path: Path, alignment: Alignment = "auto") -> Demo:
    """`alignment` says which record holds the action chosen at a record's observation."""
    try:
        table = Table(Frames(_contents(path)))
        (observation_space, seen), (action_space, chosen) = table.observations(), table.actions()
    except LimitError as error:
        raise InputError(
            f"{path} is too large for a Unity recording: {error}. Record shorter files, or "
            "smaller observations."
        ) from None
    except FormatError as error:
        raise InputError(
            f"Cannot read {path} as a Unity recording: {error}. Give a whole .demo file, as "
            "ML-Agents wrote it."
        ) from None
    if alignment == "auto":
        alignment = "next" if table.has_action[-1] else "same"
    episodes = list(_episodes(table, seen, chosen, lag=int(alignment == "next")))
    recording = Recording(str(path), observation_space, action_space, episodes)
    return Demo(recording, len(table.rewards), float(table.rewards.sum()), alignment)


def _contents(path: Path) -> bytes:
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise LimitError(f"it is over the limit of {MAX_FILE_BYTES >> 20} MiB")
        return path.read_bytes()
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None


def _episodes(table: Table, seen: Tree, chosen: Tree, lag: int) -> Iterator[Trajectory]:
    """Step t leads from record t to record t + 1, by the action in record t + `lag`.

    With a lag, a done record closes its episode. Without, it already shows the next one's start.
    """
    is_step = table.has_action[1:] & ~table.done[:-1] if lag else table.has_action[:-1]
    goes_on = is_step[:-1] & is_step[1:] & ~table.done[1:-1]
    firsts = np.flatnonzero(is_step & ~np.append(False, goes_on))
    ends = np.flatnonzero(is_step & ~np.append(goes_on, False)) + 1
    for first, end in zip(firsts.tolist(), ends.tolist(), strict=True):
        yield Trajectory(
            observations=_rows(seen, first, end + 1),
            actions=_rows(chosen, first + lag, end + lag),
            rewards=table.rewards[first + 1 : end + 1],
            terminated=bool(table.done[end] and not table.timed_out[end]),
        )


def _rows(tree: Tree, start: int, stop: int) -> Tree:
    return jax.tree.map(lambda leaf: leaf[start:stop], tree)
