"""The one place that turns an action space into a distribution.

An action has a continuous part, and a discrete part of one choice from each branch. A Discrete is
one branch, and each element of a MultiDiscrete or MultiBinary is another.
"""

import itertools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium.spaces import Box, Discrete, MultiBinary, Space

from agents import spaces
from replay_memory.records import Tree

# Below any real value, yet finite, so that a softmax over only illegal actions is not NaN.
ILLEGAL = -1e30
_HALF_LOG_TWO_PI = 0.5 * math.log(2 * math.pi)


class Action(NamedTuple):
    """Shaped [batch, dimension] and [batch, branch]."""

    continuous: jax.Array
    discrete: jax.Array


class ActionLayout:
    """Converts between a space's tree of arrays and an `Action`. Dict keys go in sorted order."""

    def __init__(self, space: Space[Any]) -> None:
        self._space, self._leaves = space, spaces.leaves(space)
        self.num_continuous = sum(math.prod(s.shape) for s in self._leaves if isinstance(s, Box))
        self.branches = [int(size) for leaf in self._leaves for size in _branches(leaf)]
        self.num_logits = sum(self.branches)

    @property
    def is_bounded(self) -> bool:
        return all(leaf.is_bounded() for leaf in self._leaves if isinstance(leaf, Box))

    def split(self, action: Tree) -> Action:
        values = jax.tree.leaves(action)
        size = len(values[0])
        continuous, discrete = [jnp.zeros((size, 0))], [jnp.zeros((size, 0), jnp.int32)]
        for leaf, value in zip(self._leaves, values, strict=True):
            (continuous if isinstance(leaf, Box) else discrete).append(value.reshape(size, -1))
        return Action(jnp.concatenate(continuous, -1), jnp.concatenate(discrete, -1))

    def join(self, action: Action) -> Tree:
        unread = list(action)

        def take(leaf: Any) -> jax.Array:
            part = 0 if isinstance(leaf, Box) else 1
            value, unread[part] = jnp.split(unread[part], [math.prod(leaf.shape)], -1)
            return value.reshape(len(value), *leaf.shape)

        return spaces.map_leaves(take, self._space)

    def by_branch(self, flat: jax.Array, fill: float) -> jax.Array:
        """Turns [batch, logit] into [batch, branch, choice], with `fill` for absent choices."""
        widest = max(self.branches, default=1)
        if set(self.branches) <= {widest}:
            return flat.reshape(len(flat), len(self.branches), widest)
        starts = np.array([0, *itertools.accumulate(self.branches[:-1])])
        index = np.minimum(starts[:, None] + np.arange(widest), self.num_logits - 1)
        return jnp.where(self._exists, flat[:, index], fill)

    def flat(self, by_branch: jax.Array) -> jax.Array:
        """Inverts `by_branch`."""
        padded = by_branch.reshape(len(by_branch), -1)
        return padded if self._exists.all() else padded[:, np.flatnonzero(self._exists)]

    def can_act(self, legal: jax.Array) -> jax.Array:
        """Returns whether each mask of a batch leaves a choice in every branch."""
        return self.by_branch(legal, False).any(-1).all(-1)

    def one_hot(self, discrete: jax.Array) -> jax.Array:
        return self.flat(jax.nn.one_hot(discrete, max(self.branches, default=1)))

    def distribution(
        self, mean: jax.Array, log_std: jax.Array, logits: jax.Array, legal: jax.Array | None
    ) -> "ActionDistribution":
        """`logits` and `legal` hold the branches one after another."""
        logits = logits if legal is None else jnp.where(legal, logits, ILLEGAL)
        log_p = jax.nn.log_softmax(self.by_branch(logits, ILLEGAL))
        return ActionDistribution(mean, jnp.broadcast_to(log_std, mean.shape), log_p)

    @property
    def _exists(self) -> Any:
        return np.arange(max(self.branches, default=1)) < np.array(self.branches)[:, None]


class ActionDistribution(NamedTuple):
    """A diagonal Gaussian, and a categorical for each branch, shaped [batch, branch, choice]."""

    mean: jax.Array
    log_std: jax.Array
    log_p: jax.Array

    @property
    def legal(self) -> jax.Array:
        return self.log_p > ILLEGAL / 2

    def mode(self) -> Action:
        return Action(self.mean, self.log_p.argmax(-1))

    def sample(self, key: jax.Array) -> Action:
        # Splitting a key costs as much as a small layer, so only hybrid actions pay for it.
        is_hybrid = self.mean.size and self.log_p.size
        continuous_key, discrete_key = jax.random.split(key) if is_hybrid else (key, key)
        noise = jax.random.normal(continuous_key, self.mean.shape)
        discrete = jax.random.categorical(discrete_key, self.log_p)
        return Action(self.mean + jnp.exp(self.log_std) * noise, discrete)

    def sample_uniform(self, key: jax.Array) -> Action:
        """Draws evenly from [-1, 1] and the legal choices, whatever the distribution prefers."""
        continuous_key, discrete_key = jax.random.split(key)
        continuous = jax.random.uniform(continuous_key, self.mean.shape, minval=-1.0)
        scores = jnp.where(self.legal, jax.random.uniform(discrete_key, self.log_p.shape), -1.0)
        return Action(continuous, scores.argmax(-1))

    def log_prob(self, action: Action) -> jax.Array:
        chosen = jax.nn.one_hot(action.discrete, self.log_p.shape[-1], dtype=bool)
        return self._log_density(action.continuous) + jnp.where(chosen, self.log_p, 0.0).sum((1, 2))

    def squashed_log_density(self, continuous: jax.Array) -> jax.Array:
        """Returns the log-density of `tanh(continuous)`, also where tanh saturates."""
        log_slope = 2 * (math.log(2) - continuous - jax.nn.softplus(-2 * continuous))
        return self._log_density(continuous) - log_slope.sum(-1)

    def branch_entropies(self) -> jax.Array:
        p = jnp.exp(self.log_p)
        return -(p * jnp.where(p > 0, self.log_p, 0.0)).sum(-1)

    def entropy(self) -> jax.Array:
        return (self.log_std + _HALF_LOG_TWO_PI + 0.5).sum(-1) + self.branch_entropies().sum(-1)

    def _log_density(self, continuous: jax.Array) -> jax.Array:
        z = (continuous - self.mean) * jnp.exp(-self.log_std)
        return -(0.5 * z**2 + self.log_std + _HALF_LOG_TWO_PI).sum(-1)


def _branches(leaf: Any) -> Any:
    if isinstance(leaf, Box):
        return []
    if isinstance(leaf, MultiBinary):
        return [2] * math.prod(leaf.shape)
    return np.ravel(leaf.n if isinstance(leaf, Discrete) else leaf.nvec)
