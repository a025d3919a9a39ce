"""A circular [row, column, ...] array tree in which every column has its own cursor."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp

from replay_memory.host_rows import HostRows, HostStore
from replay_memory.records import Tree, cast_like


class Track(NamedTuple):
    """Rows further than one behind the cursor never change, so checkpoints save each just once."""

    data: Tree
    cursor: jax.Array
    laps: jax.Array

    @classmethod
    def empty(cls, example: Tree, rows: int, store: HostStore | None = None) -> "Track":
        """Makes a track for entries like `example`, whose leaves lead with [column]."""
        columns = jax.tree.leaves(example)[0].shape[0]
        shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct((rows, *x.shape), x.dtype), example)
        data = HostRows.empty(store, shapes) if store else jax.tree.map(jnp.zeros_like, shapes)
        return cls(data, jnp.zeros(columns, jnp.int32), jnp.zeros(columns, jnp.int32))

    @property
    def shapes(self) -> Tree:
        """A tree with the shapes and dtypes of the data, wherever it lies."""
        return self.data.store.shapes if isinstance(self.data, HostRows) else self.data

    @property
    def rows(self) -> int:
        return int(jax.tree.leaves(self.shapes)[0].shape[0])

    def read(self, row: jax.Array, column: jax.Array) -> Tree:
        index = (row % self.rows, column)
        if isinstance(self.data, HostRows):
            return self.data.read(*index)
        return jax.tree.map(lambda leaf: leaf.at[index].get(mode="promise_in_bounds"), self.data)

    def read_each(self, rows: Sequence[jax.Array], column: jax.Array) -> list[Tree]:
        """Rows on the host take one callback in all."""
        if not isinstance(self.data, HostRows):
            return [self.read(row, column) for row in rows]
        together = self.read(jnp.stack(rows), column)
        return [jax.tree.map(lambda leaf, i=i: leaf[i], together) for i in range(len(rows))]

    def write(self, row: jax.Array, column: jax.Array, entries: Tree, mask: jax.Array) -> "Track":
        if isinstance(self.data, HostRows):
            return self._replace(data=self.data.write(row % self.rows, column, entries, mask))
        index = (jnp.where(mask, row % self.rows, self.rows), column)
        data = jax.tree.map(
            lambda old, new: old.at[index].set(new, mode="drop"),
            self.data,
            cast_like(self.data, entries),
        )
        return self._replace(data=data)

    def advance(self, count: jax.Array) -> "Track":
        laps, cursor = jnp.divmod(self.cursor + count.astype(jnp.int32), self.rows)
        return self._replace(cursor=cursor, laps=self.laps + laps)
