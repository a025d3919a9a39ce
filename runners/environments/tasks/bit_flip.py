"""The task with which Andrychowicz et al. 2017 introduce hindsight replay."""

from typing import Annotated, Any

import gymnasium
import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray

from agents.settings import Count, Limit, normalise

Bits = NDArray[np.int8]


class BitFlip(gymnasium.Env[dict[str, Bits], int]):
    """Each action flips one bit of a random row, which has to become another random row.

    A step costs 1 unless it reaches the goal. An episode ends there, or after `bits` steps.
    """

    def __init__(self, bits: int = 15) -> None:
        self.max_episode_steps = bits = normalise(
            "BitFlip's bits", Annotated[Count, Limit(10_000)], bits
        )
        keys = "observation", "achieved_goal", "desired_goal"
        self.observation_space = spaces.Dict({key: spaces.MultiBinary(bits) for key in keys})
        self.action_space = spaces.Discrete(bits)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[dict[str, Bits], dict[str, Any]]:
        super().reset(seed=seed)
        self._row, self._goal = self.np_random.integers(
            2, size=(2, self.max_episode_steps), dtype=np.int8
        )
        self._time = 0
        return self._observe(), {}

    def step(self, action: int) -> tuple[dict[str, Bits], float, bool, bool, dict[str, Any]]:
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
