"""Reads what an environment returns, and copies a host's values into arrays of fixed form."""

import numbers
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from gymnasium.spaces import Space
from numpy.typing import NDArray

from agents import spaces
from agents.errors import InputError
from replay_memory.records import Tree

_MISFITS = (KeyError, IndexError, OverflowError, TypeError, ValueError)
# Writing `float | int` in place would build that union at every step.
_NUMBERS, _SEQUENCES, _MAPPINGS = (float, int), (tuple, list), (dict, Mapping)
_DEEPEST_INFO = 4


def read_observation(space: Space[Any], dtypes: Tree, observation: Any) -> Tree:
    """Returns a copy, because an environment may go on writing to the arrays that it returned."""
    try:
        return spaces.map_leaves(_read_leaf, space, dtypes, observation)
    except _MISFITS as error:
        raise misfit(space, error) from None


def read_observations(space: Space[Any], count: int, batch: Any) -> Tree:
    """Reads one observation from each of `count` environments."""

    def read(leaf: Any, rows: Any) -> NDArray[Any]:
        return spaces.as_array(rows, spaces.dtype_of(leaf)).reshape(count, *leaf.shape)

    try:
        return spaces.map_leaves(read, space, batch)
    except _MISFITS as error:
        raise misfit(space, error) from None


def misfit(space: Space[Any], error: Exception) -> InputError:
    return InputError(
        f"The environment's observation does not fit its observation_space {space}: {error!r}. "
        "Make the two agree."
    )


def not_a_number(name: str, value: Any) -> InputError:
    return InputError(f"The environment's {name} must be one number, not {value!r}.")


def _read_leaf(leaf: Any, dtype: np.dtype[Any], value: Any) -> NDArray[Any]:
    array = spaces.as_array(value, dtype)
    if array.shape == leaf.shape:
        return array
    if array.size == 1 == np.prod(leaf.shape):
        return array.reshape(leaf.shape)
    raise ValueError(f"shape {array.shape} is not {leaf.shape}")


def read_reset(result: Any) -> tuple[Any, Mapping[str, Any]]:
    if not ends_in_info(result, 2):
        raise InputError(
            "The environment's reset must return (observation, info) with a dict as info, as in "
            f"Gymnasium, but it returned ({_kinds(result)})."
        )
    return result[0], result[1]


def ends_in_info(result: Any, length: int) -> bool:
    is_sequence = isinstance(result, _SEQUENCES)
    return is_sequence and len(result) == length and isinstance(result[-1], _MAPPINGS)


def _kinds(result: Any) -> str:
    values = result if isinstance(result, tuple) else [result]
    return ", ".join(type(value).__name__ for value in values)


def check_step(result: Any) -> None:
    if not ends_in_info(result, 5):
        raise InputError(
            "The environment's step must return (observation, reward, terminated, truncated, "
            f"info) with a dict as info, as in Gymnasium, but it returned ({_kinds(result)})."
        )


def read_step(result: Any) -> tuple[Any, float, bool, bool, Mapping[str, Any]]:
    check_step(result)
    observation, reward, terminated, truncated, info = result
    return (
        observation,
        read_number("reward", reward),
        bool(read_number("terminated flag", terminated)),
        bool(read_number("truncated flag", truncated)),
        info,
    )


def read_number(name: str, value: Any) -> float:
    """Reads a Python number, a NumPy scalar or an array of one element."""
    if isinstance(value, _NUMBERS):
        return float(value)
    try:
        return float(np.asarray(value).item())
    except (TypeError, ValueError):
        raise not_a_number(name, value) from None


def info_numbers(info: Mapping[str, Any]) -> dict[str, float]:
    return {
        name: read_number(name, value)
        for name, value in flatten_info(info).items()
        if isinstance(value, numbers.Real)
        or (
            isinstance(value, np.ndarray | np.bool_ | jax.Array)
            and value.size == 1
            and value.dtype.kind in "biuf"
        )
    }


def flatten_info(info: Mapping[Any, Any], depth: int = _DEEPEST_INFO) -> dict[str, Any]:
    """Joins the keys with '/', as in 'costs/fuel'. Deeper dicts are left out."""
    flat = {}
    for name, value in info.items():
        if not isinstance(value, Mapping):
            flat[str(name)] = value
        elif depth > 1:
            flat |= {f"{name}/{key}": own for key, own in flatten_info(value, depth - 1).items()}
    return flat
