"""Small built-in tasks.

`Goal1D` and `Memory1D` show within seconds whether an agent can learn at all, and `TMaze` how long
it remembers. The only reward of the others lies far beyond the reach of random play.
"""

import abc
from typing import Annotated, Any

import gymnasium
import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray

from agents.errors import InputError
from agents.settings import Count, Limit, Multiplier, Natural, Positive, normalise

_STEP_COST, _PRIZE = 0.01, 1.06

_ActionCount = Annotated[Natural, Limit(100)]
_StepResult = tuple[Any, float, bool, bool, dict[str, Any]]
Bits = NDArray[np.int8]


class _Task(gymnasium.Env[Any, Any], abc.ABC):
    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        super().reset(seed=seed)
        self._time = 0
        self._begin()
        return self._observe(), {}

    @abc.abstractmethod
    def _begin(self) -> None: ...

    @abc.abstractmethod
    def _observe(self) -> Any: ...


class Goal1D(_Task):
    """Move every position from 0 to the wall, at -1 or 1, that the observation shows.

    There is a position for each `continuous` action and each two-way `discrete` one. Positions are
    not observed, and there is no time limit. The task is that of Unity ML-Agents' tests.
    """

    def __init__(
        self, continuous: int = 0, discrete: int = 1, step_size: float = 0.2, image: bool = False
    ) -> None:
        self._continuous = normalise("The goal task's continuous", _ActionCount, continuous)
        self._discrete = normalise("The goal task's discrete", _ActionCount, discrete)
        self._step_size = normalise("The goal task's step_size", Positive, step_size)
        if not (self._continuous or self._discrete):
            raise InputError("The goal task needs an action. Make continuous or discrete 1.")
        self._shape = (20, 20, 3) if image else (1,)
        self.observation_space = spaces.Box(-1.0, 1.0, self._shape)
        parts: dict[str, spaces.Space[Any]] = {}
        if self._continuous:
            parts["continuous"] = spaces.Box(-1.0, 1.0, (self._continuous,))
        if count := self._discrete:
            parts["discrete"] = (
                spaces.MultiDiscrete([2] * count) if count > 1 else spaces.Discrete(2)
            )
        self.action_space = spaces.Dict(parts) if len(parts) == 2 else parts.popitem()[1]

    def _begin(self) -> None:
        self._goal = float(self.np_random.choice([-1, 1]))
        self._positions = np.zeros(self._continuous + self._discrete)

    def step(self, action: Any) -> _StepResult:
        is_hybrid = isinstance(action, dict)
        move = np.hstack([action["continuous"], action["discrete"]] if is_hybrid else [action])
        move, size = move.astype(float), self._step_size
        move[self._continuous :] = np.where(move[self._continuous :], size, -size)
        # Rounding keeps five steps of 0.2 on the wall, in any order and in float32.
        self._positions = np.clip(self._positions + np.clip(move, -size, size), -1, 1).round(6)
        self._time += 1
        arrived = bool((np.abs(self._positions) == 1).all())
        reward = _PRIZE * self._goal * self._positions.mean() if arrived else -_STEP_COST
        return self._observe(), float(reward), arrived, False, {}

    def _observe(self) -> NDArray[np.float32]:
        return np.full(self._shape, self._goal, np.float32)


class Memory1D(Goal1D):
    """The goal shows only until the positions have together moved twice."""

    def _observe(self) -> NDArray[np.float32]:
        return super()._observe() * (len(self._positions) * self._time <= 2)


class TMaze(_Task):
    """The passive T-maze of Ni et al. 2023. Only the first observation says which way to turn.

    The actions are right, up, left and down. The junction lies `length` steps to the right, and
    each step behind that pace costs 1 / `length`. The step after that pays 1 in the goal's arm.
    """

    def __init__(self, length: int = 10) -> None:
        self._length = normalise("The T-maze's length", Multiplier, length)
        self.max_episode_steps = self._length + 1
        self.observation_space = spaces.Box(-1.0, 1.0, (2,))
        self.action_space = spaces.Discrete(4)

    def _begin(self) -> None:
        self._goal, self._x = 1 if self.np_random.random() < 0.5 else -1, 0

    def step(self, action: int) -> _StepResult:
        self._time += 1
        if self._time > self._length:
            is_right = self._x == self._length and action == 2 - self._goal
            return self._observe(), float(is_right), True, False, {}
        self._x = max(self._x + (1, 0, -1, 0)[action], 0)
        return self._observe(), -(self._x < self._time) / self._length, False, False, {}

    def _observe(self) -> NDArray[np.float32]:
        return np.array([self._x == self._length, 0 if self._time else self._goal], np.float32)


class LongCorridor(_Task):
    """Each of `length` rooms has two doors. One leads on and the other back, in a fixed pattern.

    The observation is the room, one-hot. Leaving the last room pays 1 and ends the episode, which
    otherwise lasts half as many steps again as there are rooms.
    """

    def __init__(self, length: int = 40) -> None:
        self._length = normalise("The corridor's length", Multiplier, length)
        self._onward = np.random.default_rng(0).integers(2, size=self._length)
        self.max_episode_steps = self._length + self._length // 2
        self.observation_space = spaces.Box(0.0, 1.0, (self._length + 1,))
        self.action_space = spaces.Discrete(2)

    def _begin(self) -> None:
        self._room = 0

    def step(self, action: int) -> _StepResult:
        self._room = max(self._room + (1 if action == self._onward[self._room] else -1), 0)
        self._time += 1
        is_out, is_late = self._room == self._length, self._time >= self.max_episode_steps
        return self._observe(), float(is_out), is_out, is_late, {"room": self._room}

    def _observe(self) -> NDArray[np.float32]:
        return np.eye(1, self._length + 1, self._room, np.float32)[0]


class Darts(_Task):
    """One throw at an observed point. It pays 1 if every coordinate is within `tolerance`."""

    def __init__(self, dimensions: int = 4, tolerance: float = 0.1) -> None:
        self.tolerance = normalise("The darts' tolerance", Positive, tolerance)
        self._shape = (normalise("The darts' dimensions", Multiplier, dimensions),)
        self.observation_space = self.action_space = spaces.Box(-1.0, 1.0, self._shape)
        self.max_episode_steps = 1

    def _begin(self) -> None:
        self._target = self.np_random.uniform(-0.8, 0.8, self._shape).astype(np.float32)

    def step(self, action: NDArray[np.float32]) -> _StepResult:
        is_hit = np.abs(action - self._target).max() <= self.tolerance
        return self._target, float(is_hit), True, False, {}

    def _observe(self) -> NDArray[np.float32]:
        return self._target


class BitFlip(_Task):
    """Each action flips one bit of a random row, which has to become another random row.

    A step costs 1 unless it reaches the goal. An episode ends there, or after `bits` steps.
    Andrychowicz et al. 2017 introduce hindsight replay with this task.
    """

    def __init__(self, bits: int = 15) -> None:
        self.max_episode_steps = bits = normalise(
            "BitFlip's bits", Annotated[Count, Limit(10_000)], bits
        )
        keys = "observation", "achieved_goal", "desired_goal"
        self.observation_space = spaces.Dict({key: spaces.MultiBinary(bits) for key in keys})
        self.action_space = spaces.Discrete(bits)

    def _begin(self) -> None:
        self._row, self._goal = self.np_random.integers(
            2, size=(2, self.max_episode_steps), dtype=np.int8
        )

    def step(self, action: int) -> _StepResult:
        self._row[action] ^= 1
        self._time += 1
        is_success = bool(self.compute_terminated(self._row, self._goal, {}))
        is_late = self._time >= self.max_episode_steps
        return self._observe(), is_success - 1.0, is_success, is_late, {"is_success": is_success}

    def compute_terminated(self, achieved_goal: Bits, desired_goal: Bits, info: Any) -> Any:
        return (achieved_goal == desired_goal).all(-1)

    def compute_reward(self, achieved_goal: Bits, desired_goal: Bits, info: Any) -> Any:
        return self.compute_terminated(achieved_goal, desired_goal, info) - 1.0

    def _observe(self) -> dict[str, Bits]:
        row, goal = self._row.copy(), self._goal.copy()
        return {"observation": row, "achieved_goal": row, "desired_goal": goal}
