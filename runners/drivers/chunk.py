"""A chunk: many vector steps of the loop and its JAX environments, as one pure function."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from agents.agent import AgentState
from agents.components.unknown_categories import UnknownCategories
from runners.core.loop import Loop, LoopState
from runners.core.time_step import TimeStep
from runners.environments.compiled.adapter import Ending
from runners.environments.compiled.vector import JaxEnvironments, World
from runners.environments.spec import Episode


class Report(NamedTuple):
    """[vector step, env] arrays for the host. `length` is 0 unless an episode ended."""

    length: Any
    total_reward: Any
    info: dict[str, Any]
    unknown_categories: list[Any]

    def episodes(self, first_step: int, num_envs: int) -> list[Episode]:
        """Reads NumPy arrays. `first_step` is the step count before the chunk."""
        return [
            Episode(
                step=first_step + (position + 1) * num_envs,
                env=env,
                total_reward=self.total_reward.item(position, env),
                length=int(self.length.item(position, env)),
                info={name: values.item(position, env) for name, values in self.info.items()},
            )
            for position, env in np.argwhere(self.length).tolist()
        ]


class Chunk(NamedTuple):
    """The states after a chunk. Only the first `length` rows of the report are filled."""

    agent_state: AgentState
    state: LoopState
    world: World
    report: Any
    length: jax.Array


def run_chunk(
    loop: Loop,
    environments: JaxEnvironments,
    agent_state: AgentState,
    state: LoopState,
    world: World,
    counters: jax.Array,
    length: jax.Array,
    until_ending: jax.Array,
) -> Chunk:
    """Takes a vector step for each of the first `length` counters. `jit` or `vmap` it.

    The length is traced, so one program serves chunks of every length. A loop that only acts can
    also stop as soon as an episode ends.
    """
    unknown_categories = UnknownCategories(loop.agent.observation_space)

    def report_of(timestep: TimeStep, ending: Ending) -> Report:
        unknown = unknown_categories.find(timestep.observation)
        return Report(ending.ended * ending.length, ending.total_reward, ending.info, unknown)

    def vector_step(carry: tuple[Chunk, jax.Array]) -> tuple[Chunk, jax.Array]:
        (agent_state, state, world, rows, index), wanted = carry
        counter = counters[index]
        world, timestep, ending = environments.step(state.keys, world, loop.action(state), counter)
        state = loop.store(state, timestep, counter)
        if loop.learns:
            agent_state, state = loop.learn(agent_state, state, counter)
        else:
            wanted = jnp.where(until_ending & ending.ended.any(), 0, wanted)
        state = loop.act(agent_state.params, state, timestep, counter)
        # One array is quicker to update than one for each number.
        row = jnp.stack(jax.tree.leaves(report_of(timestep, ending)), -1).astype(rows.dtype)
        rows = jax.lax.dynamic_update_index_in_dim(rows, row, index, 0)
        return Chunk(agent_state, state, world, rows, index + 1), wanted

    def is_unfinished(carry: tuple[Chunk, jax.Array]) -> jax.Array:
        chunk, wanted = carry
        return chunk.length < wanted

    _, *results = environments.step.eval_shape(state.keys, world, loop.action(state), counters[0])
    layout: Any = jax.tree.structure(jax.eval_shape(report_of, *results))
    rows = jnp.zeros((len(counters), loop.num_envs, layout.num_leaves))
    start = Chunk(agent_state, state, world, rows, jnp.int32(0))
    chunk, _ = jax.lax.while_loop(is_unfinished, vector_step, (start, jnp.int32(length)))
    return chunk._replace(report=jax.tree.unflatten(layout, jnp.unstack(chunk.report, axis=-1)))
