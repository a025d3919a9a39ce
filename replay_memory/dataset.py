"""Lays whole episodes out as the one column of a full ring, without going through `Ring.add`."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np

from replay_memory.records import Tree
from replay_memory.ring import CONTINUED, TERMINATED, TRUNCATED, Entry, RingState
from replay_memory.track import Track

_ALIGNMENT = 64


class DatasetBuilder:
    """Takes episodes one at a time, into arrays of a size that is known beforehand.

    `observation` and `action` give the shapes and dtypes of one step's. Each track has a blank
    last row, which reads as the ending before the first step.
    """

    def __init__(self, observation: Tree, action: Tree, steps: int, episodes: int) -> None:
        def track(rows: int, example: Tree) -> Tree:
            return jax.tree.map(lambda x: _aligned_zeros((rows + 1, 1, *x.shape), x.dtype), example)

        self._observations = track(steps + episodes, observation)
        example: Tree = np.int32(0), action, np.float32(0), np.int8(0), ()
        self._entries = track(steps, Entry(*example))
        self.num_steps = self._slots = 0

    def add(self, observations: Tree, actions: Tree, rewards: Tree, terminated: bool) -> None:
        length = len(rewards)
        outcomes = np.full(length, CONTINUED)
        outcomes[-1] = TERMINATED if terminated else TRUNCATED
        entries = Entry._make((self._slots + np.arange(length), actions, rewards, outcomes, ()))
        jax.tree.map(functools.partial(_write, self.num_steps), self._entries, entries)
        jax.tree.map(functools.partial(_write, self._slots), self._observations, observations)
        self.num_steps, self._slots = self.num_steps + length, self._slots + length + 1

    def finish(self) -> RingState:
        """Moves the arrays to the device one by one, so that no more than one is held twice."""
        leaves, structure = jax.tree.flatten((self._entries, self._observations))
        del self._entries, self._observations
        for index in range(len(leaves)):
            leaves[index] = jax.block_until_ready(jax.device_put(leaves[index]))
        entries, observations = jax.tree.unflatten(structure, leaves)
        size, no_laps = jnp.array([self.num_steps], jnp.int32), jnp.zeros(1, jnp.int32)
        slots = jnp.array([self._slots], jnp.int32)
        return RingState(
            Track(entries, size, no_laps), Track(observations, slots, no_laps), size, None
        )


def _aligned_zeros(shape: tuple[int, ...], dtype: Tree) -> Tree:
    """On a CPU, JAX takes over an array that starts at such an address, and copies any other."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    room = np.zeros(size + _ALIGNMENT, np.uint8)
    start = -room.ctypes.data % _ALIGNMENT
    return room[start : start + size].view(dtype).reshape(shape)


def _write(start: int, track: Tree, rows: Tree) -> None:
    track[start : start + len(rows), 0] = rows
