"""What a simulator written in JAX provides, to run inside the compiled loop."""

import abc
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete, Space, Tuple

from agents.errors import InputError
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


class JaxGame(abc.ABC):
    """One copy of a game with several players, as pure functions. It is a `JaxEnvironment`'s twin.

    Observations, actions and rewards are dicts by player. It may also have `render(state)`.

    Attributes:
        observation_spaces: By player. A mask is the key 'action_mask' of a Dict.
        action_spaces: By player. Their order is the one in which `current_player` counts.
        takes_turns: If so, `current_player` says who moves, and `step` gets that action alone.
        state_space: That of `global_state`, which a central critic reads.
        is_zero_sum: Whether the players' rewards cancel. Evaluation then plays a fixed opponent.
        has_hidden_information: Whether the state holds anything that a player must not know.
        max_episode_steps: Episodes are truncated at this length.
        reset_pool_period: As in a `JaxEnvironment`.
    """

    observation_spaces: Mapping[Any, Space[Any]]
    action_spaces: Mapping[Any, Space[Any]]
    takes_turns: bool = False
    state_space: Space[Any] | None = None
    is_zero_sum: bool = False
    has_hidden_information: bool = True
    max_episode_steps: int | None = None
    reset_pool_period: int | None = None

    @abc.abstractmethod
    def reset(self, key: jax.Array) -> tuple[Tree, Tree]:
        """Returns an episode's first observations and state."""

    @abc.abstractmethod
    def step(self, key: jax.Array, state: Tree, actions: Tree, /) -> StepResult:
        """Returns the observations, state, rewards, terminated, truncated and info.

        The two flags are the whole game's. It never resets.
        """

    def current_player(self, state: Tree) -> jax.Array | int:
        raise InputError(f"{type(self).__name__} takes_turns. Give it current_player(state).")

    def global_state(self, state: Tree) -> Tree:
        raise InputError(f"{type(self).__name__} has a state_space. Give it global_state(state).")


def as_gymnasium(space: Any) -> Space[Any]:
    """Reads a space of Gymnasium, of gymnax, or of any class with gymnax's fields."""
    if isinstance(space, Space):
        return space
    parts = getattr(space, "spaces", None)
    if isinstance(parts, Mapping):
        return Dict({key: as_gymnasium(part) for key, part in parts.items()})
    if parts is not None:
        return Tuple([as_gymnasium(part) for part in parts])
    if hasattr(space, "nvec"):
        return MultiDiscrete(np.array(space.nvec))
    if hasattr(space, "n"):
        return Discrete(int(space.n), start=int(getattr(space, "start", 0)))
    if all(hasattr(space, field) for field in ("low", "high", "shape")):
        shape = tuple(np.ravel(space.shape).astype(int).tolist())
        low, high = (_bound(bound, shape) for bound in (space.low, space.high))
        return Box(low, high, shape, np.dtype(getattr(space, "dtype", "float32")).type)
    raise InputError(
        f"The JAX environment's space {space!r} has none of gymnax's fields: `n`; `low`, `high` "
        "and `shape`; or `spaces`. Give it those, or return one from gymnasium.spaces."
    )


def _bound(bound: Any, shape: tuple[int, ...]) -> Any:
    """Gymnasium takes one number that is not a bool, or an array of the whole shape."""
    array = np.array(bound)
    return array.item() + 0 if array.size == 1 else np.broadcast_to(array, shape).copy()
