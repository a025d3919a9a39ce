"""Calls a goal environment's `compute_reward` and `compute_terminated` on batches."""

from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

from agents import spaces
from agents.errors import InputError
from replay_memory.goals import ACHIEVED, DESIRED
from replay_memory.records import Tree
from runners.environments.host import wrappers

REWARD, TERMINATED = "compute_reward", "compute_terminated"


class GoalMethods:
    """Each gets empty infos. One that takes no batches is called for each row."""

    def __init__(self, env: Any) -> None:
        self._methods = {name: wrappers.attribute(env, name) for name in (REWARD, TERMINATED)}
        self.names = [name for name, method in self._methods.items() if callable(method)]
        self._takes_batches = {name: self._try(name, env.observation_space) for name in self.names}

    def call(self, name: str, achieved: Tree, desired: Tree) -> NDArray[Any]:
        method, size = self._methods[name], spaces.batch_size(achieved)
        if self._takes_batches[name]:
            return np.asarray(method(achieved, desired, np.array([{}] * size)))
        rows = (jax.tree.map(lambda x, i=i: x[i], (achieved, desired)) for i in range(size))
        return np.array([method(*row, {}) for row in rows]).reshape(size)

    def _try(self, name: str, space: Any) -> bool:
        """A size that no goal has tells a batch of results from a result for each element."""
        size = 2 + max(max(leaf.shape, default=0) for leaf in spaces.leaves(space[ACHIEVED]))
        blank = spaces.map_leaves(lambda s: np.zeros((size, *s.shape), spaces.dtype_of(s)), space)
        goals, method = (blank[ACHIEVED], blank[DESIRED]), self._methods[name]
        try:
            if np.shape(method(*goals, np.array([{}] * size))) == (size,):
                return True
        except Exception:
            pass
        try:
            float(np.reshape(method(*jax.tree.map(lambda leaf: leaf[0], goals), {}), ()))
        except Exception as error:
            raise InputError(
                f"The environment's {name}(achieved_goal, desired_goal, info) failed with "
                f"{error!r}. Hindsight gives it an empty info, and needs one number for each pair. "
                "Make it so, or bind Hindsight.reward_fn."
            ) from None
        return False
