"""The one JSON form of agents, networks, optimizers, schedules and spaces: a name and fields.

Rebuilding never imports anything. A name is looked up among the classes that are already defined.
"""

import dataclasses
import math
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces

from agents.errors import InputError
from agents.networks import Network
from agents.settings import Settings, annotations, credentials, dropped_settings, is_stored_by_name
from agents.settings.conversion import FrozenMapping
from agents.settings.settings import recording_reads

_SPACES = {
    name: getattr(spaces, name)
    for name in ("Box", "Discrete", "MultiDiscrete", "MultiBinary", "Dict", "Tuple")
}
_ACTIVATIONS = ("relu", "relu6", "leaky_relu", "elu", "selu", "gelu", "silu", "sigmoid", "softplus")
_NAMED: dict[str, Any] = {
    **{name: getattr(jax.nn, name) for name in (*_ACTIVATIONS, "tanh", "mish")},
    **{name: getattr(jnp, name) for name in ("float32", "float16", "bfloat16")},
    "inf": math.inf,
    "-inf": -math.inf,
}


@dataclasses.dataclass(frozen=True)
class _AbsentFunction:
    """Stands for a function that only training calls. A file has its name, and never its code."""

    name: str

    def __call__(self, *arguments: Any) -> NoReturn:
        raise InputError(
            f"This agent was trained with the function {self.name}, which no file holds. Pass it "
            "again, or make it @gin.configurable so that the run's config.gin can name it."
        )


def describe(value: Any, name: str = "A setting") -> Any:
    """Returns `value` as plain data for strict JSON."""
    if isinstance(value, np.ndarray | np.generic):
        return describe(value.tolist(), name)
    if value is None or isinstance(value, str | int):
        return credentials.removed_from(value)
    if isinstance(value, float) and math.isfinite(value):
        return value
    if isinstance(value, list | tuple):
        return [describe(item, name) for item in value]
    if isinstance(value, FrozenMapping):
        return describe(list(value.items()), name)
    if isinstance(value, spaces.Space):
        kind = next(name for name, cls in _SPACES.items() if isinstance(value, cls))
        return {"space": kind, "fields": _describe_space(value)}
    if isinstance(value, Settings | Network):
        return _describe_object(value)
    for label, known in _NAMED.items():
        if value is known or (isinstance(value, float) and value == known):
            return {"constant": label}
    raise InputError(
        f"{name} = {value!r} cannot be stored in a policy file. Make it the field's default, or "
        "pass a number, text, a list, a Flax module or an activation from jax.nn."
    )


def rebuild(data: Any, functions: Mapping[str, Callable[..., Any]] | None = None) -> Any:
    """Inverts `describe`. `functions` are those that it may name, by their names."""
    if isinstance(data, list):
        return tuple(rebuild(item, functions) for item in data)
    if not isinstance(data, dict):
        return data
    if "constant" in data:
        return _NAMED[data["constant"]]
    if "function" in data:
        return (functions or {}).get(data["function"]) or _AbsentFunction(data["function"])
    fields = {name: rebuild(value, functions) for name, value in data["fields"].items()}
    if "space" in data:
        return _rebuild_space(data["space"], fields)
    cls = find_class(data["class"], data.get("module"))
    fields = {name: value for name, value in fields.items() if name not in dropped_settings(cls)}
    if unknown := sorted(set(fields) - set(annotations(cls))):
        raise InputError(f"{cls.__name__} no longer has the stored fields {', '.join(unknown)}.")
    return cls(**fields)


def objects_in(data: Any) -> Iterator[dict[str, Any]]:
    """Yields the description of each instance of a class, however deep it lies."""
    if isinstance(data, dict) and "class" in data:
        yield data
        data = list(data["fields"].values())
    for part in data if isinstance(data, list) else ():
        yield from objects_in(part)


def part_at(data: Any, path: str) -> Any:
    """Returns the description of an object at a path such as 'seats/0/agent/', if there is one."""
    for name in path.split("/")[:-1]:
        parts = {str(i): own for i, own in enumerate(data)} if isinstance(data, list) else {}
        data = (data.get("fields", {}) if isinstance(data, dict) else parts).get(name)
    return data if isinstance(data, dict) else None


@recording_reads(False)
def _describe_object(value: Any) -> dict[str, Any]:
    cls = type(value)
    defaults = {field.name: field.default for field in dataclasses.fields(cls)}
    fields = {}
    for name in annotations(cls):
        if credentials.is_credential(name, getattr(value, name)):
            continue
        if is_stored_by_name(cls, name) and callable(function := getattr(value, name)):
            fields[name] = {"function": _name_of(function)}
            continue
        try:
            fields[name] = describe(getattr(value, name), f"{cls.__name__}.{name}")
        except InputError:
            if getattr(value, name) is not defaults[name]:
                raise
    # A child process imports the user's script under another name.
    module = cls.__module__.replace("__mp_main__", "__main__")
    origin = {} if _is_built_in(cls) else {"module": module}
    return {"class": cls.__name__, **origin, "fields": fields}


def _name_of(function: Callable[..., Any]) -> str:
    if isinstance(function, _AbsentFunction):
        return function.name
    return getattr(function, "__name__", type(function).__name__)


def _is_built_in(cls: type) -> bool:
    return cls.__module__.startswith("agents.")


def _subclasses(cls: type[object]) -> Iterator[type]:
    for subclass in type.__subclasses__(cls):
        yield subclass
        yield from _subclasses(subclass)


def find_class(name: str, module: str | None) -> type:
    found = [
        cls
        for base in (Settings, Network)
        for cls in _subclasses(base)
        if cls.__name__ == name and _is_built_in(cls) == (module is None)
    ]
    # A class from a script or a notebook may since have moved to a module of any name.
    exact = [cls for cls in found if cls.__module__ == module]
    if exact or module not in (None, "__main__"):
        found = exact
    if found:
        current = getattr(sys.modules.get(found[-1].__module__), name, None)
        return current if isinstance(current, type) and current in found else found[-1]
    if module is None:
        raise InputError(f"This version of Levodopa has no {name}. Upgrade Levodopa.")
    cure = f"Import {module} first, or add --imports={module}"
    if module == "__main__":
        cure = (
            "It came from a script or a notebook. Load the policy there, or move the class to a "
            "module and name that with --imports."
        )
    raise InputError(
        f"The policy uses your own class {name}, and loading never imports code. {cure}"
    )


def _describe_space(space: Any) -> dict[str, Any]:
    fields: dict[str, Any]
    if isinstance(space, spaces.Dict):
        fields = dict(sorted(space.items()))
    elif isinstance(space, spaces.Tuple):
        fields = {"spaces": space.spaces}
    elif isinstance(space, spaces.Box):
        low, high = (b.flat[0] if len(np.unique(b)) == 1 else b for b in (space.low, space.high))
        fields = {
            "low": low,
            "high": high,
            "shape": space.shape,
            "dtype": np.dtype(space.dtype).name,
        }
    else:
        fields = {key: getattr(space, key) for key in ("n", "nvec", "start") if hasattr(space, key)}
        if not isinstance(space, spaces.MultiBinary) and space.dtype != np.int64:
            fields["dtype"] = np.dtype(space.dtype).name
    return {key: describe(value) for key, value in fields.items()}


def _rebuild_space(kind: str, fields: dict[str, Any]) -> Any:
    if kind == "Dict":
        return spaces.Dict(fields)
    if kind == "Box":
        for bound in ("low", "high"):
            fields[bound] = np.full(fields["shape"], fields[bound], fields["dtype"])
    return _SPACES[kind](**fields)
