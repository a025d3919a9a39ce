"""What agents need to know about Gymnasium spaces. Values of a space are trees of arrays."""

from collections.abc import Callable, Mapping, Sized
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Space, Tuple
from numpy.typing import NDArray

from agents.errors import InputError
from replay_memory.records import Tree

Converter = Callable[[Tree], Tree]

MASK = "action_mask"
# Environments write "no bound" as their dtype's largest number, or as MuJoCo's 1e10.
_HUGE_BOUND = 1e9


def map_leaves(function: Callable[..., Any], space: Space[Any], *values: Tree) -> Tree:
    """Calls `function(leaf_space, *leaf_values)` through nested Dict and Tuple spaces."""
    if isinstance(space, Dict):
        return {k: map_leaves(function, space[k], *(v[k] for v in values)) for k in sorted(space)}
    if isinstance(space, Tuple):
        return tuple(map_leaves(function, s, *(v[i] for v in values)) for i, s in enumerate(space))
    return function(space, *values)


def by_leaf(choose: Callable[[Any], Converter], space: Space[Any]) -> Converter:
    """Is `map_leaves` for many values. It calls `choose(leaf_space)` once, for that leaf's work."""
    if isinstance(space, Dict):
        named = [(key, by_leaf(choose, space[key])) for key in sorted(space)]
        return lambda value: {key: convert(value[key]) for key, convert in named}
    if isinstance(space, Tuple):
        parts = [by_leaf(choose, part) for part in space]
        return lambda value: tuple(convert(value[i]) for i, convert in enumerate(parts))
    return choose(space)


def leaves(space: Space[Any]) -> list[Any]:
    return jax.tree.leaves(map_leaves(lambda leaf: leaf, space))


def named_leaves(name: str, space: Space[Any]) -> dict[str, Any]:
    """Returns the leaves by path, such as 'observation/camera'."""
    found = jax.tree.leaves_with_path({name: map_leaves(lambda leaf: leaf, space)})
    return {jax.tree_util.keystr(path, simple=True, separator="/"): leaf for path, leaf in found}


def check_supported(space: Space[Any], role: str) -> None:
    if not (found := _unsupported(space)):
        return
    path, part, problem = found
    place = f" under the key {'/'.join(map(str, path))!r}" if path else ""
    cure = (
        "Wrap the environment so that it uses Box, Discrete, MultiDiscrete, MultiBinary, or a Dict "
        "or Tuple of them."
    )
    kept = [key for key, own in _parts(space) if is_supported(own)] if path else []
    if kept and role == "observation":
        cure = (
            "To leave it out, use Gymnasium's FilterObservation:\n"
            "  create_gym_environment.wrappers = [@FilterObservation]\n"
            f"  FilterObservation.filter_keys = {kept}"
        )
    raise InputError(f"The {role} space holds {part}{place}, which {problem}. {cure}")


def is_supported(space: Space[Any]) -> bool:
    return _unsupported(space) is None


def _parts(space: Any) -> list[tuple[Any, Space[Any]]]:
    return list(space.items() if isinstance(space, Dict) else enumerate(space))


def _unsupported(space: Any, path: tuple[Any, ...] = ()) -> tuple[tuple[Any, ...], Any, str] | None:
    """Returns the path of the first part that agents cannot use, that part, and the reason."""
    if isinstance(space, Box | Discrete | MultiDiscrete | MultiBinary):
        return (path, space, "is empty") if 0 in (space.shape or ()) and not path else None
    if not isinstance(space, Space):
        return path, space, "is not from gymnasium.spaces"
    if not isinstance(space, Dict | Tuple):
        return path, space, "has no fixed size"
    if not len(space):
        return path, space, "is empty"
    if isinstance(space, Dict) and not all(isinstance(key, str) for key in space):
        return path, space, "has keys that are not text"
    found = (_unsupported(part, (*path, key)) for key, part in _parts(space))
    return next(filter(None, found), None)


def has_bounds(leaf: Box) -> NDArray[np.bool_]:
    """Returns whether each element has two bounds to which an action can be scaled."""
    return np.logical_not(_is_huge(leaf.low) | _is_huge(leaf.high))


def without_huge_bounds(space: Space[Any]) -> Space[Any]:
    """Returns the space with infinite bounds in place of those that stand for them."""
    if isinstance(space, Dict | Tuple):
        parts = [(key, without_huge_bounds(part)) for key, part in _parts(space)]
        if all(part is space[key] for key, part in parts):
            return space
        return Dict(parts) if isinstance(space, Dict) else Tuple(part for _, part in parts)
    if not (isinstance(space, Box) and np.issubdtype(dtype_of(space), np.floating)):
        return space
    low = np.where(_is_huge(space.low), -np.inf, space.low)
    high = np.where(_is_huge(space.high), np.inf, space.high)
    if np.array_equal(low, space.low) and np.array_equal(high, space.high):
        return space
    return Box(low, high, dtype=low.dtype.type)


def _is_huge(bound: NDArray[Any]) -> NDArray[np.bool_]:
    largest = float(np.finfo(bound.dtype).max) if bound.dtype.kind == "f" else np.inf
    return np.abs(bound.astype(np.float64)) >= min(largest, _HUGE_BOUND)


def dtype_of(leaf: Any) -> np.dtype[Any]:
    """Returns the dtype in which a leaf is stored: its own, with 64 bits narrowed to 32."""
    return np.dtype(jax.dtypes.canonicalize_dtype(leaf.dtype))


def form(space: Space[Any]) -> Tree:
    """Returns what two spaces must share for an agent to serve both. Bounds may differ."""

    def of_leaf(leaf: Any) -> Any:
        if isinstance(leaf, Box | MultiBinary):
            return leaf.shape, dtype_of(leaf)
        sizes = leaf.n if isinstance(leaf, Discrete) else leaf.nvec
        return dtype_of(leaf), np.asarray(sizes).tolist(), np.asarray(leaf.start).tolist()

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


def to_samples(space: Space[Any]) -> Converter:
    """Returns what copies an action in the form of a sample, with an int for a Discrete."""

    def choose(leaf: Any) -> Converter:
        dtype = leaf.dtype
        if isinstance(leaf, Discrete):
            return lambda value: np.array(value, dtype) if getattr(value, "ndim", 0) else int(value)
        if dtype == np.float64:
            # In float32 a bound may lie just outside itself in float64.
            return lambda value: (own := np.array(value, dtype)).clip(leaf.low, leaf.high, out=own)
        return lambda value: np.array(value, dtype)

    return by_leaf(choose, space)


def as_sample(space: Space[Any], action: Tree) -> Tree:
    return to_samples(space)(action)


def zeros(space: Space[Any], batch_size: int, stack_size: int = 1) -> Tree:
    stack = (stack_size,) if stack_size > 1 else ()
    return map_leaves(lambda s: jnp.zeros((batch_size, *s.shape, *stack), dtype_of(s)), space)


def has_mask(space: Space[Any]) -> bool:
    return isinstance(space, Dict) and MASK in space.spaces


def join_mask(mask: Any) -> Any:
    """Returns one array for a mask that has a part for each branch, as Gymnasium's `sample` takes.

    The parts may be in a tuple, a dict, or a list of unequal lengths. Any other list is an array.
    """
    if isinstance(mask, Mapping):
        mask = tuple(mask[key] for key in sorted(mask))
    if not (isinstance(mask, tuple) or _is_ragged(mask)):
        return mask
    # The part for a Box is None.
    return np.hstack([join_mask(part) for part in mask if part is not None])


def _is_ragged(mask: Any) -> bool:
    return isinstance(mask, list) and len({len(m) for m in mask if isinstance(m, Sized)}) > 1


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
    """Maps an agent's actions, which count from 0 or lie in [-1, 1], to the environment's."""

    def convert(leaf: Any, value: jax.Array) -> jax.Array:
        if not isinstance(leaf, Box):
            return (value + getattr(leaf, "start", 0)).astype(dtype_of(leaf))
        centre, radius = centre_and_radius(leaf)
        # As floats, since a bound of 64-bit integers may not fit in 32 bits.
        bounds = (bound.astype(np.result_type(bound, "f4")) for bound in (leaf.low, leaf.high))
        with np.errstate(over="ignore"):
            value = jnp.clip(value * radius + centre, *bounds)
        is_float = np.issubdtype(dtype_of(leaf), np.floating)
        return (value if is_float else jnp.round(value)).astype(dtype_of(leaf))

    return map_leaves(convert, space, action)


def from_environment(space: Space[Any], action: Tree) -> Tree:
    """Inverts `to_environment`."""

    def convert(leaf: Any, value: jax.Array) -> jax.Array:
        if not isinstance(leaf, Box):
            return jnp.asarray(value - getattr(leaf, "start", 0), jnp.int32)
        centre, radius = centre_and_radius(leaf)
        return jnp.asarray((value - centre) / np.where(radius > 0, radius, 1), jnp.float32)

    return map_leaves(convert, space, action)


def centre_and_radius(leaf: Box) -> tuple[Any, Any]:
    """An element without bounds is not scaled."""
    bounded = has_bounds(leaf)
    low, high = (
        np.where(bounded, bound, unit).astype(np.float64) / 2
        for bound, unit in ((leaf.low, -1), (leaf.high, 1))
    )
    return high + low, high - low
