"""Runs the loop wholly compiled, with JAX environments inside."""

import time
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from agents.agent import AgentState
from agents.policy import tensor_file
from agents.policy.tensor_file import Arrays
from replay_memory.records import Tree, cast_like
from runners.core.clock import LEARNER_STEPS, StepCounter, Stream, key_at, stream_keys
from runners.core.loop import Loop, LoopState
from runners.drivers.base import CHUNK_SECONDS, LONGEST_CHUNK, Driver
from runners.environments.compiled.adapter import NO_TIME_LIMIT, EpisodeState, JaxEnvironment
from runners.environments.curricula.curricula import Curricula, CurriculaState, Values
from runners.environments.spec import Episode

# A chunk reports on every step of every environment, and this bounds that report.
_MOST_STEPS = 1 << 20


class World(NamedTuple):
    """All that lies outside the agent and the loop."""

    episodes: EpisodeState
    course: CurriculaState | None


class CompiledDriver(Driver):
    """Makes one compiled call for a whole chunk of vector_steps, with the environments inside."""

    def __init__(
        self,
        loop: Loop,
        environment: JaxEnvironment,
        max_steps: int | None,
        curricula: Curricula | None = None,
    ) -> None:
        super().__init__(loop, curricula)
        if curricula:
            environment.check_parameters(curricula.names)
        self.environment = environment
        self._max_steps = max_steps and min(max_steps, NO_TIME_LIMIT)
        self._affordable_length, self._longest_chunk = 4, longest_chunk(loop.num_envs)
        self._info_names: list[str] = []
        self._begin = jax.jit(self._begin_of)
        self._chunk = jax.jit(self._chunk_of, donate_argnums=(0, 1, 2) if loop.learns else (1, 2))
        self._step = jax.jit(self._step_of, inline=True)

    def start(self, agent_state: AgentState, seed: Sequence[int]) -> None:
        self.agent_state, self.step = agent_state, 0
        self.state, self.world = self._begin(agent_state.params, stream_keys(seed))

    def trace(self) -> None:
        super().trace()
        _, state = self.loop.shapes
        world, _ = jax.eval_shape(self._reset, state.keys)
        counter = jax.ShapeDtypeStruct((3,), jnp.uint32)
        action = jax.eval_shape(self.loop.action, state)
        self._info_names = sorted(self._step.eval_shape(state.keys, world, action, counter)[2].info)

    def _run(self, vector_steps: int, until_ending: bool) -> list[Episode]:
        began, vector_steps = (
            time.monotonic(),
            min(vector_steps, self._affordable_length, self._longest_chunk),
        )
        schedule = self.loop.step_counters(self.step, self._longest_chunk)
        # Warm-up says nothing about the speed of learning, so a chunk ends where learning starts.
        if len(
            due := np.flatnonzero(schedule[:vector_steps, LEARNER_STEPS])
        ) and not self._has_learnt(self.step):
            vector_steps, self._affordable_length = int(due[0]) + 1, 1
        agent_state, self.state, self.world, endings, done = self._chunk(
            self.agent_state, self.state, self.world, schedule, vector_steps, until_ending
        )
        self.agent_state, vector_steps = agent_state or self.agent_state, int(done)
        endings, choices = np.split(
            np.asarray(endings)[:vector_steps], [2 + len(self._info_names)], -1
        )
        episodes = self._read_endings(endings)
        if self.loop.learns:
            self._unknown_categories.tell(choices)
        self.step += vector_steps * self.loop.num_envs
        affordable = int(vector_steps * CHUNK_SECONDS / (time.monotonic() - began)) + 1
        self._affordable_length = min(affordable, 8 * self._affordable_length)
        return episodes

    def with_loop(self, loop: Loop) -> "CompiledDriver":
        twin = CompiledDriver(loop, self.environment, self._max_steps, self.curricula)
        twin._info_names = self._info_names
        return twin

    @property
    def environment_states(self) -> Tree:
        return self.world.episodes.env

    @property
    def curricula_state(self) -> CurriculaState | None:
        return self.world.course

    def snapshot(self) -> Arrays:
        return tensor_file.flatten(jax.tree.map(_as_array, self.world))

    def restore(self, seed: Sequence[int], saved: Arrays) -> None:
        template, _ = jax.eval_shape(self._reset, self.state.keys)
        self.world = jax.tree.map(_from_array, template, tensor_file.unflatten(template, saved))

    def _has_learnt(self, step: int) -> bool:
        return bool(self.loop.agent.memory.learner_steps_by(np.array(step), self.loop.num_envs))

    def _read_endings(self, endings: NDArray[np.float32]) -> list[Episode]:
        episodes = []
        for position, env in np.argwhere(endings[..., 0]).tolist():
            length, total_reward, *numbers = endings[position, env].tolist()
            step = self.step + (position + 1) * self.loop.num_envs
            info = dict(zip(self._info_names, numbers, strict=True))
            episodes.append(Episode(step, env, total_reward, int(length), info))
        return episodes

    def _environment_keys(self, keys: jax.Array, counter: StepCounter) -> jax.Array:
        indices = jnp.arange(self.loop.num_envs)
        return jax.vmap(lambda index: key_at(keys, Stream.ENVIRONMENT, counter, index))(indices)

    def _upcoming(
        self, curricula: CurriculaState | None, keys: jax.Array, counter: StepCounter
    ) -> Values:
        if not (self.curricula and curricula):
            return {}
        return self.curricula.draw(curricula, keys, counter, self.loop.num_envs)

    def _reset(self, keys: jax.Array) -> tuple[World, Tree]:
        counter, curricula = (
            jnp.zeros(3, jnp.uint32),
            self.curricula.init() if self.curricula else None,
        )
        parameters = self._upcoming(curricula, keys, counter)
        episodes, frame = jax.vmap(self.environment.reset)(
            self._environment_keys(keys, counter), parameters
        )
        return World(episodes, curricula), frame

    def _begin_of(self, params: Tree, keys: jax.Array) -> tuple[LoopState, World]:
        world, frame = self._reset(keys)
        return self.loop.begin(params, keys, frame)[0], world

    def _step_of(self, keys: jax.Array, world: World, action: Tree, counter: StepCounter) -> Tree:
        curricula, max_steps = world.course, self._max_steps
        limit = (
            jnp.where(curricula.must_reset, 1, max_steps or NO_TIME_LIMIT)
            if curricula
            else max_steps
        )
        step = jax.vmap(self.environment.step, (0, 0, 0, None, 0))
        own_keys, upcoming = (
            self._environment_keys(keys, counter),
            self._upcoming(curricula, keys, counter),
        )
        episodes, timestep, ending = step(own_keys, world.episodes, action, limit, upcoming)
        if self.curricula and curricula:
            curricula = self.curricula.advance(
                curricula, ending.ended, ending.total_reward, counter
            )
        return cast_like(world, World(episodes, curricula)), timestep, ending

    def _chunk_of(
        self,
        agent_state: AgentState,
        state: LoopState,
        world: World,
        schedule: jax.Array,
        vector_steps: jax.Array,
        until_ending: jax.Array,
    ) -> Tree:
        """The length is traced, so one program serves chunks of every length."""
        loop = self.loop

        def vector_step(carry: Tree) -> Tree:
            agent_state, state, world, endings, index, vector_steps = carry
            counter = schedule[index]
            world, timestep, ending = self._step(state.keys, world, loop.action(state), counter)
            agent_state, state = loop.advance(agent_state, state, timestep, counter, loop.learns)
            numbers = [ending.info[name] for name in self._info_names]
            numbers += self._unknown_categories.find(timestep.observation)
            row = jnp.stack([ending.ended * ending.length, ending.total_reward, *numbers], -1)
            endings = jax.lax.dynamic_update_index_in_dim(
                endings, row.astype(endings.dtype), index, 0
            )
            if not loop.learns:
                vector_steps = jnp.where(until_ending & ending.ended.any(), 0, vector_steps)
            return agent_state, state, world, endings, index + 1, vector_steps

        width = 2 + len(self._info_names) + len(self._unknown_categories)
        endings = jnp.zeros((len(schedule), loop.num_envs, width))
        carry = (agent_state, state, world, endings, jnp.int32(0), jnp.int32(vector_steps))
        agent_state, *rest, _ = jax.lax.while_loop(lambda c: c[-2] < c[-1], vector_step, carry)
        return agent_state if loop.learns else None, *rest


def longest_chunk(num_envs: int) -> int:
    return int(np.clip(_MOST_STEPS // num_envs, 1, LONGEST_CHUNK))


def _is_key(leaf: Tree) -> bool:
    return bool(jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key))


def _as_array(leaf: jax.Array) -> Tree:
    return np.array(jax.random.key_data(leaf) if _is_key(leaf) else leaf)


def _from_array(like: Tree, array: Tree) -> jax.Array:
    return jax.random.wrap_key_data(array) if _is_key(like) else jnp.array(array, like.dtype)
