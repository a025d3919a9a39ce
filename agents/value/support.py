"""Measures how well the returns fit between a categorical agent's `vmin` and `vmax`."""

import jax
import jax.numpy as jnp

from agents.agent import Metrics
from agents.components.metrics import Mean

CLIPPED_SHARE = "clipped_share"


def clipped_share(z: jax.Array, p: jax.Array, reward: jax.Array, ends: jax.Array) -> Metrics:
    """The targets' mass outside the support, over the steps that have a reward.

    The masses `p` lie at `z`, both [example, atom]. Each counts by the share of its step's reward
    that clipping takes away, so a support that is barely too narrow comes out near 0.
    """
    has_reward = reward != 0
    lost = jnp.abs(z - jnp.clip(z, ends[0], ends[-1]))
    share = jnp.minimum(lost / jnp.where(has_reward, jnp.abs(reward), jnp.inf)[:, None], 1.0)
    mean = (p * share).sum() / jnp.maximum(has_reward.sum(), 1)
    return {CLIPPED_SHARE: Mean(mean, has_reward.any())}
