"""What a simulator written in JAX provides, to run inside the compiled loop."""

import abc
from collections.abc import Mapping
from typing import Any

import jax
from gymnasium.spaces import Space

from replay_memory.records import Tree

# The observation, the state, the reward, terminated, truncated, and `info`.
StepResult = tuple[Tree, Tree, Any, Any, Any, Mapping[str, Any]]


class JaxEnvironment(abc.ABC):
    """One copy of a simulator, as pure functions. Levodopa batches it, resets it and limits it.

    It may also have `render(state)`, which returns an RGB array and is not compiled.

    Attributes:
        observation_space: A Gymnasium space. A mask is the key 'action_mask' of a Dict.
        action_space: A Gymnasium space.
        max_episode_steps: Episodes are truncated at this length.
        reset_pool_period: For an expensive `reset`. Each copy then keeps its next first state in a
            pool, which is drawn anew every so many steps.
        critic_only: Keys of a Dict observation that an actor does not see, unless told otherwise.
    """

    observation_space: Space[Any]
    action_space: Space[Any]
    max_episode_steps: int | None = None
    reset_pool_period: int | None = None
    critic_only: tuple[str, ...] = ()

    @abc.abstractmethod
    def reset(self, key: jax.Array) -> tuple[Tree, Tree]:
        """Returns an episode's first observation and state."""

    @abc.abstractmethod
    def step(self, key: jax.Array, state: Tree, action: Tree) -> StepResult:
        """Returns the observation, state, reward, terminated, truncated and info. Never resets."""
