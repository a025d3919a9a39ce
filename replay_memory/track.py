"""A circular [row, column, ...] array tree in which every column has its own cursor."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from replay_memory.records import Tree


class Track(NamedTuple):
    """Rows further than one behind the cursor never change, so checkpoints save each just once."""

    data: Tree
    cursor: jax.Array
    laps: jax.Array

    @classmethod
    def empty(cls, example: Tree, rows: int) -> "Track":
        """Makes a track for entries like `example`, whose leaves lead with [column]."""
        columns = jax.tree.leaves(example)[0].shape[0]
        data = jax.tree.map(lambda leaf: jnp.zeros((rows, *leaf.shape), leaf.dtype), example)
        return cls(data, jnp.zeros(columns, jnp.int32), jnp.zeros(columns, jnp.int32))

    @property
    def rows(self) -> int:
        return int(jax.tree.leaves(self.data)[0].shape[0])

    def read(self, row: jax.Array, column: jax.Array) -> Tree:
        index = (row % self.rows, column)
        return jax.tree.map(lambda leaf: leaf.at[index].get(mode="promise_in_bounds"), self.data)

    def write(self, row: jax.Array, column: jax.Array, entries: Tree, mask: jax.Array) -> "Track":
        index = (jnp.where(mask, row % self.rows, self.rows), column)
        data = jax.tree.map(
            lambda old, new: old.at[index].set(new, mode="drop"), self.data, entries
        )
        return self._replace(data=data)

    def advance(self, count: jax.Array) -> "Track":
        laps, cursor = jnp.divmod(self.cursor + count, self.rows)
        return self._replace(cursor=cursor, laps=self.laps + laps)
