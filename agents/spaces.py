"""What agents need to know about Gymnasium spaces. Values of a space are trees of arrays."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Space, Tuple

from agents.errors import InputError
from replay_memory.records import Tree

MASK = "action_mask"


def map_leaves(function: Callable[..., Any], space: Space[Any], *values: Tree) -> Tree:
    """Calls `function(leaf_space, *leaf_values)` through nested Dict and Tuple spaces."""
    if isinstance(space, Dict):
        return {k: map_leaves(function, space[k], *(v[k] for v in values)) for k in sorted(space)}
    if isinstance(space, Tuple):
        return tuple(map_leaves(function, s, *(v[i] for v in values)) for i, s in enumerate(space))
    return function(space, *values)


def leaves(space: Space[Any]) -> list[Any]:
    return jax.tree.leaves(map_leaves(lambda leaf: leaf, space))


def check_supported(space: Space[Any], role: str) -> None:
    for leaf in leaves(space):
        if not isinstance(leaf, Box | Discrete | MultiDiscrete | MultiBinary):
            raise InputError(
                f"The {role} space holds {leaf}, which has no fixed size. Wrap the environment so "
                "that it uses Box, Discrete, MultiDiscrete, MultiBinary, or a Dict or Tuple of "
                "them."
            )


def dtype_of(leaf: Any) -> np.dtype[Any]:
    """Returns the dtype in which a leaf is stored: its own, with 64 bits narrowed to 32."""
    return np.dtype(jax.dtypes.canonicalize_dtype(leaf.dtype))


def zeros(space: Space[Any], batch_size: int, stack_size: int = 1) -> Tree:
    stack = (stack_size,) if stack_size > 1 else ()
    return map_leaves(lambda s: jnp.zeros((batch_size, *s.shape, *stack), dtype_of(s)), space)


def has_mask(space: Space[Any]) -> bool:
    return isinstance(space, Dict) and MASK in space.spaces


def legal_actions(space: Space[Any], stack_size: int, observation: Tree) -> jax.Array | None:
    """Returns the newest action mask in a batch of observations, if they have one."""
    if not has_mask(space):
        return None
    mask: jax.Array = observation[MASK][..., -1] if stack_size > 1 else observation[MASK]
    return mask.reshape(len(mask), -1).astype(bool)


def batch_size(batch: Tree) -> int:
    return len(jax.tree.leaves(batch)[0])


def has_image(space: Space[Any]) -> bool:
    return any(image_size(leaf) for leaf in leaves(space))


def is_channels_first(leaf: Any) -> bool:
    return len(leaf.shape) == 3 and leaf.shape[0] < min(leaf.shape[1:])


def image_size(leaf: Any) -> int | None:
    """Returns the shorter side of an image, or None for a leaf that is better read as a vector."""
    if not isinstance(leaf, Box) or len(leaf.shape) not in (2, 3):
        return None
    side = min(leaf.shape[1:] if is_channels_first(leaf) else leaf.shape[:2])
    return side if side >= (5 if len(leaf.shape) == 3 else 16) else None


def to_environment(space: Space[Any], action: Tree) -> Tree:
    """Maps an agent's actions, choices from 0 and reals in [-1, 1], onto the environment's."""

    def convert(leaf: Any, value: jax.Array) -> jax.Array:
        if not isinstance(leaf, Box):
            return (value + getattr(leaf, "start", 0)).astype(dtype_of(leaf))
        centre, radius = _centre_and_radius(leaf)
        value = jnp.clip(value * radius + centre, leaf.low, leaf.high)
        is_real = np.issubdtype(dtype_of(leaf), np.floating)
        return (value if is_real else jnp.round(value)).astype(dtype_of(leaf))

    return map_leaves(convert, space, action)


def from_environment(space: Space[Any], action: Tree) -> Tree:
    """Inverts `to_environment`."""

    def convert(leaf: Any, value: jax.Array) -> jax.Array:
        if not isinstance(leaf, Box):
            return jnp.asarray(value - getattr(leaf, "start", 0), jnp.int32)
        centre, radius = _centre_and_radius(leaf)
        return jnp.asarray((value - centre) / np.where(radius > 0, radius, 1), jnp.float32)

    return map_leaves(convert, space, action)


def _centre_and_radius(leaf: Box) -> tuple[Any, Any]:
    """An element with an infinite bound is not scaled."""
    bounded = leaf.bounded_below & leaf.bounded_above
    low, high = (
        np.where(bounded, bound, unit).astype(np.float64) / 2
        for bound, unit in ((leaf.low, -1), (leaf.high, 1))
    )
    return high + low, high - low
