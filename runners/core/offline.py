"""The loop on a dataset. It only learns, and each step of its clock is one update."""

import dataclasses
from typing import ClassVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from agents.agent import Agent, Mode
from agents.replay import Replay
from agents.running_statistics import split_into_lanes
from agents.settings.traced import with_numbers
from replay_memory import Ring, RingState, Step, views
from replay_memory.annotations import Annotations
from replay_memory.devices import BY_ROW, WHOLE, Devices
from replay_memory.records import GoalFunctions
from replay_memory.ring import CONTINUED, writable
from replay_memory.sum_tree import SumTree
from runners.core.loop import Loop, LoopState


class OfflineLoop(Loop):
    """Of the ring, its state holds only what learning writes. So no checkpoint copies the rows."""

    is_offline: ClassVar[bool] = True

    def __init__(self, agent: Agent, rows: RingState, goals: GoalFunctions | None = None) -> None:
        """The `rows` have a column for each device."""
        self.rows, self._counts = rows, np.array(rows.size)
        self._replay = cast(Replay, agent.memory)
        self._window = self._replay.burn_in + (self._replay.sequence_length or 1)
        shapes = {key: column.shape[2:] for key, column in rows.steps.data.info.items()}
        devices = Devices(len(self._counts))
        super().__init__(agent, 1, Mode.TRAIN, goals=goals, devices=devices, info_shapes=shapes)

    @property
    def num_starts(self) -> NDArray[np.int32]:
        """The steps of each column that can start a sample."""
        return self._counts - self._window + 1

    def learner_steps_by(self, steps: NDArray[np.int64]) -> NDArray[np.int64]:
        return steps

    def readable(self, buffer_state: RingState, rows: RingState | None = None) -> RingState:
        """A compiled program gets the `rows` as an argument, or it would hold a copy of them."""
        rows, ring, (_, state) = rows or self.rows, cast(Ring, self.buffer), self.shapes
        # What acting would have stored, such as a hidden state, reads as zeros.
        leading = rows.steps.rows, ring.columns
        extras = jax.tree.map(
            lambda x: jnp.zeros((*leading, *x.shape[1:]), x.dtype),
            ring.without_annotations(state.pending.extras),
        )
        # The last episode has ended, so no sample has to wait for the steps after it.
        size = jnp.array(self.num_starts + ring.span - 1, jnp.int32)
        return rows._replace(
            steps=rows.steps._replace(data=rows.steps.data._replace(extras=extras), cursor=size),
            size=size,
            moments=rows.moments if ring.measured else (),
            **writable(buffer_state),
        )

    def with_dataset(self, state: LoopState) -> LoopState:
        """Completes a first state with what follows from the dataset's steps."""
        if state.running_statistics:
            ended = np.array(self.devices.gathered(self.rows.steps.data.outcome)).T != CONTINUED
            lanes = [split_into_lanes(own[:n]) for own, n in zip(ended, self._counts, strict=True)]
            state = self.measure_recorded(state, OfflineLoop._read, self.rows, np.vstack(lanes))
        return state

    def _read(self, rows: RingState, row: jax.Array) -> Step:
        """Returns steps as acting would have stored them. Each column takes its share of `row`."""

        def of_column(ring: Ring, state: RingState, row: jax.Array) -> Step:
            return views.steps(ring, state, row, jnp.zeros_like(row))

        ring = dataclasses.replace(cast(Ring, self.buffer), stack_size=1)
        state = self.readable(only_priorities(None), rows)
        return cast(Step, ring.on_each_device(of_column, state, row))

    def _create_buffer(self) -> Ring:
        columns = self.devices.count
        capacity = columns * (int(self._counts.max()) + 4 * self._replay.span)
        settings = with_numbers(self._replay.settings, {"replay_capacity": capacity})
        replay = dataclasses.replace(self._replay, settings=settings)
        return replay.buffer(columns, self.agent.stack_size)

    def _empty_buffer(self, example: Step) -> RingState:
        ring = cast(Ring, self.buffer)
        annotations = Annotations.empty(ring.annotations, self.rows.steps.rows, ring.columns)
        priorities = self._first_priorities(ring) if ring.prioritized else None
        return only_priorities(priorities)._replace(annotations=annotations)

    def _first_priorities(self, ring: Ring) -> SumTree:
        def of_column(num_starts: jax.Array) -> SumTree:
            row = jnp.arange(ring.rows)
            return SumTree.of((row < num_starts) & (row % ring.stride == 0))

        of_all = self.devices.map(of_column, BY_ROW, SumTree._make((BY_ROW, WHOLE)))
        return cast(SumTree, of_all(jnp.array(self.num_starts)))


def without_rows(state: RingState) -> RingState:
    """Undoes `OfflineLoop.readable`."""
    return only_priorities(None)._replace(**writable(state))


def only_priorities(priorities: SumTree | None) -> RingState:
    return RingState(None, None, None, priorities)  # type: ignore[arg-type]
