"""Many copies of a JAX environment that step as one, with their time limit and curricula."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from agents.components.control import update_if
from agents.multi_agent.simulator import Simulator
from replay_memory.devices import BY_ROW, ONE_DEVICE, Devices
from replay_memory.records import NO_INFO, Info, InfoShapes, Tree, cast_like
from replay_memory.views import zero_where
from runners.core import clock
from runners.core.clock import LOW, StepCounter, Stream
from runners.core.time_step import TimeStep
from runners.environments.compiled.adapter import (
    NO_TIME_LIMIT,
    CompiledEnvironment,
    Ending,
    EpisodeState,
    Start,
)
from runners.environments.curricula import Curricula, CurriculaState, Values
from runners.environments.step_info import InfoReader, named_sums


class World(NamedTuple):
    """The state of the environments.

    `pool` has each environment's next episode, if resets are too expensive for every step.
    """

    episodes: EpisodeState
    curricula_state: CurriculaState | None
    pool: Start | None = None
    info_sums: Info = NO_INFO


class JaxEnvironments:
    """Its methods are pure. `keys` are the run's, from `clock.stream_keys`.

    With `fresh_starts`, a pool is drawn anew as soon as it is used, so that no two episodes share
    a first state.
    """

    def __init__(
        self,
        environment: CompiledEnvironment,
        num_envs: int,
        max_steps: int | None,
        curricula: Curricula | None = None,
        fresh_starts: bool = False,
        devices: Devices = ONE_DEVICE,
        info_shapes: InfoShapes = NO_INFO,
    ) -> None:
        if curricula:
            environment.check_parameters(curricula.names)
        self.environment, self.num_envs, self.curricula = environment, num_envs, curricula
        self._max_steps = max_steps and min(max_steps, NO_TIME_LIMIT)
        # A pooled episode would have the parameters of an earlier lesson.
        self._pool_period = None if curricula else environment.reset_pool_period
        self._fresh_starts, self._devices = fresh_starts, devices
        self._info_reader = InfoReader(info_shapes, is_traced=True)
        # A step is traced for its shapes too, and `jit` keeps that trace for the loop.
        self.step = jax.jit(self._step, inline=True)

    def reset(self, keys: jax.Array) -> tuple[World, Tree]:
        """Returns the first state and the first observations."""
        counter = clock.at_start()
        curricula_state = self.curricula.init() if self.curricula else None
        parameters = self._upcoming(curricula_state, keys, counter)
        first = self._for_each(self.environment.reset)(self._keys(keys, counter), parameters)
        # The first step draws the pool anew.
        pool = first if self._pool_period else None
        sums = {key: jnp.zeros(self.num_envs, jnp.float32) for key in self._info_reader.shapes}
        return World(first.episode, curricula_state, pool, sums), first.observation

    def _step(
        self, keys: jax.Array, world: World, action: Tree, counter: StepCounter
    ) -> tuple[World, TimeStep, Ending]:
        curricula_state = world.curricula_state
        limit: int | jax.Array | None = self._max_steps
        if curricula_state:
            limit = jnp.where(curricula_state.must_reset, 1, self._max_steps or NO_TIME_LIMIT)
        own_keys = self._keys(keys, counter)
        upcoming = self._upcoming(curricula_state, keys, counter)
        pool = self._refreshed_pool(world, own_keys, counter)

        def step(
            key: jax.Array, episode: EpisodeState, action: Tree, upcoming: Values, pooled: Tree
        ) -> Tree:
            following = upcoming, pooled, self._info_reader
            return self.environment.step(key, episode, action, limit, *following)

        inputs = own_keys, world.episodes, action, upcoming, pool
        episodes, timestep, ending = self._for_each(step)(*inputs)
        if self.curricula and curricula_state:
            curricula_state = self.curricula.advance(
                curricula_state, ending.ended, ending.total_reward, counter
            )
        sums = {
            key: total + timestep.info[key].reshape(self.num_envs, -1).sum(1)
            for key, total in world.info_sums.items()
        }
        ending = ending._replace(info=ending.info | named_sums(sums))
        after = World(episodes, curricula_state, pool, zero_where(ending.ended, sums))
        return cast_like(world, after), timestep, ending

    def simulator(self, world: World) -> Simulator | None:
        return self.environment.simulator(world.episodes)

    def _refreshed_pool(self, world: World, own_keys: jax.Array, counter: StepCounter) -> Tree:
        if not self._pool_period:
            return None
        if self._fresh_starts:
            is_due = (world.episodes.length == 0).any()
        else:
            is_due = (counter[LOW] // self.num_envs - 1) % self._pool_period == 0

        def draw(pool: Start, keys: jax.Array) -> Tree:
            return cast_like(pool, self._for_each(self.environment.next_start)(keys))

        return update_if(is_due, draw, world.pool, own_keys)

    def _for_each(self, method: Callable[..., Tree]) -> Callable[..., Tree]:
        return self._devices.map(jax.vmap(method), BY_ROW, BY_ROW)

    def _keys(self, keys: jax.Array, counter: StepCounter) -> jax.Array:
        def key_of(env: jax.Array) -> jax.Array:
            return clock.key_at(keys, Stream.ENVIRONMENT, counter, env)

        return jax.vmap(key_of)(jnp.arange(self.num_envs))

    def _upcoming(
        self, curricula_state: CurriculaState | None, keys: jax.Array, counter: StepCounter
    ) -> Values:
        if not (self.curricula and curricula_state):
            return {}
        return self.curricula.draw(curricula_state, keys, counter, self.num_envs)
