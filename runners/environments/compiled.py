"""Environments written in JAX, in gymnax's style, which run inside the compiled loop."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np

from agents import spaces, tensor_file
from agents.errors import InputError
from replay_memory.records import Tree
from runners.environments.course import Values, as_info, check_parameter_names
from runners.environments.records import TimeStep, Traits

NO_TIME_LIMIT = 2**31 - 1
_GYMNAX_INFO = ("discount", "terminated", "truncated", "final_observation")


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
        self.env = env
        self.params: Any = getattr(env, "default_params", None) if params is None else params
        self.observation_space = _as_gymnasium(env.observation_space(self.params))
        self.action_space = _as_gymnasium(env.action_space(self.params))
        limit = getattr(self.params, "max_steps_in_episode", NO_TIME_LIMIT)
        limit = int(limit) if limit < NO_TIME_LIMIT else None
        self.traits = Traits(self.observation_space, self.action_space, 1, limit)

    def check_parameters(self, names: Sequence[str]) -> None:
        """Only the leaves of `params` can change inside a compiled program."""
        leaves = tensor_file.flatten(self.params) if dataclasses.is_dataclass(self.params) else {}
        check_parameter_names(names, [name for name, leaf in leaves.items() if np.ndim(leaf) == 0])

    def reset(self, key: jax.Array, parameters: Values | None = None) -> tuple[EpisodeState, Tree]:
        observation, state = self.env.reset(key, self._params_with(parameters))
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
        result = self.env.step(key, state.env, action, self._params_with(parameters))
        self._check_step(result)
        observation, env, reward, terminated, truncated, info = result
        observation, reward = self._read(observation), jnp.float32(reward).reshape(())
        terminated, truncated = jnp.bool_(terminated).reshape(()), jnp.bool_(truncated).reshape(())
        env = jax.tree.map(lambda old, new: jnp.asarray(new, old.dtype), state.env, env)
        total_reward, length = state.total_reward + reward, state.length + 1
        cut = max_steps is not None and (length >= max_steps) & ~(terminated | truncated)
        truncated |= cut
        ended = terminated | truncated
        if max_steps is not None or upcoming:
            # The environment's own reset knows neither of this limit nor of the new parameters.
            fresh, first = self.reset(jax.random.fold_in(key, 1 << 31), upcoming)
            env, observation, parameters = jax.tree.map(
                lambda new, old: jnp.where(ended if upcoming else cut, new, old),
                (fresh.env, first, fresh.parameters),
                (env, observation, parameters),
            )
        successor = self._read(info["final_observation"])
        numbers = {
            name: jnp.float32(value).reshape(())
            for name, value in {**info, **as_info(state.parameters)}.items()
            if name not in _GYMNAX_INFO and isinstance(value, jax.Array) and value.size == 1
        }
        totals = jnp.where(ended, 0.0, total_reward), jnp.where(ended, 0, length)
        return (
            EpisodeState(env, *totals, parameters),
            TimeStep(reward, terminated, truncated, successor, observation),
            Ending(ended, total_reward, length, numbers),
        )

    def _check_step(self, result: tuple[Any, ...]) -> None:
        if len(result) != 6 or "final_observation" not in result[-1]:
            raise InputError(
                "A JAX environment's step must reset itself and return (observation, state, "
                "reward, terminated, truncated, info) with info['final_observation'], as in "
                "gymnax 1."
            )
        if spaces.MASK in result[-1] and not spaces.has_mask(self.observation_space):
            raise InputError(
                "A JAX environment cannot give its action_mask in info, since its reset returns "
                "none. Make the observation a Dict, with the mask under the key 'action_mask'."
            )

    def _params_with(self, parameters: Values | None) -> Any:
        if not parameters:
            return self.params
        return dataclasses.replace(self.params, **parameters)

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


def _as_gymnasium(space: Any) -> gymnasium.Space[Any]:
    if isinstance(space, gymnasium.Space):
        return space
    from gymnax.environments.spaces import gymnax_space_to_gym_space

    converted: gymnasium.Space[Any] = gymnax_space_to_gym_space(space)
    return converted
