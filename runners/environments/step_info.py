"""Reads the entries of a step's `info` that an agent's `info_keys` name, as float32 arrays.

An entry that a step leaves out counts as 0. So does a NaN, by which compiled code leaves it out.
"""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from agents.errors import InputError, nearest, shorten
from replay_memory.records import InfoShapes
from runners.environments.conversions import flatten_info

_OUR_PREFIX = "levodopa_"
_MOST_LISTED = 50


class InfoReader:
    def __init__(self, shapes: InfoShapes, is_traced: bool = False) -> None:
        self.shapes, self._is_traced = shapes, is_traced

    def read(self, info: Mapping[str, Any]) -> dict[str, Any]:
        return {
            key: as_entry(key, look_up(info, key), shape, self._is_traced)
            for key, shape in self.shapes.items()
        }


class InfoSurvey(InfoReader):
    """Reads nothing, but notes the keys that it has `seen`, and the shapes of those `wanted`."""

    def __init__(self, wanted: Sequence[str], is_traced: bool = False) -> None:
        super().__init__({}, is_traced)
        self._wanted, self.seen, self.found = wanted, set[str](), dict[str, tuple[int, ...]]()

    @property
    def missing(self) -> list[str]:
        return [key for key in self._wanted if key not in self.found]

    def read(self, info: Mapping[str, Any]) -> dict[str, Any]:
        given = {key: value for key, value in flatten_info(info).items() if value is not None}
        self.seen |= {key for key in given if not key.startswith(_OUR_PREFIX)}
        for key in given.keys() & self.missing:
            self.found[key] = _as_numbers(key, given[key], self._is_traced).shape
        return {}


def describe_absence(key: str, seen: Collection[str], where: str) -> str:
    listed = ", ".join(map(repr, sorted(seen)[:_MOST_LISTED])) + "..." * (len(seen) > _MOST_LISTED)
    others = f"The keys there are {listed}" if seen else "There are no keys there at all"
    guess = f" Did you mean {match!r}?" if (match := nearest(key, seen)) else ""
    return f"info_keys names {key!r}, which is not in the info of {where}. {others}.{guess}"


def look_up(info: Mapping[str, Any], key: str) -> Any:
    """Returns None if there is no such entry. The key 'costs/fuel' also looks inside a dict."""
    return flatten_info(info).get(key) if "/" in key else info.get(key)


def as_entry(key: str, value: Any, shape: tuple[int, ...], is_traced: bool = False) -> Any:
    arrays: Any = jnp if is_traced else np
    if value is None:
        return arrays.zeros(shape, np.float32)
    numbers = _as_numbers(key, value, is_traced)
    if numbers.shape != shape and not numbers.size == math.prod(shape) == 1:
        raise InputError(
            f"info[{key!r}] has the shape {numbers.shape}, but it had {shape} before. An entry "
            "that info_keys names must keep one shape: pad it."
        )
    return arrays.where(numbers == numbers, numbers, 0).reshape(shape)


def named_sums(sums: Mapping[str, Any]) -> dict[str, Any]:
    """Gives an episode's sums the names that they have in the logs."""
    return {f"{key}_sum": total for key, total in sums.items()}


def _as_numbers(key: str, value: Any, is_traced: bool) -> Any:
    try:
        numbers = (jnp if is_traced else np).asarray(value)
        if numbers.dtype.kind in "biuf" or numbers.dtype == jnp.bfloat16:
            return numbers.astype(np.float32)
    except (AttributeError, TypeError, ValueError):
        pass
    raise InputError(
        f"info_keys names {key!r}, but that entry is {shorten(repr(value))}. Make it a number, or "
        "an array of numbers."
    )
