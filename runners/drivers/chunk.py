"""A chunk: many vector steps of the loop and its JAX environments, as one pure function."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from agents.agent import AgentState
from agents.components.unknown_categories import UnknownCategories
from replay_memory.records import Tree
from runners.core import error_flags
from runners.core.loop import Loop, LoopState
from runners.drivers.endings import Report
from runners.drivers.stretches import Stretch, take_steps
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
        state = loop.store(state, timestep, counter)
        if loop.learns:
            agent_state, state = loop.learn(agent_state, state, counter, due)
        elif until_ending is not None:
            wanted = jnp.where(until_ending & ending.ended.any(), 0, wanted)
        state = loop.act(agent_state.params, state, timestep, counter)
        # One array is quicker to update than one for each number.
        row = jnp.stack(jax.tree.leaves(report_of(ending)), -1).astype(rows.dtype)
        rows = jax.lax.dynamic_update_index_in_dim(rows, row, index, 0)
        found = unknown_categories.find(timestep.observation)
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


def for_each_run(chunk_of_one: Callable[..., Chunk], *arguments: Tree) -> Chunk:
    """Vmaps a chunk. The report has all the runs' environments side by side."""
    axes = Chunk(agent_state=0, state=0, world=0, report=1, length=None, unknown_categories=0)  # type: ignore[arg-type]
    chunk: Chunk = jax.vmap(chunk_of_one, out_axes=axes)(*arguments)
    report = jax.tree.map(lambda rows: jax.lax.collapse(rows, 1, 3), chunk.report)
    return chunk._replace(report=report)
