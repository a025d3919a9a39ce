"""The loop on a dataset. It only learns, and each step of its clock is one update."""

import dataclasses
from typing import ClassVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from agents.agent import Agent, Mode
from agents.replay import Replay
from agents.settings.traced import with_numbers
from replay_memory import Ring, RingState
from replay_memory.records import GoalFunctions, Tree
from replay_memory.sum_tree import SumTree
from runners.core.loop import Loop, LoopState


class OfflineLoop(Loop):
    """Of the ring, its state holds only the priorities. So no checkpoint copies the rows."""

    is_offline: ClassVar[bool] = True

    def __init__(self, agent: Agent, rows: RingState, goals: GoalFunctions | None = None) -> None:
        self.rows, self._count, self._replay = rows, int(rows.size[0]), cast(Replay, agent.memory)
        self._window = self._replay.burn_in + (self._replay.sequence_length or 1)
        super().__init__(agent, 1, Mode.TRAIN, goals=goals)

    @property
    def num_starts(self) -> int:
        """The steps that can start a sample."""
        return self._count - self._window + 1

    def learner_steps_by(self, steps: NDArray[np.int64]) -> NDArray[np.int64]:
        return steps

    def readable(self, buffer_state: RingState, rows: RingState | None = None) -> RingState:
        """A compiled program gets the `rows` as an argument, or it would hold a copy of them."""
        rows, ring, (_, state) = rows or self.rows, cast(Ring, self.buffer), self.shapes
        # What acting would have stored, such as a hidden state, reads as zeros.
        extras = jax.tree.map(
            lambda x: jnp.zeros((rows.steps.rows, *x.shape), x.dtype), state.pending.extras
        )
        # The last episode has ended, so no sample has to wait for the steps after it.
        size = jnp.array([self.num_starts + ring.span - 1], jnp.int32)
        return rows._replace(
            steps=rows.steps._replace(data=rows.steps.data._replace(extras=extras), cursor=size),
            size=size,
            priorities=buffer_state.priorities,
            moments=rows.moments if ring.measured else (),
        )

    def _create_buffer(self) -> Ring:
        capacity = self._count + 4 * self._replay.span
        settings = with_numbers(self._replay.settings, {"replay_capacity": capacity})
        return dataclasses.replace(self._replay, settings=settings).buffer(1, self.agent.stack_size)

    def _begin(self, params: Tree, keys: jax.Array, frame: Tree) -> LoopState:
        ring = cast(Ring, self.buffer)
        row = jnp.arange(ring.rows)
        can_start = (row < self.num_starts) & (row % ring.stride == 0)
        priorities = SumTree.of(can_start) if ring.prioritized else None
        return super()._begin(params, keys, frame)._replace(ring=only_priorities(priorities))


def only_priorities(priorities: SumTree | None) -> RingState:
    return RingState(None, None, None, priorities)  # type: ignore[arg-type]
