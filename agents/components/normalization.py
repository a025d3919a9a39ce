"""Running means and variances."""

import jax
import jax.numpy as jnp

from replay_memory.moments import Moments as Moments
from replay_memory.moments import merge
from replay_memory.moments import no_moments as no_moments

DEFAULT_CLIP = 10.0
_RECENT_STEPS = 50_000


def add_samples(moments: Moments, samples: jax.Array) -> Moments:
    """Merges in samples with any leading axes."""
    samples = samples.reshape(-1, *moments["mean"].shape).astype(jnp.float32)
    count = jnp.float32(len(samples))
    return merge(moments, {"count": count, "mean": samples.mean(0), "variance": samples.var(0)})


def add_recent(moments: Moments, samples: jax.Array, stride: int = 1) -> Moments:
    """Like `add_samples`, but old samples fade. Each stands for `stride` steps."""
    count = jnp.minimum(moments["count"], _RECENT_STEPS / stride)
    return add_samples({**moments, "count": count}, samples)


def deviation(moments: Moments) -> jax.Array:
    return jnp.sqrt(moments["variance"] + 1e-8)


def scale(moments: Moments, x: jax.Array, clip: float = DEFAULT_CLIP) -> jax.Array:
    return jnp.clip(x / deviation(moments), -clip, clip)
