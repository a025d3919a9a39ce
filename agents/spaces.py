"""What agents need to know about Gymnasium spaces. Values of a space are trees of arrays."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Space, Tuple
from numpy.typing import NDArray

from agents.errors import InputError
from replay_memory.records import Tree

MASK = "action_mask"


def map_leaves(function: Callable[..., Any], space: Space[Any], *values: Tree) -> Tree:
    """Calls `function(leaf_space, *leaf_values)` through nested Dict and Tuple spaces."""
    # Dict and Tuple are abstract collections, which are slow to test for at every step.
    if type(space) in (Box, Discrete):
        return function(space, *values)
    if isinstance(space, Dict):
        return {k: map_leaves(function, space[k], *(v[k] for v in values)) for k in sorted(space)}
    if isinstance(space, Tuple):
        return tuple(map_leaves(function, s, *(v[i] for v in values)) for i, s in enumerate(space))
    return function(space, *values)


def leaves(space: Space[Any]) -> list[Any]:
    return jax.tree.leaves(map_leaves(lambda leaf: leaf, space))


def check_supported(space: Space[Any], role: str) -> None:
    if isinstance(space, Box | Discrete | MultiDiscrete | MultiBinary):
        return
    if not isinstance(space, Space):
        problem = "is not from gymnasium.spaces"
    elif not isinstance(space, Dict | Tuple):
        problem = "has no fixed size"
    elif not len(space):
        problem = "is empty"
    elif isinstance(space, Dict) and not all(isinstance(key, str) for key in space):
        problem = "has keys that are not text"
    else:
        for part in space.values() if isinstance(space, Dict) else space:
            check_supported(part, role)
        return
    raise InputError(
        f"The {role} space holds {space}, which {problem}. Wrap the environment so that it uses "
        "Box, Discrete, MultiDiscrete, MultiBinary, or a Dict or Tuple of them."
    )


def dtype_of(leaf: Any) -> np.dtype[Any]:
    """Returns the dtype in which a leaf is stored: its own, with 64 bits narrowed to 32."""
    return np.dtype(jax.dtypes.canonicalize_dtype(leaf.dtype))


def form(space: Space[Any]) -> Tree:
    """Returns what two spaces must share for an agent to serve both. Bounds may differ."""

    def of_leaf(leaf: Any) -> Any:
        sizes = (str(getattr(leaf, size, "")) for size in ("n", "nvec", "start"))
        return leaf.shape, dtype_of(leaf), *sizes

    return map_leaves(of_leaf, space)


def as_array(value: Any, dtype: np.dtype[Any]) -> NDArray[Any]:
    """Returns a copy. It refuses to round or wrap, as an image in 0..1 would be in uint8."""
    given = np.asarray(value)
    if given.dtype == dtype or dtype.kind == "f":
        return given.astype(dtype)
    with np.errstate(invalid="ignore"):
        array = given.astype(dtype)
    if (wrong := array != given).any():
        raise ValueError(f"{given[wrong].flat[0]} is no value of {dtype}")
    return array


def as_sample(space: Space[Any], action: Tree) -> Tree:
    """Returns an action as the space's own samples look, with a plain int for one Discrete."""

    def convert(leaf: Any, value: Any) -> Any:
        if isinstance(leaf, Discrete) and getattr(value, "ndim", 0) == 0:
            return int(value)
        array = np.array(value, leaf.dtype)
        # In float32 a bound may lie just outside itself in float64.
        return array.clip(leaf.low, leaf.high, out=array) if leaf.dtype == np.float64 else array

    return map_leaves(convert, space, action)


def zeros(space: Space[Any], batch_size: int, stack_size: int = 1) -> Tree:
    stack = (stack_size,) if stack_size > 1 else ()
    return map_leaves(lambda s: jnp.zeros((batch_size, *s.shape, *stack), dtype_of(s)), space)


def has_mask(space: Space[Any]) -> bool:
    return isinstance(space, Dict) and MASK in space.spaces


def join_mask(mask: Any) -> Any:
    """Gymnasium gives the mask of a MultiDiscrete as a tuple of branches. Agents take one array."""
    return np.hstack(mask) if isinstance(mask, tuple) else mask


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
