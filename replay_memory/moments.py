"""Running means and variances, which merge without their samples (Chan et al. 1979)."""

import jax
import jax.numpy as jnp

Moments = dict[str, jax.Array]

DEFAULT_CLIP = 10.0
_RECENT_STEPS = 50_000


def no_moments(shape: tuple[int, ...] = ()) -> Moments:
    return {"count": jnp.zeros(()), "mean": jnp.zeros(shape), "variance": jnp.ones(shape)}


def merge(first: Moments, second: Moments) -> Moments:
    count = first["count"] + second["count"]
    share, shift = second["count"] / jnp.maximum(count, 1), second["mean"] - first["mean"]
    variance = (1 - share) * (first["variance"] + share * shift**2) + share * second["variance"]
    return {"count": count, "mean": first["mean"] + share * shift, "variance": variance}


def of_rows(rows: jax.Array, mask: jax.Array) -> Moments:
    """Returns the moments of the rows where `mask` is true."""
    count, kept = mask.sum(dtype=jnp.float32), jnp.expand_dims(mask, tuple(range(1, rows.ndim)))

    def average(values: jax.Array) -> jax.Array:
        return jnp.where(kept, values, 0).sum(0, dtype=jnp.float32) / jnp.maximum(count, 1)

    mean = average(rows)
    return {"count": count, "mean": mean, "variance": average((rows - mean) ** 2)}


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
