"""Measures how well the returns fit between a categorical agent's `vmin` and `vmax`."""

import jax
import jax.numpy as jnp

from agents.agent import Metrics
from agents.components.metrics import Mean

CLIPPED_SHARE = "clipped_share"


def clipped_share(z: jax.Array, p: jax.Array, reward: jax.Array, ends: jax.Array) -> Metrics:
    """The share of a batch's rewards that clipping its targets takes away.

    The masses `p` lie at `z`, both [example, atom]. None loses more than its step's reward, so a
    support that is barely too narrow comes out near 0. Small rewards do not hide a large one.
    """
    size = jnp.abs(reward)
    lost = jnp.minimum(jnp.abs(z - jnp.clip(z, ends[0], ends[-1])), size[:, None])
    has_reward = size.sum() > 0
    return {
        CLIPPED_SHARE: Mean((p * lost).sum() / jnp.where(has_reward, size.sum(), 1), has_reward)
    }
