"""Divides a run's environments, its ring and its batches among several devices.

What picks rows by position runs under `shard_map`, where each device sees only its own share. All
else is written for the whole batch. The compiler divides that work as its inputs are divided, and
sums over the devices wherever it sums over the batch. So gradients, statistics and the stop of an
update are those of one device, in every agent.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from replay_memory.records import Tree

AXIS = "devices"
# Every device has all of an array, or its share of the first axis, or of the second.
WHOLE, BY_ROW, BY_COLUMN = PartitionSpec(), PartitionSpec(AXIS), PartitionSpec(None, AXIS)


class UnevenShareError(ValueError):
    """Something does not divide by the number of devices."""


@dataclasses.dataclass(frozen=True)
class Devices:
    """The process's first `count` devices. With one, every method leaves things as they are.

    `specs` are trees of `WHOLE`, `BY_ROW` and `BY_COLUMN`, each of which may stand for a subtree.
    """

    count: int = 1

    @functools.cached_property
    def mesh(self) -> Mesh:
        return Mesh(np.array(jax.local_devices()[: self.count]), (AXIS,))

    def map(self, function: Callable[..., Any], specs: Tree, result: Tree) -> Callable[..., Any]:
        """Returns a function that calls this one on each device, with that one's shares."""
        if self.count == 1:
            return function
        return jax.shard_map(
            function, mesh=self.mesh, in_specs=specs, out_specs=result, check_vma=False
        )

    def shardings(self, tree: Tree, specs: Tree) -> Tree:
        shardings = jax.tree.map(functools.partial(NamedSharding, self.mesh), specs)
        return jax.tree.broadcast(shardings, tree)

    def place(self, tree: Tree, specs: Tree) -> Tree:
        """Moves arrays to their devices or, in compiled code, keeps them there."""
        if self.count == 1:
            return tree
        is_traced = any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))
        move = jax.lax.with_sharding_constraint if is_traced else jax.device_put
        return move(tree, self.shardings(tree, specs))

    def share(self, size: int, name: str) -> int:
        if size % self.count:
            raise UnevenShareError(f"{name} has {size:,} entries")
        return size // self.count

    def own_key(self, key: jax.Array) -> jax.Array:
        """Inside `map`, returns another key on each device."""
        return key if self.count == 1 else jax.random.fold_in(key, jax.lax.axis_index(AXIS))


ONE_DEVICE = Devices()


def joined_steps(rollout: Tree) -> Tree:
    """Joins the [time, env] axes. On several devices each step stays on its own, in env order."""

    def join(leaf: jax.Array) -> jax.Array:
        is_divided = not jax.typeof(leaf).sharding.mesh.empty
        return jax.lax.collapse(leaf.swapaxes(0, 1) if is_divided else leaf, 0, 2)

    return jax.tree.map(join, rollout)
