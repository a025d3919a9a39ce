"""A small task whose only reward lies far beyond the reach of random play."""

from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray

from agents.settings import Count, normalise


class Corridor(gymnasium.Env[NDArray[np.float32], int]):
    """Each of `length` rooms has two doors. One leads on and the other back, in a fixed pattern.

    The observation is the room, one-hot. Leaving the last room pays 1 and ends the episode, which
    otherwise lasts half as many steps again as there are rooms.
    """

    def __init__(self, length: int = 40) -> None:
        self._length = normalise("The corridor's length", Count, length)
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
