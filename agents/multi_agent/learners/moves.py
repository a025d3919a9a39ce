"""A move is an action as one vector that gradients can pass through.

It holds the reals, in [-1, 1], and then a weight for each choice of each branch.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp

from agents.components.actions import Action, ActionDistribution, ActionLayout
from replay_memory.records import Tree

_LARGEST_REAL = 1 - 1e-6


class Draw(NamedTuple):
    """A move, the reals before their tanh, and the chances that its choices were drawn with."""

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
    has_spread: bool

    def greedy(self) -> jax.Array:
        return self._move(self.policy.mean, jnp.exp(self.policy.log_p))

    def draw(self, key: jax.Array) -> Draw:
        mean, log_std, log_p = self.policy
        real_key, choice_key = jax.random.split(key)
        if self.has_spread:
            mean += jnp.exp(log_std) * jax.random.normal(real_key, mean.shape)
        logits = (log_p + jax.random.gumbel(choice_key, log_p.shape)) / self.gumbel_temperature
        return Draw(self._move(mean, jax.nn.softmax(logits)), mean, jnp.exp(log_p))

    def pick(self, key: jax.Array | None) -> jax.Array:
        """Returns a drawn move, or without a key the greedy one."""
        return self.greedy() if key is None else self.draw(key).move

    def log_density(self, draw: Draw) -> jax.Array:
        """The draw may come from another distribution. Its choices are averaged over."""
        of_choices = (draw.chances * self.policy.log_p).sum((1, 2))
        return self.policy.squashed_log_density(draw.unsquashed) + of_choices

    def log_likelihood(self, move: jax.Array) -> jax.Array:
        """Scores a stored move."""
        reals, weights = jnp.split(move, [self.layout.num_reals], -1)
        unsquashed = jnp.arctanh(jnp.clip(reals, -_LARGEST_REAL, _LARGEST_REAL))
        return self.log_density(Draw(move, unsquashed, self.layout.by_branch(weights, 0.0)))

    def _move(self, unsquashed: jax.Array, weights: jax.Array) -> jax.Array:
        return jnp.concatenate([jnp.tanh(unsquashed), self.layout.flat(weights)], -1)


def width(layout: ActionLayout) -> int:
    return layout.num_reals + layout.num_logits


def as_move(layout: ActionLayout, action: Action) -> jax.Array:
    return jnp.concatenate([jnp.clip(action.reals, -1.0, 1.0), layout.one_hot(action.choices)], -1)


def as_action(layout: ActionLayout, move: jax.Array) -> Tree:
    reals, weights = jnp.split(move, [layout.num_reals], -1)
    return layout.join(Action(reals, layout.by_branch(weights, -1.0).argmax(-1)))


def join(layouts: Sequence[ActionLayout], moves: Sequence[jax.Array]) -> jax.Array:
    """Returns several players' moves as one move of the Tuple of their action spaces."""
    pairs = zip(layouts, moves, strict=True)
    reals, weights = zip(*(jnp.split(m, [own.num_reals], -1) for own, m in pairs), strict=True)
    return jnp.concatenate([*reals, *weights], -1)
