"""Adapts environments that have gymnax's interface, and opens gymnax's own."""

import dataclasses
import functools
import inspect
from collections.abc import Sequence
from typing import Any

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np

from agents.errors import InputError
from agents.policy import tensor_file
from replay_memory.records import Tree
from runners.environments import derived
from runners.environments.compiled import step_counters
from runners.environments.compiled.adapter import (
    FINAL_OBSERVATION,
    NO_TIME_LIMIT,
    CompiledEnvironment,
    EpisodeState,
    check_state,
    scalar,
    with_fields,
)
from runners.environments.conversions import ends_in_info
from runners.environments.curricula import Values, check_parameter_names
from runners.environments.suites.arguments import check_name, check_options, fields_of
from runners.support import extras

_ENDING_IN_INFO = {"truncated", FINAL_OBSERVATION}
_METHODS = {
    "observation_space": ("params",),
    "action_space": ("params",),
    "reset": ("key", "params"),
    "step": ("key", "state", "action", "params"),
}


class GymnaxEnvironment(CompiledEnvironment):
    """A gymnax-style environment with its parameters."""

    reset_pool_period = None

    def __init__(self, env: Any, params: Any = None) -> None:
        _check_signatures(env)
        self.env = env
        self.params: Any = getattr(env, "default_params", None) if params is None else params
        self._adopt_spaces(env.observation_space(self.params), env.action_space(self.params))
        limit = getattr(self.params, "max_steps_in_episode", None) or NO_TIME_LIMIT
        self.time_limit = int(limit) if limit < NO_TIME_LIMIT else None
        # One with a single `done` flag may not reset itself. That shows once a step is traced.
        self.resets_itself = True

    def check_parameters(self, names: Sequence[str]) -> None:
        """Only the leaves of `params` can change inside a compiled program."""
        leaves = tensor_file.flatten(self.params) if dataclasses.is_dataclass(self.params) else {}
        check_parameter_names(names, [name for name, leaf in leaves.items() if np.ndim(leaf) == 0])
        if leaves.keys() >= derived.OF_GYMNAX_CARTPOLE.keys():
            derived.check(names, derived.OF_GYMNAX_CARTPOLE)

    def render(self, state: Tree) -> Any:
        return self.env.render(without_wrappers(state), self.params)

    def _arguments(self) -> dict[str, Any]:
        return tensor_file.flatten(self.params)

    def _reset(self, key: jax.Array, parameters: Values) -> Any:
        return self.env.reset(key, with_fields(self.params, **parameters))

    def _step(self, key: jax.Array, state: EpisodeState, action: Tree) -> Sequence[Any]:
        """Returns the six results of gymnax 1's step, whichever form the environment's has."""
        params = with_fields(self.params, **state.parameters)
        result = self.env.step(key, state.env, action, params)
        if ends_in_info(result, 5) and result[-1].keys() >= _ENDING_IN_INFO:
            observation, env, reward, done, info = result
            truncated = scalar("truncated flag", info["truncated"], bool)
            terminated = info.get("terminated", scalar("done flag", done, bool) & ~truncated)
            return observation, env, reward, terminated, truncated, info
        if ends_in_info(result, 5):
            self.resets_itself = False
            return self._with_two_flags(result, key, state.env, action, params)
        if not (ends_in_info(result, 6) and FINAL_OBSERVATION in result[-1]):
            raise InputError(
                "A JAX environment's step must reset itself and return (observation, state, "
                "reward, terminated, truncated, info) with info['final_observation'], as in "
                "gymnax 1, or return (observation, state, reward, done, info)."
            )
        return result

    def _with_two_flags(
        self, result: Sequence[Any], key: jax.Array, state: Tree, action: Tree, params: Any
    ) -> Sequence[Any]:
        observation, env, reward, done, info = result
        done = scalar("done flag", done, bool)
        truncated, final = jnp.zeros((), bool), info.get(FINAL_OBSERVATION, observation)
        check_state(state, env)
        if with_more_time := self._with_more_time(state, params):
            # With more time, the same step shows whether the episode would have gone on, and the
            # observation that a reset replaces. The compiler shares the work of the two.
            state, params = with_more_time
            successor, _, _, has_ended, _ = self.env.step(key, state, action, params)
            truncated = done & ~scalar("done flag", has_ended, bool)
            final = jax.tree.map(functools.partial(jnp.where, truncated), successor, final)
        info = {**info, FINAL_OBSERVATION: final}
        return observation, env, reward, done & ~truncated, truncated, info

    def _with_more_time(self, state: Tree, params: Any) -> tuple[Tree, Any] | None:
        """Returns a state and parameters that allow one more step, if there may be a time limit."""
        if self.time_limit is not None:
            return state, with_fields(params, max_steps_in_episode=params.max_steps_in_episode + 1)
        return (step_counters.wound_back(state, self._ticks), params) if self._ticks else None

    @functools.cached_property
    def _ticks(self) -> step_counters.Ticks:
        return step_counters.find_hidden(self.env, self.params, self.action_space)


def without_wrappers(state: Tree) -> Tree:
    """Gymnax's wrappers keep the wrapped state under this name."""
    return without_wrappers(state.env_state) if hasattr(state, "env_state") else state


def _check_signatures(env: Any) -> None:
    for method, arguments in _METHODS.items():
        try:
            inspect.signature(getattr(env, method)).bind(*arguments)
        except (AttributeError, TypeError):
            raise InputError(
                f"A JAX environment needs the method {method}({', '.join(arguments)}), as in "
                f"gymnax, which {type(env).__name__} lacks."
            ) from None


def make_gymnax(name: str, kwargs: dict[str, Any]) -> tuple[Any, Any]:
    """Returns the environment and its parameters."""
    # These take longer to import than JAX, and gymnax uses them only to draw.
    plotting = ["seaborn", "matplotlib.pyplot"]
    gymnax = extras.require("gymnax", "gymnax", "The compiled loop on gymnax", plotting)
    cure = "It runs with create_gym_environment.backend = 'gymnasium'."
    check_name("gymnax", name, gymnax.registered_envs, cure if name in gymnasium.registry else None)
    if name.startswith("MNIST"):
        raise InputError(
            f"{name} downloads its data, which a name alone must not cause. To allow that, return "
            f"gymnax.make({name!r}) from Runner.create_environment_fn."
        )
    if (limit := kwargs.pop("max_episode_steps", None)) is not None:
        kwargs["max_steps_in_episode"] = limit if 0 < limit < NO_TIME_LIMIT else NO_TIME_LIMIT
    env, params = gymnax.make(name)
    fields = fields_of(params)
    check_options(name, kwargs, [*fields, *inspect.signature(type(env)).parameters])
    if arguments := {key: kwargs.pop(key) for key in list(kwargs) if key not in fields}:
        env, params = gymnax.make(name, **arguments)
    return env, dataclasses.replace(params, **kwargs)
