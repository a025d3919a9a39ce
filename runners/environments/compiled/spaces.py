"""Reads a JAX environment's spaces: Gymnasium's, gymnax's, or any class with gymnax's fields."""

from collections.abc import Mapping
from typing import Any

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete, Tuple

from agents.errors import InputError


def as_gymnasium(space: Any) -> gymnasium.Space[Any]:
    if isinstance(space, gymnasium.Space):
        return space
    parts = getattr(space, "spaces", None)
    if isinstance(parts, Mapping):
        return Dict({key: as_gymnasium(part) for key, part in parts.items()})
    if parts is not None:
        return Tuple([as_gymnasium(part) for part in parts])
    if hasattr(space, "nvec"):
        return MultiDiscrete(np.array(space.nvec))
    if hasattr(space, "n"):
        return Discrete(int(space.n), start=int(getattr(space, "start", 0)))
    if all(hasattr(space, field) for field in ("low", "high", "shape")):
        shape = tuple(np.ravel(space.shape).astype(int).tolist())
        low, high = (_bound(bound, shape) for bound in (space.low, space.high))
        return Box(low, high, shape, np.dtype(getattr(space, "dtype", "float32")).type)
    raise InputError(
        f"The JAX environment's space {space!r} has none of gymnax's fields: `n`; `low`, `high` "
        "and `shape`; or `spaces`. Give it those, or return one from gymnasium.spaces."
    )


def _bound(bound: Any, shape: tuple[int, ...]) -> Any:
    """Gymnasium takes one number that is not a bool, or an array of the whole shape."""
    array = np.array(bound)
    return array.item() + 0 if array.size == 1 else np.broadcast_to(array, shape).copy()
