"""Two tiny tasks that show within seconds whether an agent can learn at all."""

from typing import Annotated, Any

import gymnasium
import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray

from agents.errors import InputError
from agents.settings import Limit, Natural, Positive, normalise

_STEP_COST, _PRIZE = 0.01, 1.06

_ActionCount = Annotated[Natural, Limit(100)]


class Goal1D(gymnasium.Env[NDArray[np.float32], Any]):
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

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[NDArray[np.float32], dict[str, Any]]:
        super().reset(seed=seed)
        self._goal, self._time = float(self.np_random.choice([-1, 1])), 0
        self._positions = np.zeros(self._continuous + self._discrete)
        return self._observe(), {}

    def step(self, action: Any) -> tuple[NDArray[np.float32], float, bool, bool, dict[str, Any]]:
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
