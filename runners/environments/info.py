"""Flattens the dicts that environments nest in `info`."""

from collections.abc import Mapping
from typing import Any

_DEEPEST = 4


def flatten(info: Mapping[Any, Any], depth: int = _DEEPEST) -> dict[str, Any]:
    """Joins the keys with '/', as in 'costs/fuel'. Deeper dicts are left out."""
    flat = {}
    for name, value in info.items():
        if not isinstance(value, Mapping):
            flat[str(name)] = value
        elif depth > 1:
            flat |= {f"{name}/{key}": own for key, own in flatten(value, depth - 1).items()}
    return flat
