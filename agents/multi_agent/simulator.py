"""The game as an agent's search steps it."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from agents import spaces
from replay_memory.records import Tree


class Outcome(NamedTuple):
    """What a batch of moves leads to.

    Attributes:
        state: To step further.
        observation: That of the player who moves next.
        reward: That of the player who has moved.
        discount: Turns the next mover's value into that of the player who has moved. It is -1 if
            the turn passes, 1 if it does not, and 0 if the game is over.
    """

    state: Tree
    observation: Tree
    reward: jax.Array
    discount: jax.Array


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Simulator:
    """A batch of running games, of two players who take turns and whose rewards cancel.

    Attributes:
        state: Arrays that lead with [batch], and that only `step` can read. They are never stored.
        step: Maps one key, a batch of states and a batch of actions to their `Outcome`.
    """

    state: Tree
    step: Callable[[jax.Array, Tree, Tree], Outcome] = dataclasses.field(metadata={"static": True})

    @classmethod
    def stand_in(cls, observation: Tree) -> "Simulator":
        """For tracing an agent apart from its game, as checks of its shapes and settings do."""

        def step(key: jax.Array, state: Tree, action: Tree) -> Outcome:
            nothing = jnp.zeros(spaces.batch_size(state))
            return Outcome(state, state, nothing, nothing - 1)

        return cls(observation, step)
