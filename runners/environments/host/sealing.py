"""Copies a wrapper so that it can be tried on made-up steps, and leave no trace of them.

The copy has its own classes, global variables and random numbers. A dummy takes the place of all
that reaches outside, such as a file, a logger or a tracker.
"""

import builtins
import enum
import io
import numbers
import pickle
import random
import re
import sys
import types
from collections.abc import Iterator
from typing import Any

import gymnasium
import numpy as np

_COMPUTING = {
    *("builtins", "abc", "bisect", "collections", "contextlib", "copy", "copyreg", "dataclasses"),
    *("enum", "functools", "heapq", "itertools", "math", "numbers", "operator", "statistics"),
    *("time", "types", "typing", "cv2", "gymnasium", "jax", "jaxlib", "numpy", "scipy", "torch"),
}
_REACHES_OUTSIDE = re.compile(r"open|print|input|breakpoint|sleep|(im)?(save|write|show)\w*")
_OF_THE_CLASS_ITSELF = ("__dict__", "__weakref__", "__slots__", "_abc_impl")
_MOST_COPIED_BYTES = 2**24
_COPIED = object()


class Generators:
    """They stand for all of a copy's sources of random numbers."""

    def __init__(self) -> None:
        self.of_python, self.legacy = random.Random(0), np.random.RandomState(0)
        self.modern = np.random.default_rng(0)

    def rewind(self) -> None:
        self.of_python.seed(0)
        self.legacy.seed(0)
        self.modern.bit_generator.state = np.random.PCG64(0).state

    def in_place_of(self, part: Any) -> Any:
        if part is random or isinstance(part, random.Random):
            return self.of_python
        if part is np.random or isinstance(part, np.random.RandomState):
            return self.legacy
        return self.modern if isinstance(part, np.random.Generator) else None


def copy_around(layer: Any, stand_in: Any, generators: Generators) -> Any:
    """Returns a copy of `layer` in which `stand_in` takes the place of every environment."""
    sealer = _Sealer(memory := io.BytesIO(), layer, stand_in, generators)
    sealer.dump(layer)

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, index: int) -> Any:
            return sealer.replacements[index]

    return Unpickler(io.BytesIO(memory.getvalue())).load()


class _Dummy:
    def __getattr__(self, name: str) -> "_Dummy":
        if name.startswith("__"):
            raise AttributeError(name)
        return self

    def __call__(self, *_: Any, **__: Any) -> "_Dummy":
        return self

    def __exit__(self, *_: Any) -> None:
        pass

    __enter__ = __truediv__ = __setitem__ = __call__


class _Module:
    def __init__(self, module: Any, sealer: "_Sealer") -> None:
        self._module, self._sealer = module, sealer

    def __getattr__(self, name: str) -> Any:
        part = getattr(self._module, name)
        replacement = self._sealer.replace(part)
        return part if replacement is _COPIED else replacement


class _Sealer(pickle.Pickler):
    """Unlike `copy.deepcopy`, pickling lets a subclass see every part."""

    def __init__(self, file: io.BytesIO, layer: Any, stand_in: Any, generators: Generators) -> None:
        super().__init__(file)
        self.replacements: list[Any] = []
        self._layer, self._stand_in, self._generators = layer, stand_in, generators
        self._own = {"runners", *map(_package, type(layer).__mro__)} - _COMPUTING
        self._shared: set[int] = set()
        self._globals: dict[int, dict[str, Any]] = {}
        self._builtins = {
            name: _Dummy() if _REACHES_OUTSIDE.fullmatch(name) else own
            for name, own in vars(builtins).items()
        }
        self._builtins["__import__"] = lambda *given: self.replace(__import__(*given))
        self._shared.add(id(self._builtins))

    def persistent_id(self, part: Any) -> int | None:
        if (replacement := self.replace(part)) is _COPIED:
            return None
        self.replacements.append(replacement)
        return len(self.replacements) - 1

    def replace(self, part: Any) -> Any:
        if id(part) in self._shared or isinstance(part, types.CodeType | enum.Enum | enum.EnumType):
            return part
        if isinstance(part, gymnasium.Env | gymnasium.vector.VectorEnv):
            return _COPIED if part is self._layer else self._stand_in
        if (generator := self._generators.in_place_of(part)) is not None:
            return generator
        if isinstance(part, np.ndarray) and part.nbytes > _MOST_COPIED_BYTES:
            return np.broadcast_to(part, part.shape)  # A view that cannot be written to.
        if isinstance(part, types.ModuleType):
            return _Module(part, self) if _package(part) in _COMPUTING else _Dummy()
        if _is_code(part):
            return self._replace_code(part)
        if not (self._is_own(type(part)) or _package(type(part)) in _COMPUTING):
            if not _holds_only_numbers(part):
                return _Dummy()
            self._shared.add(id(type(part)))
        return _COPIED

    def reducer_override(self, part: Any) -> Any:
        if isinstance(part, types.FunctionType):
            known = part.__globals__
            own = self._globals.setdefault(id(known), {"__builtins__": self._builtins})
            used = {name: known[name] for name in _names(part.__code__) if name in known}
            arguments = part.__code__, own, part.__name__, part.__defaults__, part.__closure__
            return types.FunctionType, arguments, (used, part.__kwdefaults__), None, None, _fill
        if isinstance(part, type):
            self._shared |= {id(base) for base in part.__bases__ if not self._is_own(base)}
            members = {
                name: member
                for name, member in vars(part).items()
                if not (name in _OF_THE_CLASS_ITSELF or _is_only_declared(name, member))
            }
            return type, (part.__name__, part.__bases__, {}), members, None, None, _set_all
        if isinstance(part, types.CellType):
            return types.CellType, (), {"cell_contents": part.cell_contents}, None, None, _set_all
        if isinstance(part, staticmethod | classmethod):
            return type(part), (part.__func__,)
        if isinstance(part, property):
            return property, (part.fget, part.fset)
        return NotImplemented

    def _replace_code(self, part: Any) -> Any:
        if getattr(part, "__globals__", None) is globals():
            return part
        if self._is_own(part):
            return _COPIED
        is_harmless = _package(part) in _COMPUTING and not _REACHES_OUTSIDE.fullmatch(part.__name__)
        return part if is_harmless else _Dummy()

    def _is_own(self, code: Any) -> bool:
        """The user's code and the wrapper's package are copied. Other libraries are not."""
        if (package := _package(code)) in self._own:
            return True
        path = getattr(sys.modules.get(package), "__file__", None) or ""
        is_installed = re.search(r"(site|dist)-packages", path) and package != "__main__"
        return not (is_installed or package in sys.stdlib_module_names or package in _COMPUTING)


def _is_code(part: Any) -> bool:
    if isinstance(part, types.BuiltinFunctionType):
        return isinstance(part.__self__, types.ModuleType | None)
    is_numpys = isinstance(part, np.ufunc | type(np.save))
    return is_numpys or isinstance(part, type | types.FunctionType)


def _package(code: Any) -> str:
    if isinstance(code, types.ModuleType):
        name = code.__name__
    elif isinstance(code, types.FunctionType):
        # A decorator's function claims the module of the one that it wraps.
        name = code.__globals__.get("__name__", "__main__")
    else:
        name = getattr(code, "__module__", "")
    package = (name or "builtins").partition(".")[0]
    # As `_operator` holds the functions of `operator`.
    public = package.removeprefix("_")
    return public if public in _COMPUTING else package


def _holds_only_numbers(part: Any) -> bool:
    """Whole numbers alone are not data, since a pipe holds its descriptor as one."""
    values = getattr(part, "__dict__", {}).values()
    rest = [own for own in values if not isinstance(own, numbers.Integral)]
    return bool(rest) and all(isinstance(own, numbers.Number | np.ndarray) for own in rest)


def _is_only_declared(name: str, member: Any) -> bool:
    """Slots become ordinary attributes, and annotations and the like are left out."""
    is_special = name.startswith("__") and not isinstance(member, types.FunctionType | staticmethod)
    return is_special or isinstance(member, types.MemberDescriptorType)


def _names(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            yield from _names(inner)


def _fill(function: types.FunctionType, state: tuple[dict[str, Any], Any]) -> None:
    function.__globals__.update(state[0])
    function.__kwdefaults__ = state[1]


def _set_all(holder: Any, attributes: dict[str, Any]) -> None:
    for name, value in attributes.items():
        setattr(holder, name, value)
