"""A sum tree for sampling in proportion to priority (Schaul et al. 2016).

The tree is wide because every level costs a few small kernels. Parents are always recomputed from
their children, so rounding errors never accumulate.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

WIDTH = 16


class SumTree(NamedTuple):
    """`levels` go from the leaves up, each shaped [node, WIDTH]. `peak` is the largest leaf yet."""

    levels: tuple[jax.Array, ...]
    peak: jax.Array

    @classmethod
    def empty(cls, size: int) -> "SumTree":
        levels: list[jax.Array] = []
        while size > 1 or not levels:
            size = -(-size // WIDTH)
            levels.append(jnp.zeros((size, WIDTH), jnp.float32))
        return cls(tuple(levels), jnp.ones((), jnp.float32))

    @classmethod
    def of(cls, leaves: jax.Array) -> "SumTree":
        levels, sums = list[jax.Array](), leaves.astype(jnp.float32)
        while len(sums) > 1 or not levels:
            levels.append(jnp.pad(sums, (0, -len(sums) % WIDTH)).reshape(-1, WIDTH))
            sums = levels[-1].sum(-1)
        return cls(tuple(levels), levels[0].max())

    @property
    def total(self) -> jax.Array:
        return self.levels[-1].sum()

    def set(self, leaf: jax.Array, priority: jax.Array) -> "SumTree":
        """Sets leaves. A repeated leaf takes its largest value, and leaf -1 is skipped."""
        node, child = jnp.divmod(jnp.where(leaf < 0, self.levels[0].size, leaf), WIDTH)
        skip, priority = leaf < 0, priority.astype(jnp.float32)
        level = self.levels[0].at[node, child].set(0.0, mode="drop")
        levels = [level.at[node, child].max(priority, mode="drop")]
        node = jnp.where(skip, 0, node)
        for level in self.levels[1:]:
            sums = levels[-1][node].sum(-1)
            node, child = jnp.divmod(node, WIDTH)
            levels.append(level.at[node, child].set(sums))
        return SumTree(tuple(levels), jnp.maximum(self.peak, jnp.where(skip, 0.0, priority).max()))

    def find(self, fraction: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Returns the leaves at these fractions of the total, never an empty one, and their values.

        Reading the values apart would let XLA order that after a `set`, and so copy the tree.
        """
        earlier = np.triu(np.ones((WIDTH, WIDTH), np.float32), 1)
        remainder = fraction * self.total
        node = jnp.zeros(fraction.shape, jnp.int32)
        for level in reversed(self.levels):
            children = level[node]
            starts = jnp.matmul(children, earlier, precision="highest")
            reached = (starts <= remainder[:, None]) & (children > 0)
            child = jnp.where(reached, np.arange(WIDTH), 0).max(-1)
            node = node * WIDTH + child
            remainder -= jnp.where(reached, starts, 0.0).max(-1)
        return node, jnp.where(child[:, None] == np.arange(WIDTH), children, 0.0).sum(-1)
