"""Divides a run's environments, its ring and its batches among several devices.

What picks rows by position runs under `shard_map`, where each device sees only its own share. All
else is written for the whole batch. The compiler divides that work as its inputs are divided, and
sums over the devices wherever it sums over the batch. So gradients, statistics and the stop of an
update are those of one device, in every agent.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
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
    """The first `count` devices of this process or, if it has fewer, of all that have joined.

    With one, every method leaves things as they are.

    `specs` are trees of `WHOLE`, `BY_ROW` and `BY_COLUMN`, each of which may stand for a subtree.
    """

    count: int = 1

    @functools.cached_property
    def mesh(self) -> Mesh:
        devices = jax.local_devices()
        if self.count > len(devices):
            devices = sorted(jax.devices(), key=lambda device: device.process_index)
        return Mesh(np.array(devices[: self.count]), (AXIS,))

    @property
    def own(self) -> dict[int, Any]:
        """This process's devices, by their positions."""
        return {i: own for i, own in enumerate(self.mesh.devices) if own in self.mesh.local_devices}

    @property
    def own_part(self) -> float:
        """The part of what is divided that this process holds."""
        return len(self.own) / self.count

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
        shardings = self.shardings(tree, specs)
        if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree)):
            return jax.lax.with_sharding_constraint(tree, shardings)
        if not self.mesh.is_multi_process:
            return jax.device_put(tree, shardings)
        return jax.tree.map(_place_across_hosts, tree, shardings)

    def joined(self, pieces: Sequence[Tree], spec: PartitionSpec) -> Tree:
        """Makes divided arrays of the shares that lie on this process's devices, with no copy."""
        sharding, axis = NamedSharding(self.mesh, spec), len(spec) - 1

        def join(*own: jax.Array) -> jax.Array:
            shape = list(own[0].shape)
            shape[axis] *= self.count
            return jax.make_array_from_single_device_arrays(tuple(shape), sharding, own)

        return jax.tree.map(join, *pieces)

    def gathered(self, tree: Tree) -> Tree:
        """Returns whole arrays on one device of this process. All processes must call it."""
        return tree if self.count == 1 else on_device(_gather(self, tree))

    def share(self, size: int, name: str) -> int:
        if size % self.count:
            raise UnevenShareError(f"{name} has {size:,} entries")
        return size // self.count

    def own_key(self, key: jax.Array) -> jax.Array:
        """Inside `map`, returns another key on each device."""
        return key if self.count == 1 else jax.random.fold_in(key, jax.lax.axis_index(AXIS))


ONE_DEVICE = Devices()


def is_divided(tree: Tree) -> bool:
    """Returns whether any of its arrays is."""
    return any(_is_on_several(own) and not own.is_fully_replicated for own in jax.tree.leaves(tree))


def on_device(tree: Tree, device: Any = None) -> Tree:
    """Returns what one device holds of the arrays that lie on several, with no copy.

    By default that is this process's first. Work on the result concerns no other process.
    """

    def own(leaf: jax.Array) -> jax.Array:
        return next(s.data for s in leaf.addressable_shards if device in (None, s.device))

    return jax.tree.map(lambda leaf: own(leaf) if _is_on_several(leaf) else leaf, tree)


def _is_on_several(leaf: Tree) -> bool:
    return isinstance(leaf, jax.Array) and leaf.sharding.num_devices > 1


def _place_across_hosts(leaf: Tree, sharding: NamedSharding) -> Tree:
    """`device_put` would send a process's own array to all the others, to see that they agree."""
    if _is_on_several(leaf):
        return jax.device_put(leaf, sharding)
    places = sharding.addressable_devices_indices_map(np.shape(leaf))
    pieces = [jax.device_put(jnp.asarray(leaf)[index], own) for own, index in places.items()]
    return jax.make_array_from_single_device_arrays(np.shape(leaf), sharding, pieces)


@functools.partial(jax.jit, static_argnums=0)
def _gather(devices: Devices, tree: Tree) -> Tree:
    return devices.place(tree, WHOLE)


def joined_steps(rollout: Tree) -> Tree:
    """Joins the [time, env] axes. On several devices each step stays on its own, in env order."""

    def join(leaf: jax.Array) -> jax.Array:
        is_on_several = not jax.typeof(leaf).sharding.mesh.empty
        return jax.lax.collapse(leaf.swapaxes(0, 1) if is_on_several else leaf, 0, 2)

    return jax.tree.map(join, rollout)
