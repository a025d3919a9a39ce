"""Follows a run's curricula from the host.

A compiled call costs more than a cheap step. So steps wait in arrays until an episode starts, or
until something else asks for the state.
"""

import functools
from collections.abc import Sequence

import jax
import numpy as np

from replay_memory.records import Tree
from runners.environments.curricula import Curricula, CurriculaState, Values
from runners.environments.spec import Episode

_MOST_WAITING_STEPS = 1_024


class HostCurricula:
    _count: int

    def __init__(self, curricula: Curricula, num_envs: int) -> None:
        self._cuts, self._num_envs = curricula.cuts_episodes, num_envs
        self._take_in = jax.jit(functools.partial(_take_in, curricula))

    def begin(self, state: CurriculaState, keys: Tree) -> None:
        self._state, self._keys = state, keys
        self._clear()

    @property
    def state(self) -> CurriculaState:
        if self._count:
            self._catch_up(np.zeros(3, np.uint32))
        return self._state

    @property
    def must_reset(self) -> bool:
        return self._cuts and bool(self.state.must_reset)

    def draw(self, counter: Tree) -> list[Values]:
        """Returns the values of each environment's episode, should one start in this step."""
        drawn = {name: np.asarray(values) for name, values in self._catch_up(counter).items()}
        # By way of text, 0.1 in float32 stays 0.1 in float64.
        return [
            {name: float(str(values[env])) for name, values in drawn.items()}
            for env in range(self._num_envs)
        ]

    def note(self, episodes: Sequence[Episode], counter: Tree) -> None:
        """Takes in one vector step."""
        (ended, returns, counters), row = self._waiting, self._count
        for episode in episodes:
            ended[row, episode.env], returns[row, episode.env] = True, episode.total_reward
        counters[row], self._count = counter, row + 1
        if self._count == len(counters):
            self._catch_up(counter)

    def _catch_up(self, counter: Tree) -> Values:
        waiting = self._waiting, self._count
        self._state, drawn = self._take_in(self._state, *waiting, self._keys, counter)
        self._clear()
        return dict(drawn)

    def _clear(self) -> None:
        """A call may still be reading the old arrays."""
        shape = max(_MOST_WAITING_STEPS // self._num_envs, 1), self._num_envs
        self._waiting = np.zeros(shape, bool), np.zeros(shape, "f4"), np.zeros((shape[0], 3), "u4")
        self._count = 0


def _take_in(
    curricula: Curricula, state: CurriculaState, steps: Tree, count: int, keys: Tree, counter: Tree
) -> tuple[CurriculaState, Values]:
    def advance(row: jax.Array, state: CurriculaState) -> CurriculaState:
        return curricula.advance(state, *(own[row] for own in steps))

    state = jax.lax.fori_loop(0, count, advance, state)
    return state, curricula.draw(state, keys, counter, num_envs=steps[0].shape[1])
