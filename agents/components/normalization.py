"""Running means and variances."""

import jax
import jax.numpy as jnp

Moments = dict[str, jax.Array]
DEFAULT_CLIP = 10.0
_RECENT_STEPS = 50_000


def no_moments(shape: tuple[int, ...] = ()) -> Moments:
    return {"count": jnp.zeros(()), "mean": jnp.zeros(shape), "variance": jnp.ones(shape)}


def add_samples(moments: Moments, samples: jax.Array) -> Moments:
    """Merges in samples with any leading axes (Chan et al. 1979)."""
    samples = samples.reshape(-1, *moments["mean"].shape).astype(jnp.float32)
    count = moments["count"] + len(samples)
    share, shift = len(samples) / count, samples.mean(0) - moments["mean"]
    variance = (1 - share) * (moments["variance"] + share * shift**2) + share * samples.var(0)
    return {"count": count, "mean": moments["mean"] + share * shift, "variance": variance}


def add_recent(moments: Moments, samples: jax.Array, stride: int = 1) -> Moments:
    """Like `add_samples`, but old samples fade. Each stands for `stride` steps."""
    count = jnp.minimum(moments["count"], _RECENT_STEPS / stride)
    return add_samples({**moments, "count": count}, samples)


def deviation(moments: Moments) -> jax.Array:
    return jnp.sqrt(moments["variance"] + 1e-8)


def scale(moments: Moments, x: jax.Array, clip: float = DEFAULT_CLIP) -> jax.Array:
    return jnp.clip(x / deviation(moments), -clip, clip)
