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
# Writing `tuple | list` in place would build that union at every step.
_SEQUENCES, _MAPPINGS = (tuple, list), (dict, Mapping)
_SCALARS = frozenset({float, int, bool, np.float64, np.float32, np.int64, np.bool_})
_DEEPEST_INFO = 4


def observation_reader(space: Space[Any], count: int | None = None) -> spaces.Converter:
    """Returns what reads one observation, or one from each of `count` environments.

    It copies, because an environment may go on writing to the arrays that it returned.
    """

    def of_batch(leaf: Any) -> spaces.Converter:
        dtype, shape = spaces.dtype_of(leaf), (count, *leaf.shape)
        return lambda rows: spaces.as_array(rows, dtype).reshape(shape)

    read_leaves = spaces.by_leaf(_leaf_reader if count is None else of_batch, space)

    def read(observation: Any) -> Tree:
        try:
            return read_leaves(observation)
        except _MISFITS as error:
            raise misfit(space, error) from None

    return read


def misfit(space: Space[Any], error: Exception) -> InputError:
    return InputError(
        f"The environment's observation does not fit its observation_space {space}: {error!r}. "
        "Make the two agree."
    )


def not_a_number(name: str, value: Any) -> InputError:
    return InputError(f"The environment's {name} must be one number, not {value!r}.")


def _leaf_reader(leaf: Any) -> spaces.Converter:
    shape, dtype = leaf.shape, spaces.dtype_of(leaf)
    is_float = dtype.kind == "f"
    # A Python int among these fits for certain.
    choices = range(-(2**31), 2**31) if shape == () and dtype == np.int32 else ()

    def read(value: Any) -> NDArray[Any]:
        if value.__class__ is np.ndarray:
            if value.shape == shape and (is_float or value.dtype is dtype):
                return value.astype(dtype)
        elif value.__class__ is int and value in choices:
            return np.array(value, dtype)
        array = spaces.as_array(value, dtype)
        if array.shape == shape or array.size == 1 == np.prod(shape):
            return array.reshape(shape)
        raise ValueError(f"shape {array.shape} is not {shape}")

    return read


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
    """It runs at each step, so the usual types go the shortest way."""
    if not (result.__class__ is tuple and len(result) == 5 and result[4].__class__ is dict):
        check_step(result)
    observation, reward, terminated, truncated, info = result
    reward = read_number("reward", reward)
    if terminated.__class__ is not bool:
        terminated = bool(read_number("terminated flag", terminated))
    if truncated.__class__ is not bool:
        truncated = bool(read_number("truncated flag", truncated))
    return observation, reward, terminated, truncated, info


def read_number(name: str, value: Any) -> float:
    """Reads a Python number, a NumPy scalar or an array of one element."""
    if type(value) in _SCALARS:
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
