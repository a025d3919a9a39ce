"""Running means and variances, and observations scaled by them."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium.spaces import Box, Space

from agents import spaces
from replay_memory.records import Tree

Moments = dict[str, jax.Array]
DEFAULT_CLIP = 10.0
_LEAST_DEVIATION = 0.02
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


def standardize(x: jax.Array, moments: Moments) -> jax.Array:
    """Does not clip, which would lose a pixel's shade. A floor on the deviation bounds the gain."""
    return (x - moments["mean"]) * jax.lax.rsqrt(moments["variance"] + _LEAST_DEVIATION**2)


def deviation(moments: Moments) -> jax.Array:
    return jnp.sqrt(moments["variance"] + 1e-8)


def scale(moments: Moments, x: jax.Array, clip: float = DEFAULT_CLIP) -> jax.Array:
    return jnp.clip(x / deviation(moments), -clip, clip)


def no_observation_moments(space: Space[Any], stack_size: int) -> Tree:
    stack = (stack_size,) if stack_size > 1 else ()
    return spaces.map_leaves(
        lambda leaf: no_moments((*leaf.shape, *stack)) if _is_measurement(leaf) else {}, space
    )


def add_observations(space: Space[Any], moments: Tree, observations: Tree) -> Tree:
    return spaces.map_leaves(lambda _, m, x: m and add_samples(m, x), space, moments, observations)


def normalize(space: Space[Any], moments: Tree, observation: Tree, clip: float) -> Tree:
    """Standardises and clips the vectors in an observation. All else passes unchanged."""

    def convert(leaf: Any, own: Moments, x: jax.Array) -> jax.Array:
        return scale(own, x - own["mean"], clip) if own else x

    result = spaces.map_leaves(convert, space, moments, observation)
    return {**result, spaces.MASK: observation[spaces.MASK]} if spaces.has_mask(space) else result


def _is_measurement(leaf: Any) -> bool:
    return isinstance(leaf, Box) and leaf.dtype != np.uint8 and spaces.image_size(leaf) is None
