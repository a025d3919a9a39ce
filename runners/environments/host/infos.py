"""Reads each member's share of a vector's `info`."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from runners.environments import conversions
from runners.environments.step_info import InfoReader, InfoSurvey, as_entry, look_up

Info = Mapping[str, Any]
FINAL_OBSERVATION, FINAL_INFO = "final_obs", "final_info"


def info_of(info: Info, env: int) -> dict[str, Any]:
    """A vector's `info` has an array for each key, and under `_key` the members that gave it."""
    own = {}
    for name, value in info.items():
        given = info.get(f"_{name}")
        if str(name).startswith("_") or (given is not None and not given[env]):
            continue
        if isinstance(value, Mapping):
            own[name] = info_of(value, env)
        else:
            own[name] = _share(value, env)
    return own


def read_members(reader: InfoReader, info: Info, members: NDArray[np.bool_]) -> dict[str, Any]:
    """Returns the reader's entries for all of a vector, with zeros outside `members`."""
    if isinstance(reader, InfoSurvey):
        steps_own = {
            key: own for key, own in info.items() if key not in (FINAL_OBSERVATION, FINAL_INFO)
        }
        for env in np.flatnonzero(members).tolist():
            reader.read(info_of(steps_own, env))
    found = {}
    for key, shape in reader.shapes.items():
        outer, slash, name = key.rpartition("/")
        values, mask = look_up(info, key), info.get(f"_{key}")
        mask = look_up(info, f"{outer}{slash}_{name}") if mask is None else mask
        gave = members if mask is None else members & mask
        rows = found[key] = np.zeros((len(members), *shape), np.float32)
        if isinstance(values, np.ndarray) and values.dtype != object and values.shape == rows.shape:
            rows[gave] = as_entry(key, values, rows.shape)[gave]
        elif values is not None:
            for env in np.flatnonzero(gave).tolist():
                rows[env] = as_entry(key, _share(values, env), shape)
    return found


def _share(value: Any, env: int) -> Any:
    return value[env] if isinstance(value, list) or np.ndim(value) else value


class LatestNumbers:
    """The last value that each member's running episode has given for each key."""

    def __init__(self, num_envs: int, unread: Collection[str]) -> None:
        self._num_envs, self._unread = num_envs, unread
        self._values: dict[str, NDArray[np.float64]] = {}

    def take_in(self, info: Info, prefix: str = "", members: Any = True) -> None:
        """It runs at each step, so the usual value, an array of numbers, goes the shortest way."""
        for key in info:
            name, value, mask = f"{prefix}{key}", info[key], f"_{key}"
            if mask[1:2] == "_" or name in self._unread:
                continue
            given = info.get(mask, members)
            is_usual = value.__class__ is np.ndarray and value.dtype.kind in "biuf"
            if is_usual and value.shape == (self._num_envs,) and name in self._values:
                np.copyto(self._values[name], value, where=given)
            elif isinstance(value, dict):
                self.take_in(value, f"{name}/", given)
            elif getattr(value, "shape", None) in ((self._num_envs,), (self._num_envs, 1)):
                self._keep(name, value.reshape(-1), given)

    def of(self, env: int) -> dict[str, float]:
        return {name: float(own[env]) for name, own in self._values.items() if own[env] == own[env]}

    def forget(self, members: NDArray[np.bool_]) -> None:
        for own in self._values.values():
            own[members] = np.nan

    def _keep(self, name: str, values: Any, given: Any) -> None:
        if values.dtype.kind not in "biuf":
            # Gymnasium gathers NumPy's booleans as objects.
            found = conversions.info_numbers({str(env): own for env, own in enumerate(values)})
            values = [found.get(str(env), np.nan) for env in range(self._num_envs)]
        if name not in self._values:
            self._values[name] = np.full(self._num_envs, np.nan)
        np.copyto(self._values[name], values, where=given)
