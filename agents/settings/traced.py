"""Swaps an agent's `Traced` numbers for arrays, so that one program can run many settings."""

import copy
from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

from agents.settings import Settings, annotations, is_traced

T = TypeVar("T")


def numbers(settings: Any, prefix: str = "") -> dict[str, float]:
    """Returns the numbers that may be traced, by path."""
    found = {}
    for name, value in _parts(settings):
        if isinstance(value, float) and is_traced(type(settings), name):
            found[prefix + name] = value
        # The longest horizon of a schedule decides the shapes of arrays.
        if not (isinstance(value, Settings) and name.endswith("update_horizon")):
            found |= numbers(value, f"{prefix}{name}/")
    return found


def with_numbers(settings: T, new: Mapping[str, Any], prefix: str = "") -> T:
    """Returns a copy that holds `new`. Nothing is checked again."""
    if prefix[:-1] in new:
        return new[prefix[:-1]]
    if not any(path.startswith(prefix) for path in new):
        return settings
    parts = {name: with_numbers(part, new, f"{prefix}{name}/") for name, part in _parts(settings)}
    result: Any = tuple(parts.values()) if isinstance(settings, tuple) else copy.copy(settings)
    if isinstance(settings, Settings):
        vars(result).update(parts)
    return result


def walk(settings: Any, prefix: str = "") -> Iterator[tuple[str, Settings]]:
    """Yields these settings and all inside them, each with the prefix of its fields' paths."""
    if isinstance(settings, Settings):
        yield prefix, settings
    for name, value in _parts(settings):
        yield from walk(value, f"{prefix}{name}/")


def _parts(value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, tuple):
        yield from ((str(index), item) for index, item in enumerate(value))
    elif isinstance(value, Settings):
        yield from ((name, vars(value)[name]) for name in annotations(type(value)))
