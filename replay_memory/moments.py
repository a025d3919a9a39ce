"""Running means and variances, which merge without their samples (Chan et al. 1979)."""

import jax
import jax.numpy as jnp

Moments = dict[str, jax.Array]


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
