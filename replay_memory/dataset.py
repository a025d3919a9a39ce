"""Puts recorded steps into a ring: one that training goes on to use, or a full one of their own."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from replay_memory.devices import BY_COLUMN, ONE_DEVICE, Devices
from replay_memory.records import NO_INFO, Info, Step, Tree
from replay_memory.ring import CONTINUED, TERMINATED, TRUNCATED, Entry, Ring, RingState
from replay_memory.track import Track

_ALIGNMENT = 64


def fill(ring: Ring, state: RingState, steps: Step) -> RingState:
    """Each column gets one stretch of the steps, which ends as a truncated episode does.

    `steps` are NumPy arrays, in order. `state` is given up for the purpose.
    """
    count = len(steps.reward)
    ends = np.arange(1, ring.columns + 1) * count // ring.columns
    index = ends - np.arange(-(-count // ring.columns), 0, -1)[:, None]
    dealt = jax.tree.map(lambda leaf: leaf[index], steps)
    dealt.truncated[-1] = True
    filled: RingState = _extend(ring, state, dealt, index >= np.append(0, ends[:-1]))
    return filled


@functools.partial(jax.jit, static_argnums=0, donate_argnums=1)
def _extend(ring: Ring, state: RingState, steps: Step, mask: jax.Array) -> RingState:
    """Recorded steps skip the queue, where they would hold up the agent's own."""
    return ring.extend(state, steps, mask)._replace(queued=state.queued)


class DatasetBuilder:
    """Lays whole episodes out as a full ring, without going through `Ring.add`.

    It takes them one at a time, into arrays of a size that is known beforehand.
    `observation`, `action` and `info` give the shapes and dtypes of one step's. Each track has a
    blank last row, which reads as the ending before the first step.
    """

    def __init__(
        self, observation: Tree, action: Tree, steps: int, episodes: int, info: Info = NO_INFO
    ) -> None:
        def track(rows: int, example: Tree) -> Tree:
            return jax.tree.map(lambda x: _aligned_zeros((rows + 1, 1, *x.shape), x.dtype), example)

        self._observations = track(steps + episodes, observation)
        example: Tree = np.int32(0), action, np.float32(0), np.int8(0), (), info
        self._entries = track(steps, Entry(*example))
        self.num_steps = self._slots = 0

    def add(
        self,
        observations: Tree,
        actions: Tree,
        rewards: Tree,
        terminated: bool,
        info: Info = NO_INFO,
    ) -> None:
        length = len(rewards)
        outcomes = np.full(length, CONTINUED)
        outcomes[-1] = TERMINATED if terminated else TRUNCATED
        slots = self._slots + np.arange(length)
        entries = Entry._make((slots, actions, rewards, outcomes, (), info))
        jax.tree.map(functools.partial(_write, self.num_steps), self._entries, entries)
        jax.tree.map(functools.partial(_write, self._slots), self._observations, observations)
        self.num_steps, self._slots = self.num_steps + length, self._slots + length + 1

    @property
    def observations(self) -> Tree:
        """All that were added, as NumPy arrays."""
        return jax.tree.map(lambda leaf: leaf[: self._slots, 0], self._observations)

    def finish(self, devices: Devices = ONE_DEVICE) -> RingState:
        """Each device gets a column of whole episodes, with about equally many steps in each.

        The arrays move there one by one, so that no more than one is held twice.
        """
        ends = self._ends_of_shares(devices.count)
        slots = np.append(self._entries.slot[ends[:-1], 0], np.int64(self._slots))
        starts = np.append(0, slots[:-1])
        self._entries.slot[: self.num_steps, 0] -= starts.repeat(np.diff(ends, prepend=0))
        tracks = self._entries, self._observations
        bounds = [
            own
            for track, own in zip(tracks, (ends, slots), strict=True)
            for _ in jax.tree.leaves(track)
        ]
        leaves, structure = jax.tree.flatten(tracks)
        del self._entries, self._observations, tracks
        for index, own in enumerate(bounds):
            leaves[index] = devices.place(_as_columns(leaves[index], own), BY_COLUMN)
            leaves[index] = jax.block_until_ready(jax.device_put(leaves[index]))
        entries, observations = jax.tree.unflatten(structure, leaves)
        size, cursor = (jnp.array(np.diff(own, prepend=0), jnp.int32) for own in (ends, slots))
        no_laps = jnp.zeros_like(size)
        return RingState(
            Track(entries, size, no_laps), Track(observations, cursor, no_laps), size, None
        )

    def _ends_of_shares(self, count: int) -> NDArray[np.int64]:
        """There must be at least `count` episodes."""
        endings = np.flatnonzero(self._entries.outcome[: self.num_steps, 0] != CONTINUED) + 1
        chosen = [-1]
        for share in range(1, count + 1):
            nearest = np.abs(endings - share * self.num_steps / count).argmin()
            chosen.append(int(np.clip(nearest, chosen[-1] + 1, len(endings) - 1 - count + share)))
        return endings[chosen[1:]]


def _as_columns(track: Tree, ends: NDArray[np.int64]) -> Tree:
    """Cuts one column at these rows, and lays the parts side by side."""
    if len(ends) == 1:
        return track
    parts = np.split(track[:, 0], ends)[:-1]
    columns = np.zeros((max(map(len, parts)) + 1, len(parts), *track.shape[2:]), track.dtype)
    for column, part in enumerate(parts):
        columns[: len(part), column] = part
    return columns


def _aligned_zeros(shape: tuple[int, ...], dtype: Tree) -> Tree:
    """On a CPU, JAX takes over an array that starts at such an address, and copies any other."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    room = np.zeros(size + _ALIGNMENT, np.uint8)
    start = -room.ctypes.data % _ALIGNMENT
    return room[start : start + size].view(dtype).reshape(shape)


def _write(start: int, track: Tree, rows: Tree) -> None:
    track[start : start + len(rows), 0] = rows
