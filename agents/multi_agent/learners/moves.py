"""A move is an action as one vector that gradients can pass through.

It holds the continuous part, in [-1, 1], and then a weight for each choice of each branch.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp

from agents.components.actions import Action, ActionDistribution, ActionLayout
from replay_memory.records import Tree

_LARGEST_ACTION = 1 - 1e-6


class Draw(NamedTuple):
    """A move, its continuous part before the tanh, and the probabilities of its choices."""

    move: jax.Array
    unsquashed: jax.Array
    chances: jax.Array


class Moves(NamedTuple):
    """A distribution over moves. Each branch is a Gumbel-softmax (Jang et al. 2017).

    That density is unbounded near the corners, so choices are scored as a categorical.
    """

    layout: ActionLayout
    policy: ActionDistribution
    gumbel_temperature: float
    has_std: bool

    def greedy(self) -> jax.Array:
        return self._move(self.policy.mean, jnp.exp(self.policy.log_p))

    def draw(self, key: jax.Array) -> Draw:
        mean, log_std, log_p = self.policy
        continuous_key, discrete_key = jax.random.split(key)
        if self.has_std:
            mean += jnp.exp(log_std) * jax.random.normal(continuous_key, mean.shape)
        logits = (log_p + jax.random.gumbel(discrete_key, log_p.shape)) / self.gumbel_temperature
        return Draw(self._move(mean, jax.nn.softmax(logits)), mean, jnp.exp(log_p))

    def pick(self, key: jax.Array | None) -> jax.Array:
        """Returns a drawn move, or without a key the greedy one."""
        return self.greedy() if key is None else self.draw(key).move

    def log_density(self, draw: Draw) -> jax.Array:
        """The draw may come from another distribution. Its choices are averaged over."""
        of_discrete = (draw.chances * self.policy.log_p).sum((1, 2))
        return self.policy.squashed_log_density(draw.unsquashed) + of_discrete

    def log_likelihood(self, move: jax.Array) -> jax.Array:
        """Scores a stored move."""
        continuous, weights = jnp.split(move, [self.layout.num_continuous], -1)
        unsquashed = jnp.arctanh(jnp.clip(continuous, -_LARGEST_ACTION, _LARGEST_ACTION))
        return self.log_density(Draw(move, unsquashed, self.layout.by_branch(weights, 0.0)))

    def _move(self, unsquashed: jax.Array, weights: jax.Array) -> jax.Array:
        return jnp.concatenate([jnp.tanh(unsquashed), self.layout.flat(weights)], -1)


def width(layout: ActionLayout) -> int:
    return layout.num_continuous + layout.num_logits


def as_move(layout: ActionLayout, action: Action) -> jax.Array:
    return jnp.concatenate(
        [jnp.clip(action.continuous, -1.0, 1.0), layout.one_hot(action.discrete)], -1
    )


def as_action(layout: ActionLayout, move: jax.Array) -> Tree:
    continuous, weights = jnp.split(move, [layout.num_continuous], -1)
    return layout.join(Action(continuous, layout.by_branch(weights, -1.0).argmax(-1)))


def join(layouts: Sequence[ActionLayout], moves: Sequence[jax.Array]) -> jax.Array:
    """Returns several players' moves as one move of the Tuple of their action spaces."""
    pairs = zip(layouts, moves, strict=True)
    continuous, weights = zip(
        *(jnp.split(m, [own.num_continuous], -1) for own, m in pairs), strict=True
    )
    return jnp.concatenate([*continuous, *weights], -1)
