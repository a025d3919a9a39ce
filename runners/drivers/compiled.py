"""Runs the loop wholly compiled, with JAX environments or a dataset inside."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from agents import spaces
from agents.agent import AgentState
from agents.policy import tensor_file
from agents.policy.tensor_file import Arrays
from replay_memory import RingState
from replay_memory.devices import is_divided
from replay_memory.records import Tree
from runners.core import clock
from runners.core.loop import Loop, LoopState
from runners.core.offline import OfflineLoop, without_rows
from runners.drivers import compiler_options, placement
from runners.drivers.chunk import Chunk, ChunkRunner, PureChunk, compile_chunk, run_chunk
from runners.drivers.driver import Driver
from runners.drivers.endings import Report
from runners.drivers.pacing import Stretch, take_steps
from runners.environments.compiled.vector import JaxEnvironments, World
from runners.environments.curricula import Curricula, CurriculaState

_NO_WORLD: Tree = ()


class ChunkDriver(Driver):
    """Makes one compiled call for each chunk.

    Attributes:
        name: Drivers of one name, whose loops are twins, share their programs.
    """

    def __init__(self, loop: Loop, curricula: Curricula | None, pure_chunk: PureChunk) -> None:
        super().__init__(loop, curricula)
        self._pure_chunk, self._own = pure_chunk, dict[Hashable, Any]()
        self.name: str | None = None

    def chunk_runner(self, num_runs: int | None) -> ChunkRunner:
        def compile_(loop: Loop) -> Any:
            return compile_chunk(loop, self._pure_chunk, num_runs)

        return ChunkRunner(self.loop, self._kept(num_runs, compile_), num_runs)

    def _kept(self, part: Hashable, make: Callable[[Loop], Any]) -> Any:
        if self.name:
            return self.loop.kept((self.name, part), make)
        if part not in self._own:
            self._own[part] = make(self.loop)
        return self._own[part]

    def _snapshot_environments(self) -> Arrays:
        return tensor_file.flatten(jax.tree.map(_as_array, self.world))


class CompiledDriver(ChunkDriver):
    """Has JAX environments inside its chunks."""

    def __init__(self, loop: Loop, environments: JaxEnvironments) -> None:
        def pure_chunk(loop: Loop, _: Tree, *arguments: Tree) -> Chunk:
            return run_chunk(loop, environments, *arguments)

        super().__init__(loop, environments.curricula, pure_chunk)
        self.environments = environments

    def begin(self, numbers: Tree, params: Tree, keys: Tree) -> tuple[LoopState, World]:
        """Returns a run's first states, or several runs' if each argument has an axis of them."""
        # The program outlives this driver, and must not keep its states alive.
        is_batch, environments = keys.ndim == 3, self.environments

        def compile_(loop: Loop) -> Any:
            def begin(numbers: Tree, params: Tree, keys: jax.Array) -> Tree:
                world, frame = environments.reset(keys)
                simulator = environments.simulator(world)
                state, _ = loop.with_numbers(numbers).begin(params, keys, frame, simulator)
                return placement.place(loop, (None, state, world))[1:]

            options = compiler_options.of_any()
            return jax.jit(jax.vmap(begin) if is_batch else begin, compiler_options=options)

        first: tuple[LoopState, World] = self._kept(("begin", is_batch), compile_)(
            numbers, params, keys
        )
        return first

    @property
    def curricula_state(self) -> CurriculaState | None:
        return self.world.curricula_state

    def start(self, agent_state: AgentState, seed: Sequence[int]) -> None:
        self.agent_state, self.step = agent_state, 0
        keys = clock.stream_keys(seed)
        self.state, self.world = self.begin(self.loop.numbers, agent_state.params, keys)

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
    array = jax.random.key_data(leaf) if _is_key(leaf) else leaf
    return array if is_divided(array) else np.array(array)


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
        state = state._replace(buffer_state=without_rows(state.buffer_state))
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
    loop: OfflineLoop

    def __init__(self, loop: OfflineLoop) -> None:
        super().__init__(loop, None, learn_chunk)

        def begin(*arguments: Tree) -> Tree:
            return placement.place(loop, (None, loop.begin(*arguments)[0], _NO_WORLD))[1]

        self._rows, self._begin = loop.rows, jax.jit(begin)

    def shared_by(self, drivers: Sequence[Driver]) -> Tree:
        return self._rows

    def start(self, agent_state: AgentState, seed: Sequence[int]) -> None:
        frame = spaces.zeros(self.loop.agent.observation_space, 1)
        if spaces.has_mask(self.loop.agent.observation_space):
            frame[spaces.MASK] = jnp.ones_like(frame[spaces.MASK])
        state = self._begin(agent_state.params, clock.stream_keys(seed), frame)
        self.take_over((agent_state, self.loop.with_dataset(state), _NO_WORLD), 0)

    def _restore_environments(self, seed: Sequence[int], saved: Arrays) -> None:
        self.world = _NO_WORLD
