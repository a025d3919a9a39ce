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
from runners.core.clock import Stream, Tick, key_at, stream_keys
from runners.core.loop import Loop, LoopState
from runners.drivers.base import CHUNK_SECONDS, MOST_ROUNDS, Driver
from runners.environments.compiled.adapter import NO_TIME_LIMIT, EpisodeState, JaxEnvironment
from runners.environments.curricula.curricula import Course, CourseState, Values
from runners.environments.spec import Episode

# A chunk reports on every step of every environment, and this bounds that report.
_MOST_STEPS = 1 << 20


class World(NamedTuple):
    """All that lies outside the agent and the loop."""

    episodes: EpisodeState
    course: CourseState | None


class CompiledDriver(Driver):
    """Makes one compiled call for a whole chunk of rounds, with the environments inside."""

    def __init__(
        self,
        loop: Loop,
        environment: JaxEnvironment,
        max_steps: int | None,
        course: Course | None = None,
    ) -> None:
        super().__init__(loop, course)
        if course:
            environment.check_parameters(course.names)
        self.environment = environment
        self._max_steps = max_steps and min(max_steps, NO_TIME_LIMIT)
        self._affordable_rounds, self._most_rounds = 4, most_rounds(loop.num_envs)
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
        tick = jax.ShapeDtypeStruct((3,), jnp.uint32)
        action = jax.eval_shape(self.loop.action, state)
        self._info_names = sorted(self._step.eval_shape(state.keys, world, action, tick)[2].info)

    def _run(self, rounds: int, until_ending: bool) -> list[Episode]:
        began, rounds = time.monotonic(), min(rounds, self._affordable_rounds, self._most_rounds)
        schedule = self.loop.ticks(self.step, self._most_rounds)
        # Warm-up says nothing about the speed of learning, so a chunk ends where learning starts.
        if len(due := np.flatnonzero(schedule[:rounds, 2])) and not self._has_learnt(self.step):
            rounds, self._affordable_rounds = int(due[0]) + 1, 1
        agent_state, self.state, self.world, endings, done = self._chunk(
            self.agent_state, self.state, self.world, schedule, rounds, until_ending
        )
        self.agent_state, rounds = agent_state or self.agent_state, int(done)
        endings, choices = np.split(np.asarray(endings)[:rounds], [2 + len(self._info_names)], -1)
        episodes = self._read_endings(endings)
        if self.loop.learns:
            self._unknown_choices.tell(choices)
        self.step += rounds * self.loop.num_envs
        affordable = int(rounds * CHUNK_SECONDS / (time.monotonic() - began)) + 1
        self._affordable_rounds = min(affordable, 8 * self._affordable_rounds)
        return episodes

    def with_loop(self, loop: Loop) -> "CompiledDriver":
        twin = CompiledDriver(loop, self.environment, self._max_steps, self.course)
        twin._info_names = self._info_names
        return twin

    @property
    def environment_states(self) -> Tree:
        return self.world.episodes.env

    @property
    def course_state(self) -> CourseState | None:
        return self.world.course

    def snapshot(self) -> Arrays:
        return tensor_file.flatten(jax.tree.map(_as_array, self.world))

    def restore(self, seed: Sequence[int], saved: Arrays) -> None:
        template, _ = jax.eval_shape(self._reset, self.state.keys)
        self.world = jax.tree.map(_from_array, template, tensor_file.unflatten(template, saved))

    def _has_learnt(self, step: int) -> bool:
        return bool(self.loop.agent.memory.lessons_by(np.array(step), self.loop.num_envs))

    def _read_endings(self, endings: NDArray[np.float32]) -> list[Episode]:
        episodes = []
        for round_, env in np.argwhere(endings[..., 0]).tolist():
            length, total_reward, *numbers = endings[round_, env].tolist()
            step = self.step + (round_ + 1) * self.loop.num_envs
            info = dict(zip(self._info_names, numbers, strict=True))
            episodes.append(Episode(step, env, total_reward, int(length), info))
        return episodes

    def _environment_keys(self, keys: jax.Array, tick: Tick) -> jax.Array:
        indices = jnp.arange(self.loop.num_envs)
        return jax.vmap(lambda index: key_at(keys, Stream.ENVIRONMENT, tick, index))(indices)

    def _upcoming(self, course: CourseState | None, keys: jax.Array, tick: Tick) -> Values:
        if not (self.course and course):
            return {}
        return self.course.draw(course, keys, tick, self.loop.num_envs)

    def _reset(self, keys: jax.Array) -> tuple[World, Tree]:
        tick, course = jnp.zeros(3, jnp.uint32), self.course.init() if self.course else None
        parameters = self._upcoming(course, keys, tick)
        episodes, frame = jax.vmap(self.environment.reset)(
            self._environment_keys(keys, tick), parameters
        )
        return World(episodes, course), frame

    def _begin_of(self, params: Tree, keys: jax.Array) -> tuple[LoopState, World]:
        world, frame = self._reset(keys)
        return self.loop.begin(params, keys, frame)[0], world

    def _step_of(self, keys: jax.Array, world: World, action: Tree, tick: Tick) -> Tree:
        course, max_steps = world.course, self._max_steps
        limit = jnp.where(course.must_reset, 1, max_steps or NO_TIME_LIMIT) if course else max_steps
        step = jax.vmap(self.environment.step, (0, 0, 0, None, 0))
        own_keys, upcoming = self._environment_keys(keys, tick), self._upcoming(course, keys, tick)
        episodes, timestep, ending = step(own_keys, world.episodes, action, limit, upcoming)
        if self.course and course:
            course = self.course.advance(course, ending.ended, ending.total_reward, tick)
        return cast_like(world, World(episodes, course)), timestep, ending

    def _chunk_of(
        self,
        agent_state: AgentState,
        state: LoopState,
        world: World,
        schedule: jax.Array,
        rounds: jax.Array,
        until_ending: jax.Array,
    ) -> Tree:
        """The length is traced, so one program serves chunks of every length."""
        loop = self.loop

        def one_round(carry: Tree) -> Tree:
            agent_state, state, world, endings, index, rounds = carry
            tick = schedule[index]
            world, timestep, ending = self._step(state.keys, world, loop.action(state), tick)
            agent_state, state = loop.advance(agent_state, state, timestep, tick, loop.learns)
            numbers = [ending.info[name] for name in self._info_names]
            numbers += self._unknown_choices.find(timestep.observation)
            row = jnp.stack([ending.ended * ending.length, ending.total_reward, *numbers], -1)
            endings = jax.lax.dynamic_update_index_in_dim(
                endings, row.astype(endings.dtype), index, 0
            )
            if not loop.learns:
                rounds = jnp.where(until_ending & ending.ended.any(), 0, rounds)
            return agent_state, state, world, endings, index + 1, rounds

        width = 2 + len(self._info_names) + len(self._unknown_choices)
        endings = jnp.zeros((len(schedule), loop.num_envs, width))
        carry = (agent_state, state, world, endings, jnp.int32(0), jnp.int32(rounds))
        agent_state, *rest, _ = jax.lax.while_loop(lambda c: c[-2] < c[-1], one_round, carry)
        return agent_state if loop.learns else None, *rest


def most_rounds(num_envs: int) -> int:
    return int(np.clip(_MOST_STEPS // num_envs, 1, MOST_ROUNDS))


def _is_key(leaf: Tree) -> bool:
    return bool(jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key))


def _as_array(leaf: jax.Array) -> Tree:
    return np.array(jax.random.key_data(leaf) if _is_key(leaf) else leaf)


def _from_array(like: Tree, array: Tree) -> jax.Array:
    return jax.random.wrap_key_data(array) if _is_key(like) else jnp.array(array, like.dtype)
