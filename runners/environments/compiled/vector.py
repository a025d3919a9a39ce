"""Many copies of a JAX environment that step as one, with their time limit and curricula."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from replay_memory.records import Tree, cast_like
from runners.core import clock
from runners.core.clock import StepCounter, Stream
from runners.core.time_step import TimeStep
from runners.environments.compiled.adapter import (
    NO_TIME_LIMIT,
    Ending,
    EpisodeState,
    JaxEnvironment,
)
from runners.environments.curricula.curricula import Curricula, CurriculaState, Values


class World(NamedTuple):
    """The state of the environments. `course` is the curricula's, under its stored name."""

    episodes: EpisodeState
    course: CurriculaState | None


class JaxEnvironments:
    """Its methods are pure. `keys` are the run's, from `clock.stream_keys`."""

    def __init__(
        self,
        environment: JaxEnvironment,
        num_envs: int,
        max_steps: int | None,
        curricula: Curricula | None = None,
    ) -> None:
        if curricula:
            environment.check_parameters(curricula.names)
        self.environment, self.num_envs, self.curricula = environment, num_envs, curricula
        self._max_steps = max_steps and min(max_steps, NO_TIME_LIMIT)
        # A step is traced for its shapes too, and `jit` keeps that trace for the loop.
        self.step = jax.jit(self._step, inline=True)

    def reset(self, keys: jax.Array) -> tuple[World, Tree]:
        """Returns the first state and the first observations."""
        counter, curricula_state = (
            clock.at_start(),
            self.curricula.init() if self.curricula else None,
        )
        parameters = self._upcoming(curricula_state, keys, counter)
        episodes, frame = jax.vmap(self.environment.reset)(self._keys(keys, counter), parameters)
        return World(episodes, curricula_state), frame

    def _step(
        self, keys: jax.Array, world: World, action: Tree, counter: StepCounter
    ) -> tuple[World, TimeStep, Ending]:
        curricula_state, limit = world.course, self._max_steps
        cut = (
            jnp.where(curricula_state.must_reset, 1, limit or NO_TIME_LIMIT)
            if curricula_state
            else limit
        )
        step = jax.vmap(self.environment.step, (0, 0, 0, None, 0))
        own_keys, upcoming = (
            self._keys(keys, counter),
            self._upcoming(curricula_state, keys, counter),
        )
        episodes, timestep, ending = step(own_keys, world.episodes, action, cut, upcoming)
        if self.curricula and curricula_state:
            curricula_state = self.curricula.advance(
                curricula_state, ending.ended, ending.total_reward, counter
            )
        return cast_like(world, World(episodes, curricula_state)), timestep, ending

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
