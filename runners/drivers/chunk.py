"""A chunk: many vector steps of the loop and its JAX environments, as one compiled call."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from agents.agent import AgentState
from agents.components.unknown_categories import UnknownCategories
from replay_memory.records import Tree
from runners.core import error_flags
from runners.core.loop import Loop, LoopState
from runners.drivers import compiler_options, endings, placement
from runners.drivers.driver import States
from runners.drivers.endings import ChunkResult, Report
from runners.drivers.pacing import Pacer, Stretch, take_steps
from runners.environments.compiled.adapter import Ending
from runners.environments.compiled.vector import JaxEnvironments, World


class Chunk(NamedTuple):
    """The states after a chunk. Only the first `length` rows of the report are filled.

    `unknown_categories` has an unknown choice, or NaN, for each leaf of choices.
    """

    agent_state: AgentState
    state: LoopState
    world: World
    report: Any
    length: jax.Array
    unknown_categories: Any = ()


def run_chunk(
    loop: Loop,
    environments: JaxEnvironments,
    agent_state: AgentState,
    state: LoopState,
    world: World,
    counters: jax.Array,
    length: jax.Array,
    until_ending: jax.Array | None,
    stretch: Stretch | None = None,
) -> Chunk:
    """Takes a vector step for each of the first `length` counters. `jit` or `vmap` it.

    The length is traced, so one program serves chunks of every length. A loop that only acts can
    also stop as soon as an episode ends. With a `stretch`, the length is a multiple of that one's.
    """
    unknown_categories = UnknownCategories(loop.agent.observation_space)

    def report_of(ending: Ending) -> Report:
        return Report(ending.ended * ending.length, ending.total_reward, ending.info)

    def vector_step(due: int | None, carry: tuple[Chunk, jax.Array]) -> tuple[Chunk, jax.Array]:
        (agent_state, state, world, rows, index, unknown), wanted = carry
        counter = counters[index]
        world, timestep, ending = environments.step(state.keys, world, loop.action(state), counter)
        simulator = environments.simulator(world)
        agent_state, state = loop.step(agent_state, state, timestep, counter, due, None, simulator)
        if until_ending is not None:
            wanted = jnp.where(until_ending & ending.ended.any(), 0, wanted)
        # One array is quicker to update than one for each number.
        row = jnp.stack(jax.tree.leaves(report_of(ending)), -1).astype(rows.dtype)
        rows = jax.lax.dynamic_update_index_in_dim(rows, row, index, 0)
        found = unknown_categories.find(timestep.observation)
        # Nothing reads the last observation of an episode that has terminated.
        last = unknown_categories.find(timestep.next_observation)
        found = [
            jnp.fmax(a, jnp.where(timestep.terminated, jnp.nan, b))
            for a, b in zip(found, last, strict=True)
        ]
        unknown = [jnp.fmax(a, jnp.nanmax(b)) for a, b in zip(unknown, found, strict=True)]
        return Chunk(agent_state, state, world, rows, index + 1, unknown), wanted

    def is_unfinished(carry: tuple[Chunk, jax.Array]) -> jax.Array:
        chunk, wanted = carry
        return chunk.length < wanted

    *_, ending = environments.step.eval_shape(state.keys, world, loop.action(state), counters[0])
    layout: Any = jax.tree.structure(jax.eval_shape(report_of, ending))
    rows = jnp.zeros((len(counters), loop.num_envs, layout.num_leaves))
    unknown = [jnp.full((), jnp.nan)] * len(unknown_categories)
    if is_divided := loop.devices.count > 1:
        # With one error flag for all, the devices would wait for each other at every step.
        state = state._replace(error_flag=jnp.tile(state.error_flag, (loop.devices.count, 1)))
    start = Chunk(agent_state, state, world, rows, jnp.int32(0), unknown)
    chunk, _ = take_steps(vector_step, is_unfinished, (start, jnp.int32(length)), stretch)
    if is_divided:
        flag = error_flags.earliest(chunk.state.error_flag)
        chunk = chunk._replace(state=chunk.state._replace(error_flag=flag))
    return chunk._replace(report=jax.tree.unflatten(layout, jnp.unstack(chunk.report, axis=-1)))


# Like `run_chunk`, with what all runs share in the place of the environments.
PureChunk = Callable[..., Chunk]


def compile_chunk(loop: Loop, pure_chunk: PureChunk, num_runs: int | None) -> Any:
    """Returns the program for one run, or vmapped over `num_runs`."""

    def chunk(agent_state: Tree, own: Tree, numbers: Tree, shared: Tree, *clock: Tree) -> Chunk:
        def of_one(agent_state: AgentState, own: Tree, numbers: Tree) -> Chunk:
            done = pure_chunk(loop.with_numbers(numbers), shared, agent_state, *own, *clock)
            agent_state, state, world = placement.place(loop, done[:3])
            # Acting only borrows the parameters, and returning them would copy them.
            agent_state = agent_state if loop.learns else AgentState(None)
            return done._replace(agent_state=agent_state, state=state, world=world)

        if num_runs is None:
            return of_one(agent_state, own, numbers)
        axes: Any = Chunk._make((0, 0, 0, 1, None, 0))
        done: Chunk = jax.vmap(of_one, out_axes=axes)(agent_state, own, numbers)
        # The report has all the runs' environments side by side.
        return done._replace(report=jax.tree.map(lambda x: jax.lax.collapse(x, 1, 3), done.report))

    return jax.jit(
        chunk,
        donate_argnums=(0, 1) if loop.learns else 1,
        static_argnums=7,
        compiler_options=compiler_options.of_chunk(loop, num_runs),
    )


class ChunkRunner:
    """Paces the calls to a program from `compile_chunk`."""

    def __init__(self, loop: Loop, compiled: Any, num_runs: int | None) -> None:
        self._loop, self.compiled, self.pacer = loop, compiled, Pacer(loop, num_runs or 1)
        self._unknown_categories = UnknownCategories(loop.agent.observation_space)

    def expect_iterations_of(self, steps: int) -> None:
        self.pacer.expect_iterations_of(steps)

    def run(
        self,
        states: States,
        step: int,
        steps: int,
        rooms: Sequence[float | None],
        shared: Tree,
        numbers: Tree,
        until_ending: bool | None = None,
    ) -> tuple[States, int, Sequence[ChunkResult]]:
        """Takes up to `steps` steps. Returns the new states and step, and each run's endings."""
        loop = self._loop
        counters, length, stretch = self.pacer.begin(step, -(-steps // loop.num_envs))
        agent_state, *own = placement.place(loop, states) if loop.learns else states
        done = self.compiled(
            agent_state, own, numbers, shared, counters, length, until_ending, stretch
        )
        length = int(done.length)
        if loop.learns:
            agent_state = done.agent_state
        self._unknown_categories.refuse(done.unknown_categories)
        report = loop.devices.gathered(done.report)
        ended = endings.read(report, length, step, loop.num_envs, rooms)
        self.pacer.end(length)
        return (agent_state, done.state, done.world), step + length * loop.num_envs, ended
