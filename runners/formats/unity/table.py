"""Turns the records of a Unity file into arrays, one row for each, and finds their spaces."""

from typing import Any, NamedTuple

import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Space, Tuple
from numpy.typing import NDArray

from agents import spaces
from replay_memory.records import Tree
from runners.formats.unity import sensors
from runners.formats.unity.frames import FormatError, Frames, LimitError

MAX_DECODED_BYTES = 2 * 2**30
MAX_RECORD_VALUES = 2**22
MAX_SENSORS = 256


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
    """A first pass over the records finds their size, and only a second one decodes them."""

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


def _sensors(first: Any) -> dict[int, sensors.Sensor]:
    """Returns the decoders of the observations that have a size, by their place in a record."""
    if len(first.info.observations) > MAX_SENSORS:
        raise LimitError(f"a record's observations are over the limit of {MAX_SENSORS}")
    found = map(sensors.sensor, first.info.observations)
    if not (by_place := {index: sensor for index, sensor in enumerate(found) if sensor}):
        raise FormatError("its first record holds no observation")
    return by_place
