"""Puts recorded steps into a ring: one that training goes on to use, or a full one of their own."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from replay_memory.devices import BY_COLUMN, Devices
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


class Share(NamedTuple):
    """The size of one device's part of a dataset."""

    steps: int
    episodes: int


def divide(lengths: Sequence[int], count: int) -> list[Share]:
    """Cuts at least `count` episodes into that many parts, of about equally many steps."""
    endings, last = np.cumsum(lengths), [-1]
    for share in range(1, count + 1):
        nearest = np.abs(endings - share * endings[-1] / count).argmin()
        last.append(int(np.clip(nearest, last[-1] + 1, len(endings) - 1 - count + share)))
    steps = np.diff(endings[last[1:]], prepend=0)
    return list(map(Share, steps.tolist(), np.diff(last).tolist()))


class DatasetBuilder:
    """Lays whole episodes out as a full ring, without going through `Ring.add`.

    It takes them one at a time, into a column for each share, and keeps only those of this
    process's devices. `observation`, `action` and `info` give the shapes and dtypes of one step's.
    Each track has a blank last row, which reads as the ending before the first step.
    """

    def __init__(
        self, observation: Tree, action: Tree, shares: Sequence[Share], info: Info = NO_INFO
    ) -> None:
        def track(rows: int, example: Tree) -> Tree:
            return jax.tree.map(lambda x: _aligned_zeros((rows + 1, 1, *x.shape), x.dtype), example)

        self._shares, self._devices = shares, Devices(len(shares))
        entry: Tree = np.int32(0), action, np.float32(0), np.int8(0), (), info
        most_steps, most_slots = max(own.steps for own in shares), max(map(sum, shares))
        self._columns = {
            position: (track(most_steps, Entry(*entry)), track(most_slots, observation))
            for position in self._devices.own
        }
        self._steps, self._slots = np.zeros((2, len(shares)), np.int32)
        self._position = 0

    def add(
        self,
        observations: Tree,
        actions: Tree,
        rewards: Tree,
        terminated: bool,
        info: Info = NO_INFO,
    ) -> None:
        if self._steps[self._position] == self._shares[self._position].steps:
            self._position += 1
        position, length = self._position, len(rewards)
        step, slot = int(self._steps[position]), int(self._slots[position])
        if position in self._columns:
            outcomes = np.full(length, CONTINUED)
            outcomes[-1] = TERMINATED if terminated else TRUNCATED
            entries = Entry._make((slot + np.arange(length), actions, rewards, outcomes, (), info))
            of_steps, of_observations = self._columns[position]
            jax.tree.map(functools.partial(_write, step), of_steps, entries)
            jax.tree.map(functools.partial(_write, slot), of_observations, observations)
        self._steps[position], self._slots[position] = step + length, slot + length + 1

    def finish(self) -> RingState:
        devices = self._devices
        if devices.count == 1:
            entries, observations = jax.device_put(self._columns.pop(0))
        else:
            pieces = [jax.device_put(self._columns.pop(i), own) for i, own in devices.own.items()]
            entries, observations = devices.joined(pieces, BY_COLUMN)
        size, cursor = jnp.array(self._steps), jnp.array(self._slots)
        no_laps = jnp.zeros_like(size)
        return RingState(
            Track(entries, size, no_laps), Track(observations, cursor, no_laps), size, None
        )


def _aligned_zeros(shape: tuple[int, ...], dtype: Tree) -> Tree:
    """On a CPU, JAX takes over an array that starts at such an address, and copies any other."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    room = np.zeros(size + _ALIGNMENT, np.uint8)
    start = -room.ctypes.data % _ALIGNMENT
    return room[start : start + size].view(dtype).reshape(shape)


def _write(start: int, track: Tree, rows: Tree) -> None:
    track[start : start + len(rows), 0] = rows
