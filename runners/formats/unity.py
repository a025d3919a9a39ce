"""Reads the episodes in the .demo files that Unity ML-Agents records."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Space, Tuple
from numpy.typing import NDArray

from agents import spaces
from agents.errors import InputError
from agents.imitation.demonstrations import Alignment
from replay_memory.records import Tree
from runners.formats.recordings import Recording, Trajectory
from runners.formats.unity_messages import FormatError, Frames, LimitError, Sensor, sensor_for
from runners.support.files import naming_the_file

MAX_DECODED_BYTES = 2 * 2**30
MAX_RECORD_VALUES = 2**22
MAX_SENSORS = 256
MAX_FILE_BYTES = 256 * 2**20


class Actions(NamedTuple):
    """`width` real numbers, then one choice from each branch."""

    width: int
    branches: list[int]

    @property
    def size(self) -> int:
        return self.width + len(self.branches)

    def space(self) -> Space[Any]:
        sizes = self.branches
        choices = Discrete(sizes[0]) if len(sizes) == 1 else MultiDiscrete(sizes)
        return self._join(Box(-1.0, 1.0, (self.width,)), choices, Dict)

    def decode(self, action: Any) -> list[float]:
        """Returns a record's values, or none if it holds no action."""
        values = [*action.continuous, *action.discrete]
        fits = not values or len(action.continuous) == self.width
        values = values or list(action.legacy)
        if values and not (fits and len(values) == self.size):
            raise FormatError(
                f"an action does not hold the {self.width} continuous and {len(self.branches)} "
                "discrete values that the file declares"
            )
        return values

    def split(self, rows: NDArray[np.float64]) -> Tree:
        reals, choices = rows[:, : self.width], rows[:, self.width :]
        try:
            whole = spaces.as_array(choices, np.dtype(np.int64))
        except ValueError:
            raise FormatError("a discrete action is not a whole number") from None
        whole = whole[:, 0] if len(self.branches) == 1 else whole
        return self._join(reals.astype(np.float32), whole, dict)

    def _join(self, reals: Any, choices: Any, mapping: Any) -> Any:
        if self.width and self.branches:
            return mapping(continuous=reals, discrete=choices)
        return reals if self.width else choices


class Table:
    """Arrays with a row for each record. A first pass finds their size, and a second decodes."""

    def __init__(self, frames: Frames) -> None:
        self._actions = _declared_actions(frames.brain)
        masks = [bool(pair.info.blocked) for pair in frames]
        if not masks:
            raise FormatError("it holds no records")
        self._sensors = _sensors(next(iter(frames)))
        self._mask_size = sum(self._actions.branches) if any(masks) else 0
        self._check_size(count := len(masks))
        self._seen = [np.empty((count, *s.shape), np.float32) for s in self._sensors.values()]
        self._legal = np.ones((count, self._mask_size), np.int8)
        self._chosen = np.zeros((count, self._actions.size))
        self.rewards = np.empty(count)
        self.has_action, self.done, self.timed_out = np.zeros((3, count), bool)
        for row, pair in enumerate(frames):
            try:
                self._fill(row, pair)
            except FormatError as error:
                raise FormatError(f"in record {row + 1}, {error}") from None
        self._check_finite()

    def observations(self) -> tuple[Space[Any], Tree]:
        boxes = [sensor.space() for sensor in self._sensors.values()]
        space: Space[Any] = Tuple(boxes) if len(boxes) > 1 else boxes[0]
        seen = tuple(self._seen) if len(boxes) > 1 else self._seen[0]
        if not self._mask_size:
            return space, seen
        masked = Dict({"observation": space, spaces.MASK: MultiBinary(self._mask_size)})
        return masked, {"observation": seen, spaces.MASK: self._legal}

    def actions(self) -> tuple[Space[Any], Tree]:
        return self._actions.space(), self._actions.split(self._chosen)

    def _check_size(self, count: int) -> None:
        values = sum(sensor.cost for sensor in self._sensors.values())
        values += self._mask_size + self._actions.size
        if values > MAX_RECORD_VALUES:
            raise LimitError(
                f"a record would decode to {values:,} values, over the limit of "
                f"{MAX_RECORD_VALUES:,}"
            )
        if (size := 4 * values * count) > MAX_DECODED_BYTES:
            raise LimitError(
                f"it would decode to {size >> 20:,} MiB, over the limit of "
                f"{MAX_DECODED_BYTES >> 20:,} MiB"
            )

    def _fill(self, row: int, pair: Any) -> None:
        info = pair.info
        self.rewards[row], self.done[row] = info.reward, info.done
        self.timed_out[row] = info.max_step_reached
        if len(info.observations) <= max(self._sensors):
            raise FormatError("an observation is missing")
        for seen, (index, sensor) in zip(self._seen, self._sensors.items(), strict=True):
            seen[row] = sensor.decode(info.observations[index])
        if self._mask_size and info.blocked:
            if len(info.blocked) != self._mask_size:
                raise FormatError(
                    f"the mask covers {len(info.blocked)} of {self._mask_size} choices"
                )
            self._legal[row] = np.logical_not(info.blocked)
        if values := self._actions.decode(pair.action):
            self._chosen[row], self.has_action[row] = values, True

    def _check_finite(self) -> None:
        parts: list[tuple[str, Any]] = [("an observation", seen) for seen in self._seen]
        for name, array in (*parts, ("an action", self._chosen), ("a reward", self.rewards)):
            if not np.isfinite(array).all():
                raise FormatError(f"{name} is NaN or infinite")


def _declared_actions(brain: Any) -> Actions:
    spec, legacy = brain.spec, list(brain.sizes)
    if spec.width or spec.num_branches:
        actions = Actions(spec.width, list(spec.sizes) if spec.num_branches else [])
        if len(actions.branches) != spec.num_branches:
            raise FormatError(f"it declares {spec.num_branches} branches, but not as many sizes")
    else:
        actions = Actions(sum(legacy[:1]), []) if brain.is_continuous else Actions(0, legacy)
    if actions.width < 0 or not actions.size or min(actions.branches, default=1) < 1:
        raise FormatError("it declares no actions, or some of an impossible size")
    return actions


def _sensors(first: Any) -> dict[int, Sensor]:
    """Returns the decoders of the observations that have a size, by their place in a record."""
    if len(first.info.observations) > MAX_SENSORS:
        raise LimitError(f"a record's observations are over the limit of {MAX_SENSORS}")
    found = map(sensor_for, first.info.observations)
    if not (by_place := {index: sensor for index, sensor in enumerate(found) if sensor}):
        raise FormatError("its first record holds no observation")
    return by_place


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
        with naming_the_file("read", path):
            if path.stat().st_size > MAX_FILE_BYTES:
                raise LimitError(f"it is over the limit of {MAX_FILE_BYTES >> 20} MiB")
            frames = Frames(path.read_bytes())
        table = Table(frames)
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


def _episodes(table: Table, seen: Tree, chosen: Tree, lag: int) -> Iterator[Trajectory]:
    """Step t leads from record t to record t + 1, by the action in record t + `lag`.

    With a lag, a done record closes its episode. Without, it already shows the next one's start,
    from which a step that timed out must not bootstrap.
    """
    if lag:
        is_step = table.has_action[1:] & ~table.done[:-1]
    else:
        is_step = table.has_action[:-1] & ~(table.done & table.timed_out)[1:]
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
