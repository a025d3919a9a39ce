"""Environments written in JAX, in gymnax's style, which run inside the compiled loop."""

from typing import Any, NamedTuple

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np

from agents import spaces
from agents.errors import InputError
from replay_memory.records import Tree
from runners.environments.records import TimeStep, Traits

NO_TIME_LIMIT = 2**31 - 1
_GYMNAX_INFO = ("discount", "terminated", "truncated", "final_observation")


class EpisodeState(NamedTuple):
    env: Tree
    total_reward: jax.Array
    length: jax.Array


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
        self.params = getattr(env, "default_params", None) if params is None else params
        self.observation_space = _as_gymnasium(env.observation_space(self.params))
        self.action_space = _as_gymnasium(env.action_space(self.params))
        limit = getattr(self.params, "max_steps_in_episode", NO_TIME_LIMIT)
        limit = int(limit) if limit < NO_TIME_LIMIT else None
        self.traits = Traits(self.observation_space, self.action_space, 1, limit)

    def reset(self, key: jax.Array) -> tuple[EpisodeState, Tree]:
        observation, state = self.env.reset(key, self.params)
        # A weakly typed leaf would change its type at the first step, and compile the loop again.
        state = jax.tree.map(lambda leaf: jnp.asarray(leaf, jnp.asarray(leaf).dtype), state)
        return EpisodeState(state, jnp.zeros(()), jnp.zeros((), jnp.int32)), self._read(observation)

    def step(
        self, key: jax.Array, state: EpisodeState, action: Tree, max_steps: int | None
    ) -> tuple[EpisodeState, TimeStep, Ending]:
        result = self.env.step(key, state.env, action, self.params)
        if len(result) != 6 or "final_observation" not in result[-1]:
            raise InputError(
                "A JAX environment's step must reset itself and return (observation, state, "
                "reward, terminated, truncated, info) with info['final_observation'], as in "
                "gymnax 1."
            )
        observation, env, reward, terminated, truncated, info = result
        if spaces.MASK in info and not spaces.has_mask(self.observation_space):
            raise InputError(
                "A JAX environment cannot give its action_mask in info, since its reset returns "
                "none. Make the observation a Dict, with the mask under the key 'action_mask'."
            )
        observation, reward = self._read(observation), jnp.float32(reward).reshape(())
        terminated, truncated = jnp.bool_(terminated).reshape(()), jnp.bool_(truncated).reshape(())
        env = jax.tree.map(lambda old, new: jnp.asarray(new, old.dtype), state.env, env)
        total_reward, length = state.total_reward + reward, state.length + 1
        if max_steps is not None:
            cut = (length >= max_steps) & ~(terminated | truncated)
            fresh, first = self.reset(jax.random.fold_in(key, 1 << 31))
            env, observation = jax.tree.map(
                lambda new, old: jnp.where(cut, new, old), (fresh.env, first), (env, observation)
            )
            truncated |= cut
        ended = terminated | truncated
        successor = self._read(info["final_observation"])
        numbers = {
            name: jnp.float32(value).reshape(())
            for name, value in info.items()
            if name not in _GYMNAX_INFO and isinstance(value, jax.Array) and value.size == 1
        }
        return (
            EpisodeState(env, jnp.where(ended, 0.0, total_reward), jnp.where(ended, 0, length)),
            TimeStep(reward, terminated, truncated, successor, observation),
            Ending(ended, total_reward, length, numbers),
        )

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
