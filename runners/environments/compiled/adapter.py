"""Environments written in JAX, in gymnax's style, which run inside the compiled loop."""

import copy
import dataclasses
import functools
import inspect
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from agents import spaces
from agents.errors import InputError
from agents.policy import tensor_file
from replay_memory.records import Tree, cast_like
from runners.core.time_step import PLAYER_REWARDS, TimeStep
from runners.environments.compiled.spaces import as_gymnasium
from runners.environments.curricula.curricula import Values, as_info, check_parameter_names
from runners.environments.info import flatten
from runners.environments.spec import EnvironmentSpec, identity_of

NO_TIME_LIMIT = 2**31 - 1
_NOT_LOGGED = ("discount", "terminated", "truncated", "final_observation", PLAYER_REWARDS)
_ENDING_IN_INFO = {"truncated", "final_observation"}
_METHODS = {
    "observation_space": ("params",),
    "action_space": ("params",),
    "reset": ("key", "params"),
    "step": ("key", "state", "action", "params"),
}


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


class JaxEnvironment:
    """A gymnax-style environment with its parameters. Methods handle one copy; `vmap` them."""

    def __init__(self, env: Any, params: Any = None) -> None:
        _check_signatures(env)
        self.env = env
        self.params: Any = getattr(env, "default_params", None) if params is None else params
        self.observation_space = as_gymnasium(env.observation_space(self.params))
        self.action_space = as_gymnasium(env.action_space(self.params))
        spaces.check_supported(self.observation_space, "observation")
        spaces.check_supported(self.action_space, "action")
        limit = getattr(self.params, "max_steps_in_episode", None) or NO_TIME_LIMIT
        self._time_limit = int(limit) if limit < NO_TIME_LIMIT else None
        # Known once a step has been traced.
        self._has_one_flag = False

    @property
    def spec(self) -> EnvironmentSpec:
        name = str(getattr(self.env, "name", type(self.env).__name__))
        return EnvironmentSpec(
            observation_space=self.observation_space,
            action_space=spaces.without_huge_bounds(self.action_space),
            stack_size=1,
            time_limit=self._time_limit,
            declared_spaces=(self.observation_space, self.action_space),
            identity=identity_of(name, tensor_file.flatten(self.params)),
            notices=(self._one_flag_notice(),) if self._has_one_flag else (),
        )

    def check_parameters(self, names: Sequence[str]) -> None:
        """Only the leaves of `params` can change inside a compiled program."""
        leaves = tensor_file.flatten(self.params) if dataclasses.is_dataclass(self.params) else {}
        check_parameter_names(names, [name for name, leaf in leaves.items() if np.ndim(leaf) == 0])

    def reset(self, key: jax.Array, parameters: Values | None = None) -> tuple[EpisodeState, Tree]:
        result = self.env.reset(key, self._params_with(parameters))
        if not (isinstance(result, tuple | list) and len(result) == 2):
            raise InputError("A JAX environment's reset must return (observation, state).")
        observation, state = result
        # A weakly typed leaf would change its type at the first step, and compile the loop again.
        state = jax.tree.map(lambda leaf: jnp.asarray(leaf, jnp.asarray(leaf).dtype), state)
        episode = EpisodeState(state, jnp.zeros(()), jnp.zeros((), jnp.int32), parameters or {})
        return episode, self._read(observation)

    def step(
        self,
        key: jax.Array,
        state: EpisodeState,
        action: Tree,
        max_steps: int | jax.Array | None,
        upcoming: Values | None = None,
    ) -> tuple[EpisodeState, TimeStep, Ending]:
        """`upcoming` are the parameters of the next episode."""
        parameters = state.parameters
        if jax.config.jax_enable_x64:  # type: ignore[attr-defined]
            action = jax.tree.map(_widened, action)
        observation, env, reward, terminated, truncated, info = self._step(key, state, action)
        _check_state(state.env, env)
        observation, reward = self._read(observation), _scalar("reward", reward, jnp.float32)
        terminated = _scalar("terminated flag", terminated, bool)
        truncated = _scalar("truncated flag", truncated, bool)
        env = cast_like(state.env, env)
        total_reward, length = state.total_reward + reward, state.length + 1
        cut = max_steps is not None and (length >= max_steps) & ~(terminated | truncated)
        truncated |= cut
        ended = terminated | truncated
        # The environment's own reset knows neither of this limit nor of the new parameters, and
        # one with a single flag may not reset itself at all.
        always_resets = bool(upcoming) or self._has_one_flag
        if max_steps is not None or always_resets:
            fresh, first = self.reset(jax.random.fold_in(key, 1 << 31), upcoming)
            env, observation, parameters = jax.tree.map(
                lambda new, old: jnp.where(ended if always_resets else cut, new, old),
                (fresh.env, first, fresh.parameters),
                (env, observation, parameters),
            )
        successor = self._read(info["final_observation"])
        logged = {name: value for name, value in info.items() if name not in _NOT_LOGGED}
        numbers = {
            name: jnp.float32(value).reshape(())
            for name, value in flatten({**logged, **as_info(state.parameters)}).items()
            if isinstance(value, jax.Array) and value.size == 1
        }
        learnt_from = jnp.float32(info.get(PLAYER_REWARDS, reward))
        totals = jnp.where(ended, 0.0, total_reward), jnp.where(ended, 0, length)
        return (
            EpisodeState(env, *totals, parameters),
            TimeStep(learnt_from, terminated, truncated, successor, observation),
            Ending(ended, total_reward, length, numbers),
        )

    def _step(self, key: jax.Array, state: EpisodeState, action: Tree) -> Sequence[Any]:
        """Returns the six results of gymnax 1's step, whichever form the environment's has."""
        params = self._params_with(state.parameters)
        result = self.env.step(key, state.env, action, params)
        has_info = isinstance(result, tuple | list) and isinstance(result[-1], Mapping)
        if has_info and len(result) == 5 and result[-1].keys() >= _ENDING_IN_INFO:
            observation, env, reward, done, info = result
            truncated = _scalar("truncated flag", info["truncated"], bool)
            terminated = info.get("terminated", _scalar("done flag", done, bool) & ~truncated)
            result = observation, env, reward, terminated, truncated, info
        elif has_info and len(result) == 5:
            self._has_one_flag = True
            result = self._with_two_flags(result, key, state, action)
        elif not (has_info and len(result) == 6 and "final_observation" in result[-1]):
            raise InputError(
                "A JAX environment's step must reset itself and return (observation, state, "
                "reward, terminated, truncated, info) with info['final_observation'], as in "
                "gymnax 1, or return (observation, state, reward, done, info)."
            )
        if spaces.MASK in result[-1] and not spaces.has_mask(self.observation_space):
            raise InputError(
                "A JAX environment cannot give its action_mask in info, since its reset returns "
                "none. Make the observation a Dict, with the mask under the key 'action_mask'."
            )
        checked: Sequence[Any] = result
        return checked

    def _with_two_flags(
        self, result: Sequence[Any], key: jax.Array, state: EpisodeState, action: Tree
    ) -> Sequence[Any]:
        observation, env, reward, done, info = result
        done = _scalar("done flag", done, bool)
        truncated, final = jnp.zeros((), bool), info.get("final_observation", observation)
        if self._time_limit is not None:
            # Under a later limit, the same step shows whether the episode would have gone on, and
            # the observation that a reset replaces. The compiler shares the work of the two.
            params = self._params_with(state.parameters)
            later = _with_fields(params, max_steps_in_episode=params.max_steps_in_episode + 1)
            successor, _, _, has_ended, _ = self.env.step(key, state.env, action, later)
            truncated = done & ~_scalar("done flag", has_ended, bool)
            final = jax.tree.map(functools.partial(jnp.where, truncated), successor, final)
        info = {**info, "final_observation": final}
        return observation, env, reward, done & ~truncated, truncated, info

    def _one_flag_notice(self) -> str:
        if self._time_limit is not None:
            return (
                "the environment's step returns one `done` flag. An ending that a larger "
                f"max_steps_in_episode than {self._time_limit:,} would put off counts as a time "
                "limit (truncated), and any other as a termination."
            )
        return (
            "the environment's step returns one `done` flag and its parameters have no "
            "max_steps_in_episode, so every ending counts as a termination. For a time limit "
            "(truncated), bind Runner.max_steps_per_episode in place of the environment's own."
        )

    def _params_with(self, parameters: Values | None) -> Any:
        if not parameters:
            return self.params
        return _with_fields(self.params, **parameters)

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
            raise InputError(
                "The environment's observation does not fit its observation_space "
                f"{self.observation_space}: {error!r}. Make the two agree."
            ) from None


def _check_signatures(env: Any) -> None:
    for method, arguments in _METHODS.items():
        try:
            inspect.signature(getattr(env, method)).bind(*arguments)
        except (AttributeError, TypeError):
            raise InputError(
                f"A JAX environment needs the method {method}({', '.join(arguments)}), as in "
                f"gymnax, which {type(env).__name__} lacks."
            ) from None


def _with_fields(params: Any, **fields: Any) -> Any:
    """Parameters may be a dataclass, a named tuple or a plain object."""
    if isinstance(params, tuple):
        return params._replace(**fields)  # type: ignore[attr-defined]
    if dataclasses.is_dataclass(params) and not isinstance(params, type):
        return dataclasses.replace(params, **fields)
    changed = copy.copy(params)
    vars(changed).update(fields)
    return changed


def _scalar(name: str, value: Any, dtype: Any) -> jax.Array:
    if value is None or jnp.size(value) != 1:
        raise InputError(f"The environment's {name} must be one number, not {value!r}.")
    return jnp.asarray(value, dtype).reshape(())


def _widened(action: jax.Array) -> jax.Array:
    """A weakly typed action takes the precision of the environment's own numbers."""
    is_float = jnp.issubdtype(action.dtype, jnp.floating)
    return jax.lax.convert_element_type(action, float) if is_float else action


def _check_state(before: Tree, after: Tree) -> None:
    old, new = (jax.tree.map(jnp.shape, state) for state in (before, after))
    if old != new:
        raise InputError(
            f"The environment's reset returns a state of the shapes {old}, but the second result "
            f"of its step has {new}. Make the two agree."
        )
