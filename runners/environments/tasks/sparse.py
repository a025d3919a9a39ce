"""Two small tasks whose only reward lies far beyond the reach of random play."""

from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray

from agents.settings import Multiplier, Positive, normalise


class LongCorridor(gymnasium.Env[NDArray[np.float32], int]):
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

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[NDArray[np.float32], dict[str, Any]]:
        super().reset(seed=seed)
        self._room = self._time = 0
        return self._observe(), {}

    def step(self, action: int) -> tuple[NDArray[np.float32], float, bool, bool, dict[str, Any]]:
        self._room = max(self._room + (1 if action == self._onward[self._room] else -1), 0)
        self._time += 1
        is_out, is_late = self._room == self._length, self._time >= self.max_episode_steps
        return self._observe(), float(is_out), is_out, is_late, {"room": self._room}

    def _observe(self) -> NDArray[np.float32]:
        return np.eye(1, self._length + 1, self._room, np.float32)[0]


class Darts(gymnasium.Env[NDArray[np.float32], NDArray[np.float32]]):
    """One throw at an observed point. It pays 1 if every coordinate is within `tolerance`."""

    def __init__(self, dimensions: int = 4, tolerance: float = 0.1) -> None:
        self.tolerance = normalise("The darts' tolerance", Positive, tolerance)
        self._shape = (normalise("The darts' dimensions", Multiplier, dimensions),)
        self.observation_space = self.action_space = spaces.Box(-1.0, 1.0, self._shape)
        self.max_episode_steps = 1

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[NDArray[np.float32], dict[str, Any]]:
        super().reset(seed=seed)
        self._target = self.np_random.uniform(-0.8, 0.8, self._shape).astype(np.float32)
        return self._target, {}

    def step(
        self, action: NDArray[np.float32]
    ) -> tuple[NDArray[np.float32], float, bool, bool, dict[str, Any]]:
        is_hit = np.abs(action - self._target).max() <= self.tolerance
        return self._target, float(is_hit), True, False, {}
