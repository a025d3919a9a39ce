"""A circular [row, column, ...] array tree in which every column has its own cursor.

Its rows can lie in the host's memory, for an accelerator that is too small to hold them.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import io_callback

from replay_memory.records import Tree, cast_like


class HostStore:
    """Owns the arrays, which are allocated at the first write. One store serves one track."""

    shapes: Tree

    @functools.cached_property
    def _arrays(self) -> Tree:
        return jax.tree.map(lambda like: np.zeros(like.shape, like.dtype), self.shapes)

    def read(self, version: Any, row: Any, column: Any) -> Tree:
        index = np.asarray(row), np.asarray(column)
        return jax.tree.map(lambda array: array[index], self._arrays)

    def write(self, version: Any, row: Any, column: Any, mask: Any, entries: Tree) -> Any:
        chosen = np.asarray(mask)
        index = np.asarray(row)[chosen], np.asarray(column)[chosen]
        for array, new in zip(*map(jax.tree.leaves, (self._arrays, entries)), strict=True):
            array[index] = np.asarray(new)[chosen]
        return np.asarray(version) + np.uint32(1)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class HostRows:
    """Every access takes the `version` that the last write gave, which keeps them in order."""

    version: jax.Array
    store: HostStore = dataclasses.field(metadata={"static": True})

    @classmethod
    def empty(cls, store: HostStore, shapes: Tree) -> "HostRows":
        store.shapes = shapes
        return cls(jnp.zeros((), jnp.uint32), store)

    def read(self, row: jax.Array, column: jax.Array) -> Tree:
        leading = jnp.broadcast_shapes(jnp.shape(row), jnp.shape(column))
        wanted = jax.tree.map(
            lambda like: like.update(shape=(*leading, *like.shape[2:])), self.store.shapes
        )
        return jax.pure_callback(self.store.read, wanted, self.version, row, column)

    def write(self, row: jax.Array, column: jax.Array, entries: Tree, mask: Any) -> "HostRows":
        where, version = jnp.broadcast_arrays(row, column, mask), self.version
        return HostRows(
            io_callback(self.store.write, version, version, *where, entries), self.store
        )


def shapes_on_host(state: Tree) -> Tree:
    """Returns the shapes of all the rows that a state keeps in the host's memory."""
    nodes = jax.tree.leaves(state, is_leaf=lambda node: isinstance(node, HostRows))
    return [node.store.shapes for node in nodes if isinstance(node, HostRows)]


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
