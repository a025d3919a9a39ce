"""Runs the loop wholly compiled, with JAX environments or a dataset inside."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from agents import spaces
from agents.agent import AgentState
from agents.policy import tensor_file
from agents.policy.tensor_file import Arrays
from replay_memory import RingState
from replay_memory.records import Tree
from runners.core import clock
from runners.core.loop import Loop, LoopState
from runners.core.offline import OfflineLoop, only_priorities
from runners.drivers import placement
from runners.drivers.chunk import Chunk, ChunkRunner, PureChunk, States, run_chunk
from runners.drivers.driver import Driver
from runners.drivers.endings import Endings, Report
from runners.drivers.pacing import Stretch, take_steps
from runners.environments.compiled.vector import JaxEnvironments, World
from runners.environments.curricula import Curricula, CurriculaState

_NO_WORLD: Tree = ()


class ChunkDriver(Driver):
    """Makes one compiled call for each chunk. A sweep can vmap that call over runs."""

    world: World
    # What a chunk reads and never changes, and all the runs of a batch share.
    shared: Tree = ()

    def __init__(self, loop: Loop, curricula: Curricula | None, pure_chunk: PureChunk) -> None:
        super().__init__(loop, curricula)
        self.pure_chunk, self.chunks = pure_chunk, ChunkRunner(loop, pure_chunk)

    def expect_iterations_of(self, steps: int) -> None:
        self.chunks.pacer.expect_iterations_of(steps)

    def hand_over(self) -> States:
        """Gives up the states, for a batch of runs to hold."""
        states = self.agent_state, self.state, self.world
        del self.agent_state, self.state, self.world
        return states

    def take_over(self, states: States, step: int) -> None:
        (self.agent_state, self.state, self.world), self.step = states, step

    def _run(self, length: int, until_ending: bool, room: float) -> Endings:
        states, steps = (self.agent_state, self.state, self.world), length * self.loop.num_envs
        stops = None if self.loop.learns else until_ending
        states, step, (ended,) = self.chunks.run(
            states, self.step, steps, [room], self.shared, None, stops
        )
        self.take_over(states, step)
        return ended

    def _snapshot_environments(self) -> Arrays:
        return tensor_file.flatten(jax.tree.map(_as_array, self.world))


class CompiledDriver(ChunkDriver):
    """Has JAX environments inside its chunks."""

    def __init__(self, loop: Loop, environments: JaxEnvironments) -> None:
        def pure_chunk(loop: Loop, _: Tree, *arguments: Tree) -> Chunk:
            return run_chunk(loop, environments, *arguments)

        super().__init__(loop, environments.curricula, pure_chunk)
        self.environments = environments
        self._begin = jax.jit(functools.partial(self.begin, loop))

    def begin(self, loop: Loop, params: Tree, keys: jax.Array) -> tuple[LoopState, World]:
        """It is pure, and `loop` may differ from its own in traced numbers."""
        world, frame = self.environments.reset(keys)
        state, _ = loop.begin(params, keys, frame)
        _, state, world = placement.place(loop, (None, state, world))
        return state, world

    @property
    def curricula_state(self) -> CurriculaState | None:
        return self.world.curricula_state

    def start(self, agent_state: AgentState, seed: Sequence[int]) -> None:
        self.agent_state, self.step = agent_state, 0
        self.state, self.world = self._begin(agent_state.params, clock.stream_keys(seed))

    def trace(self) -> None:
        super().trace()
        _, state = self.loop.shapes
        world, _ = jax.eval_shape(self.environments.reset, state.keys)
        action, counter = jax.eval_shape(self.loop.action, state), jax.eval_shape(clock.at_start)
        self.environments.step.eval_shape(state.keys, world, action, counter)

    def _restore_environments(self, seed: Sequence[int], saved: Arrays) -> None:
        template, _ = jax.eval_shape(self.environments.reset, self.state.keys)
        self.world = jax.tree.map(_from_array, template, tensor_file.unflatten(template, saved))


def _is_key(leaf: Tree) -> bool:
    return bool(jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key))


def _as_array(leaf: jax.Array) -> Tree:
    return np.array(jax.random.key_data(leaf) if _is_key(leaf) else leaf)


def _from_array(like: Tree, array: Tree) -> jax.Array:
    return jax.random.wrap_key_data(array) if _is_key(like) else jnp.array(array, like.dtype)


def learn_chunk(
    loop: OfflineLoop,
    rows: RingState,
    agent_state: AgentState,
    state: LoopState,
    world: Tree,
    counters: jax.Array,
    length: jax.Array,
    until_ending: jax.Array | None,
    stretch: Stretch | None = None,
) -> Chunk:
    """Takes an update for each of the first `length` counters. It reports no episodes."""

    def update(due: int | None, carry: tuple[AgentState, LoopState, jax.Array]) -> Tree:
        agent_state, state, index = carry
        state = state._replace(buffer_state=loop.readable(state.buffer_state, rows))
        agent_state, state = loop.learn(agent_state, state, counters[index], due)
        state = state._replace(buffer_state=only_priorities(state.buffer_state.priorities))
        return agent_state, state, index + 1

    def is_unfinished(carry: tuple[AgentState, LoopState, jax.Array]) -> jax.Array:
        *_, index = carry
        return index < length

    start = agent_state, state, jnp.int32(0)
    agent_state, state, _ = take_steps(update, is_unfinished, start, stretch)
    nothing = jnp.zeros((len(counters), 1))
    return Chunk(agent_state, state, world, Report(nothing, nothing, {}), jnp.int32(length))


class OfflineDriver(ChunkDriver):
    """Its `step` counts updates."""

    curricula_state = None

    def __init__(self, loop: OfflineLoop) -> None:
        super().__init__(loop, None, learn_chunk)
        self.shared, self._begin = loop.rows, jax.jit(loop.begin)

    def start(self, agent_state: AgentState, seed: Sequence[int]) -> None:
        frame = spaces.zeros(self.loop.agent.observation_space, 1)
        if spaces.has_mask(self.loop.agent.observation_space):
            frame[spaces.MASK] = jnp.ones_like(frame[spaces.MASK])
        state, _ = self._begin(agent_state.params, clock.stream_keys(seed), frame)
        self.take_over((agent_state, state, _NO_WORLD), 0)

    def _restore_environments(self, seed: Sequence[int], saved: Arrays) -> None:
        self.world = _NO_WORLD
