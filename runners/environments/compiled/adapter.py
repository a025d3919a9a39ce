"""One copy of a JAX environment, which resets itself and keeps its episode's totals."""

import contextlib
import copy
import dataclasses
import numbers
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from agents import spaces
from agents.errors import InputError
from agents.multi_agent.simulator import Simulator
from agents.settings import Count32, normalise
from replay_memory.records import Tree, cast_like
from runners.core.time_step import PLAYER_REWARDS, TimeStep
from runners.environments.compiled.protocol import JaxEnvironment, StepResult, as_gymnasium
from runners.environments.conversions import ends_in_info, flatten_info, misfit, not_a_number
from runners.environments.curricula import Values, as_info, check_parameter_names
from runners.environments.spec import EnvironmentSpec, constructor_arguments, identity_of
from runners.environments.step_info import InfoReader, InfoSurvey

NO_TIME_LIMIT = 2**31 - 1
FINAL_OBSERVATION = "final_observation"
_NOT_LOGGED = ("discount", "terminated", "truncated", FINAL_OBSERVATION, PLAYER_REWARDS)


class EpisodeState(NamedTuple):
    env: Tree
    total_reward: jax.Array
    length: jax.Array
    parameters: Values


class Ending(NamedTuple):
    """An episode's totals, which count where `ended` is true."""

    ended: jax.Array
    total_reward: jax.Array
    length: jax.Array
    info: dict[str, jax.Array]


class Start(NamedTuple):
    """An episode before its first step."""

    episode: EpisodeState
    observation: Tree


class CompiledEnvironment:
    """Adapts a `JaxEnvironment`. Methods handle one copy; `vmap` them."""

    # Whether the environment's own `step` starts the next episode.
    resets_itself: bool = False

    def __init__(self, env: JaxEnvironment) -> None:
        name = type(env).__name__
        for role in ("observation_space", "action_space"):
            if callable(getattr(env, role, print)):
                raise InputError(f"{name} needs the attribute {role}, from gymnasium.spaces.")
        self.env: Any = env
        self._adopt_spaces(env.observation_space, env.action_space)
        self._adopt_limits()

    @property
    def spec(self) -> EnvironmentSpec:
        name = str(getattr(self.env, "name", type(self.env).__name__))
        return EnvironmentSpec(
            observation_space=self.observation_space,
            action_space=spaces.without_huge_bounds(self.action_space),
            stack_size=1,
            time_limit=self.time_limit,
            declared_spaces=(self.observation_space, self.action_space),
            identity=identity_of(name, self._arguments()),
            critic_only=tuple(getattr(self.env, "critic_only", ())),
            arguments=tuple(constructor_arguments(self.env).items()),
        )

    def check_parameters(self, names: Sequence[str]) -> None:
        known = self._arguments().keys() - JaxEnvironment.__annotations__.keys()
        check_parameter_names(names, known)

    def render(self, state: Tree) -> Any:
        return self.env.render(state)

    def simulator(self, episodes: EpisodeState) -> Simulator | None:
        """Takes a batch of episodes. Only some games can be searched."""
        return None

    def reset(self, key: jax.Array, parameters: Values | None = None) -> Start:
        with full_precision():
            result = self._reset(key, parameters or {})
        if not (isinstance(result, tuple | list) and len(result) == 2):
            raise InputError("A JAX environment's reset must return (observation, state).")
        observation, state = result
        # A weakly typed leaf would change its type at the first step, and compile the loop again.
        state = jax.tree.map(lambda leaf: jnp.asarray(leaf, jnp.asarray(leaf).dtype), state)
        episode = EpisodeState(state, jnp.zeros(()), jnp.zeros((), jnp.int32), parameters or {})
        return Start(episode, self._read(observation))

    def next_start(self, key: jax.Array, parameters: Values | None = None) -> Start:
        """Resets with a key that is independent of a step's `key`."""
        return self.reset(jax.random.fold_in(key, 1 << 31), parameters)

    def step(
        self,
        key: jax.Array,
        state: EpisodeState,
        action: Tree,
        max_steps: int | jax.Array | None,
        upcoming: Values | None = None,
        pooled: Start | None = None,
        info_reader: InfoReader | None = None,
    ) -> tuple[EpisodeState, TimeStep, Ending]:
        """The next episode is the `pooled` one, or a new one with the `upcoming` parameters."""
        parameters = state.parameters
        if jax.config.jax_enable_x64:  # type: ignore[attr-defined]
            action = jax.tree.map(_widened, action)
        with full_precision():
            observation, env, reward, terminated, truncated, info = self._step(key, state, action)
        check_state(state.env, env)
        if spaces.MASK in info and not spaces.has_mask(self.observation_space):
            raise InputError(
                "A JAX environment cannot give its action_mask in info, since its reset returns "
                "none. Make the observation a Dict, with the mask under the key 'action_mask'."
            )
        observation, reward = self._read(observation), scalar("reward", reward, jnp.float32)
        successor = self._read(info.get(FINAL_OBSERVATION, observation))
        terminated = scalar("terminated flag", terminated, bool)
        truncated = scalar("truncated flag", truncated, bool)
        env = cast_like(state.env, env)
        total_reward, length = state.total_reward + reward, state.length + 1
        cut = max_steps is not None and (length >= max_steps) & ~(terminated | truncated)
        truncated |= cut
        ended = terminated | truncated
        # An environment's own reset knows neither of this limit nor of the new parameters.
        always_resets = bool(upcoming) or not self.resets_itself
        if max_steps is not None or always_resets:
            fresh, first = pooled or self.next_start(key, upcoming)
            env, observation, parameters = jax.tree.map(
                lambda new, old: jnp.where(ended if always_resets else cut, new, old),
                (fresh.env, first, fresh.parameters),
                (env, observation, parameters),
            )
        logged = {name: value for name, value in info.items() if name not in _NOT_LOGGED}
        shown = {
            name: jnp.float32(value).reshape(())
            for name, value in flatten_info({**logged, **as_info(state.parameters)}).items()
            if isinstance(value, jax.Array) and value.size == 1
        }
        learnt_from = jnp.float32(info.get(PLAYER_REWARDS, reward))
        stored = info_reader.read(info) if info_reader else {}
        totals = jnp.where(ended, 0.0, total_reward), jnp.where(ended, 0, length)
        return (
            EpisodeState(env, *totals, parameters),
            TimeStep(learnt_from, terminated, truncated, successor, observation, stored),
            Ending(ended, total_reward, length, shown),
        )

    def survey_info(self, keys: Sequence[str]) -> InfoSurvey:
        """Traces a step, which shows all the keys that any step has."""
        found = InfoSurvey(keys, is_traced=True)

        def first_step(key: jax.Array) -> None:
            action = jax.tree.map(lambda leaf: leaf[0], spaces.zeros(self.action_space, 1))
            self.step(key, self.reset(key).episode, action, None, info_reader=found)

        jax.eval_shape(first_step, jax.random.key(0))
        return found

    def _adopt_spaces(self, observation_space: Any, action_space: Any) -> None:
        self.observation_space = as_gymnasium(observation_space)
        self.action_space = as_gymnasium(action_space)
        spaces.check_supported(self.observation_space, "observation")
        spaces.check_supported(self.action_space, "action")

    def _adopt_limits(self) -> None:
        self.time_limit, self.reset_pool_period = (
            normalise(f"{type(self.env).__name__}.{name}", Count32 | None, getattr(self.env, name))
            for name in ("max_episode_steps", "reset_pool_period")
        )

    def _arguments(self) -> dict[str, Any]:
        """Returns the numbers among its attributes."""
        own = {**vars(type(self.env)), **vars(self.env)}
        return {n: x for n, x in own.items() if isinstance(x, numbers.Real) and n[0] != "_"}

    def _reset(self, key: jax.Array, parameters: Values) -> Any:
        return with_fields(self.env, **parameters).reset(key)

    def _step(self, key: jax.Array, state: EpisodeState, action: Tree) -> Sequence[Any]:
        # Some simulators write to the dicts in their state.
        state = jax.tree.map(lambda leaf: leaf, state)
        observation, env, reward, terminated, truncated, info = self._play(key, state, action)
        terminated = scalar("terminated flag", terminated, bool)
        is_late = (state.length + 1 >= (self.time_limit or NO_TIME_LIMIT)) & ~terminated
        truncated = scalar("truncated flag", truncated, bool) | is_late
        return observation, env, reward, terminated, truncated, info

    def _play(self, key: jax.Array, state: EpisodeState, action: Tree) -> StepResult:
        result: StepResult = with_fields(self.env, **state.parameters).step(key, state.env, action)
        if not ends_in_info(result, 6):
            raise InputError(
                "A JaxEnvironment's step must return (observation, state, reward, terminated, "
                "truncated, info), with a dict as info."
            )
        return result

    def _read(self, observation: Tree) -> Tree:
        def read(leaf: Any, value: jax.Array) -> jax.Array:
            if jnp.size(value) != np.prod(leaf.shape):
                raise InputError(
                    f"The environment's observation has shape {jnp.shape(value)}, but its "
                    f"observation_space says {leaf.shape}. Make the two agree."
                )
            return jnp.asarray(value, spaces.dtype_of(leaf)).reshape(leaf.shape)

        try:
            return spaces.map_leaves(read, self.observation_space, observation)
        except (KeyError, IndexError, TypeError) as error:
            raise misfit(self.observation_space, error) from None


def full_precision() -> contextlib.AbstractContextManager[object]:
    """For a simulator's products. By default a recent GPU keeps 10 of float32's 23 bits in them."""
    return jax.default_matmul_precision("highest")


def with_fields(params: Any, **fields: Any) -> Any:
    """Parameters may be a dataclass, a named tuple or a plain object."""
    if not fields:
        return params
    if isinstance(params, tuple):
        return params._replace(**fields)  # type: ignore[attr-defined]
    if dataclasses.is_dataclass(params) and not isinstance(params, type):
        return dataclasses.replace(params, **fields)
    changed = copy.copy(params)
    vars(changed).update(fields)
    return changed


def scalar(name: str, value: Any, dtype: Any) -> jax.Array:
    if value is None or isinstance(value, Mapping) or jnp.size(value) != 1:
        raise not_a_number(name, value)
    return jnp.asarray(value, dtype).reshape(())


def _widened(action: jax.Array) -> jax.Array:
    """A weakly typed action takes the precision of the environment's own numbers."""
    is_float = jnp.issubdtype(action.dtype, jnp.floating)
    return jax.lax.convert_element_type(action, float) if is_float else action


def check_state(before: Tree, after: Tree) -> None:
    # A state's own `==` may compare by identity, or fail on a static field that is an array.
    layouts = [
        (jax.tree.structure(state), [jnp.shape(leaf) for leaf in jax.tree.leaves(state)])
        for state in (before, after)
    ]
    if layouts[0] != layouts[1]:
        old, new = (jax.tree.map(jnp.shape, state) for state in (before, after))
        raise InputError(
            f"The environment's reset returns a state of the shapes {old}, but the second result "
            f"of its step has {new}. Make the two agree."
        )
