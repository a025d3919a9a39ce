"""Predicts numbers of any size with one set of hyperparameters (Hafner et al. 2023)."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray


def symlog(x: jax.Array) -> jax.Array:
    """sign(x) * log(1 + |x|)"""
    return jnp.sign(x) * jnp.log1p(jnp.abs(x))


def symexp(x: jax.Array) -> jax.Array:
    """Inverts `symlog`."""
    return jnp.sign(x) * jnp.expm1(jnp.abs(x))


@dataclasses.dataclass(frozen=True)
class TwoHot:
    """A number as a softmax over `num_bins` bins, which lie at symexp(linspace(-limit, limit))."""

    num_bins: int = 255
    limit: float = 20.0

    @property
    def bins(self) -> NDArray[np.float32]:
        steps = np.arange(1 - self.num_bins, self.num_bins, 2) / (self.num_bins - 1)
        return np.asarray(np.sign(steps) * np.expm1(self.limit * np.abs(steps)), np.float32)

    def encode(self, x: jax.Array) -> jax.Array:
        """Splits each number between its two neighbouring bins, whose mean is then the number."""
        bins, slopes = self.bins, 1 / np.diff(self.bins)
        offset = jnp.clip(x, bins[0], bins[-1])[..., None] - bins
        slope = jnp.where(offset < 0, np.append(slopes[0], slopes), -np.append(slopes, slopes[-1]))
        return jnp.maximum(1 + slope * offset, 0.0)

    def mean(self, logits: jax.Array) -> jax.Array:
        """Mirrored bins are subtracted first. Their rounding would otherwise swamp small means."""
        mass, half = jnp.exp(logits - logits.max(-1, keepdims=True)), self.num_bins // 2
        surplus = mass[..., -half:] - mass[..., half - 1 :: -1]
        return (surplus * self.bins[-half:]).sum(-1) / mass.sum(-1)

    def loss(self, logits: jax.Array, *targets: jax.Array) -> jax.Array:
        """The cross-entropy to each target's `encode`, summed. The targets get no gradient."""
        wanted = sum(self.encode(jax.lax.stop_gradient(target)) for target in targets)
        return len(targets) * jax.nn.logsumexp(logits, -1) - (wanted * logits).sum(-1)
