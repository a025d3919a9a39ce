"""A track's rows in the host's memory, for an accelerator that is too small to hold them."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import io_callback

from replay_memory.records import Tree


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
