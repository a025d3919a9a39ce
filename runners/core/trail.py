"""The latest steps of a loop's first environment, for whoever records its episodes."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from replay_memory.records import Step

LENGTH = 128


class Trail(NamedTuple):
    steps: Step
    total: jax.Array

    @classmethod
    def empty(cls, example: Step) -> "Trail":
        steps = jax.tree.map(lambda x: jnp.zeros_like(x, shape=(LENGTH, *x.shape[1:])), example)
        return cls(steps, jnp.zeros((), jnp.uint32))

    def add(self, step: Step) -> "Trail":
        row = self.total % LENGTH
        steps = jax.tree.map(lambda old, new: old.at[row].set(new[0]), self.steps, step)
        return Trail(steps, self.total + 1)

    def since(self, total: int) -> Step:
        """Returns the steps after the first `total`, which must be `LENGTH` or fewer."""
        rows = np.arange(total, int(self.total)) % LENGTH
        steps: Step = jax.tree.map(lambda leaf: np.array(leaf)[rows], self.steps)
        return steps
