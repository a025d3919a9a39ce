"""The ring: single steps in [time, env] order, with every observation stored once.

Steps and observations lie on two tracks. A step names the slot of its observation, and its next
observation is in the slot after that. So an episode's final observation takes a slot but no step,
and the steps have no gaps.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, Protocol

import jax
import jax.numpy as jnp

from replay_memory import moments
from replay_memory.annotations import Annotations, Declared
from replay_memory.devices import BY_COLUMN, BY_ROW, ONE_DEVICE, WHOLE, Devices
from replay_memory.records import NO_INFO, GoalFunctions, Info, Step, Tree
from replay_memory.sum_tree import SumTree
from replay_memory.track import HostStore, Track

# Zero is an ending, so the unwritten rows before the first step read as an episode boundary.
TRUNCATED, CONTINUED, TERMINATED = range(3)

# A named tuple of arrays. Learning changes only its `WRITABLE` fields.
BufferState = Any
WRITABLE = ("priorities", "annotations", "queued")


def writable(state: BufferState) -> dict[str, Tree]:
    return {name: getattr(state, name) for name in WRITABLE}


class Buffer(Protocol):
    """What the loop needs of the place where steps are stored. A `Ring` is the plain one."""

    can_use_host_memory: ClassVar[bool]

    def init(self, example: Step) -> BufferState:
        """Allocates room for steps shaped like `example`."""

    def add(self, state: BufferState, step: Step) -> BufferState:
        """Stores one step of each environment."""

    def by_learner(self, state: BufferState, step: Step) -> dict[str, tuple[Step, jax.Array]]:
        """Returns what `add` would give each learner, and the columns that would get it."""

    def truncate(self, state: BufferState, mask: jax.Array) -> BufferState:
        """Ends the running episode of each masked environment at its newest step."""

    def with_observations_on_host(self) -> "Buffer":
        """Returns the same buffer, but with its observations in the host's memory."""


class Entry(NamedTuple):
    """A step without its observations."""

    slot: jax.Array
    action: Tree
    reward: jax.Array
    outcome: jax.Array
    extras: Tree
    info: Info = NO_INFO


class RingState(NamedTuple):
    """`size` counts, for each column, the newest steps whose observations are all still held.

    `moments` has those of each measured leaf, over all the steps that were ever added.
    `queued` counts each column's newest steps that no batch has yet taken from the queue.
    """

    steps: Track
    observations: Track
    size: jax.Array
    priorities: SumTree | None
    moments: tuple[Tree, ...] = ()
    annotations: Annotations | None = None
    queued: jax.Array | None = None

    @property
    def specs(self) -> Tree:
        """How several devices hold it. Each has some columns, and a sum tree over those."""
        track: Tree = Track._make((BY_COLUMN, BY_ROW, BY_ROW))
        tree: Tree = SumTree._make((BY_ROW, WHOLE))
        tracks = self.steps and track, self.observations and track
        annotations = self.annotations and Annotations._make((BY_COLUMN, WHOLE))
        priorities = self.priorities and tree
        return RingState._make((*tracks, BY_ROW, priorities, WHOLE, annotations, BY_ROW))


@dataclasses.dataclass(frozen=True, kw_only=True)
class Ring:
    """The shape of a ring.

    Attributes:
        length: Observations kept for each column.
        columns: Independent streams of steps, one for each environment.
        span: Steps that a sample covers. A step can start one once `span - 1` more follow it.
        stack_size: Frames that make up a sampled observation.
        prioritized: Whether to keep a priority for each step.
        stride: With priorities, only every so many steps of a column can start a sample.
        measured: The positions, among an observation's leaves, of those to keep moments of.
        annotations: The name and form of each array that learning may write beside a step. It
            starts as the step's extra of that name, which is not stored twice, or else as zeros.
        has_queue: Whether new steps wait in a queue, so that each is soon replayed once.
        goals: What the steps would have earned for other goals, if they are to be relabelled.
        host_store: Holds the observations, if they are not to lie on the device.
        devices: Those among which the columns are divided.
        is_share: Whether this is one device's part of such a ring. Its samplers draw only that
            device's share of a batch.
    """

    length: int
    columns: int = 1
    span: int = 1
    stack_size: int = 1
    prioritized: bool = False
    stride: int = 1
    measured: tuple[int, ...] = ()
    annotations: Declared = ()
    has_queue: bool = False
    goals: GoalFunctions | None = None
    host_store: HostStore | None = None
    devices: Devices = ONE_DEVICE
    is_share: bool = False

    can_use_host_memory: ClassVar[bool] = True

    def with_observations_on_host(self) -> "Ring":
        return dataclasses.replace(self, host_store=HostStore())

    @property
    def rows(self) -> int:
        """The margin holds the oldest step's earlier frames, and the two slots of one `add`."""
        return self.length + self.stack_size + 2

    @property
    def share(self) -> "Ring":
        """The part of the ring that one device holds."""
        if self.devices.count == 1:
            return self
        return dataclasses.replace(self, columns=self.columns // self.devices.count, is_share=True)

    def on_each_device(
        self, function: Callable[..., Any], state: RingState, *rows: Tree, result: Tree = BY_ROW
    ) -> Any:
        """Calls `function(ring, state, *rows)` with each device's share, and joins the results."""
        specs = state.specs, *[BY_ROW] * len(rows)
        return self.devices.map(lambda *own: function(self.share, *own), specs, result)(
            state, *rows
        )

    def init(self, example: Step) -> RingState:
        """Allocates a ring for steps shaped like `example`."""
        size = jnp.zeros(self.columns, jnp.int32)
        return RingState(
            steps=Track.empty(self._entry(example, slot=size), self.rows),
            observations=Track.empty(example.observation, self.rows, self.host_store),
            size=size,
            priorities=self._no_priorities() if self.prioritized else None,
            moments=tuple(moments.no_moments(x.shape[1:]) for x in self._measured_leaves(example)),
            annotations=Annotations.empty(self.annotations, self.rows, self.columns),
            queued=jnp.zeros_like(size) if self.has_queue else None,
        )

    def add(self, state: RingState, step: Step, mask: jax.Array | None = None) -> RingState:
        """Appends one step to every column, or to those where `mask` is true."""
        mask = jnp.ones(self.columns, bool) if mask is None else mask
        measured = tuple(
            moments.merge(before, moments.of_rows(leaf, mask))
            for before, leaf in zip(state.moments, self._measured_leaves(step), strict=True)
        )
        added: RingState = self.on_each_device(Ring._append, state, step, mask, result=state.specs)
        return added._replace(moments=measured)

    def by_learner(self, state: RingState, step: Step) -> dict[str, tuple[Step, jax.Array]]:
        return {"": (step, jnp.ones(len(step.reward), bool))}

    def extend(self, state: RingState, steps: Step, mask: jax.Array) -> RingState:
        """Appends the steps of a [time, column] batch where `mask` is true."""
        return jax.lax.scan(lambda s, row: (self.add(s, *row), None), state, (steps, mask))[0]

    def truncate(self, state: RingState, mask: jax.Array) -> RingState:
        """Ends the running episode of each masked column at its newest step."""
        row, column = state.steps.cursor - 1, jnp.arange(self.columns)
        newest = state.steps.read(row, column)
        mask = mask & (newest.outcome == CONTINUED)
        ended = newest._replace(outcome=jnp.full_like(newest.outcome, TRUNCATED))
        state = state._replace(
            steps=state.steps.write(row, column, ended, mask),
            observations=state.observations.advance(mask.astype(jnp.int32)),
        )
        return self._expire(state, admit=jnp.zeros_like(mask))

    def leaf(self, row: jax.Array, column: jax.Array) -> jax.Array:
        """Returns where a step's priority lies in the sum tree."""
        return row % self.rows * self.columns + column

    def without_annotations(self, extras: Tree) -> Tree:
        if not (self.annotations and isinstance(extras, dict)):
            return extras
        return {name: own for name, own in extras.items() if name not in dict(self.annotations)}

    def _entry(self, step: Step, slot: jax.Array) -> Entry:
        outcome = jnp.where(step.truncated, TRUNCATED, CONTINUED)
        outcome = jnp.where(step.terminated, TERMINATED, outcome).astype(jnp.int8)
        extras = self.without_annotations(step.extras)
        return Entry(slot, step.action, step.reward, outcome, extras, step.info)

    def _first_annotations(self, step: Step) -> dict[str, jax.Array]:
        extras = step.extras if isinstance(step.extras, dict) else {}
        return {
            name: extras.get(name, jnp.zeros((self.columns, *own.shape), own.dtype))
            for name, own in self.annotations
        }

    def _no_priorities(self) -> SumTree:
        levels, peak = SumTree.empty(self.rows * self.share.columns)
        return SumTree(tuple(jnp.tile(level, (self.devices.count, 1)) for level in levels), peak)

    def _append(self, state: RingState, step: Step, mask: jax.Array) -> RingState:
        column, slot = jnp.arange(self.columns), state.observations.cursor
        both = jax.tree.map(lambda *pair: jnp.stack(pair), step.observation, step.next_observation)
        observations = state.observations.write(jnp.stack([slot, slot + 1]), column, both, mask)
        steps = state.steps.write(state.steps.cursor, column, self._entry(step, slot), mask)
        if annotations := state.annotations:
            first = self._first_annotations(step)
            state = state._replace(annotations=annotations.write(steps.cursor, column, first, mask))
        state = state._replace(
            steps=steps.advance(mask.astype(jnp.int32)),
            observations=observations.advance(mask * (1 + (step.terminated | step.truncated))),
            size=state.size + mask,
            queued=None if state.queued is None else state.queued + mask,
        )
        admit = mask & (state.size >= self.span)
        if self.stride > 1:
            laps, cursor = state.steps.laps % self.stride, state.steps.cursor
            admit &= (laps * (self.rows % self.stride) + cursor - self.span) % self.stride == 0
        return self._expire(state, admit)

    def _measured_leaves(self, step: Step) -> list[jax.Array]:
        leaves = jax.tree.leaves(step.observation)
        return [leaves[position] for position in self.measured]

    def _expire(self, state: RingState, admit: jax.Array) -> RingState:
        """Drops the steps that no longer fit, and gives priority to newly complete ones."""
        column, rank = jnp.arange(self.columns), jnp.arange(2)[:, None]
        oldest = state.steps.cursor - state.size + rank
        age = (state.observations.cursor - state.steps.read(oldest, column).slot) % self.rows
        expired = (age > self.length) & (rank < state.size)
        state = state._replace(size=state.size - expired.sum(0, dtype=jnp.int32))
        if state.queued is not None:
            state = state._replace(queued=jnp.minimum(state.queued, state.size))
        if state.priorities is None:
            return state
        row = jnp.vstack([oldest, state.steps.cursor - self.span])
        leaf = jnp.where(jnp.vstack([expired, admit]), self.leaf(row, column), -1)
        priority = jnp.zeros(row.shape).at[-1].set(state.priorities.peak)
        return state._replace(priorities=state.priorities.set(leaf.ravel(), priority.ravel()))
