"""Frozen, gin-configurable hyperparameters, checked against their type annotations."""

import collections.abc
import dataclasses
import functools
import inspect
import math
import numbers
import types
import typing
from collections.abc import Callable
from typing import Annotated, Any, Literal, TypeVar, dataclass_transform

import gin

from agents.errors import InputError, suggest

T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])

# A notebook cell that defines a configurable must be able to run twice.
gin.enter_interactive_mode()


@dataclasses.dataclass(frozen=True)
class Range:
    """Annotates a number with the values that it may take."""

    holds: Callable[[float], bool]
    wording: str


Count = Annotated[int, Range(lambda x: x >= 1, "of 1 or more")]
Natural = Annotated[int, Range(lambda x: x >= 0, "of 0 or more")]
Positive = Annotated[float, Range(lambda x: x > 0, "above 0")]
NonNegative = Annotated[float, Range(lambda x: x >= 0, "of 0 or more")]
Fraction = Annotated[float, Range(lambda x: 0 <= x <= 1, "from 0 to 1")]

FIXED = "cannot change when a run resumes"
Fixed = Annotated[T, FIXED]


class Settings:
    """Base of every dataclass of hyperparameters. It checks and normalises the fields."""

    def __post_init__(self) -> None:
        for name, annotation in annotations(type(self)).items():
            value = normalise(f"{type(self).__name__}.{name}", annotation, getattr(self, name))
            self._resolve(name, value)

    def _resolve(self, name: str, value: Any) -> None:
        """Replaces a field while the frozen instance is still being built."""
        object.__setattr__(self, name, value)


@dataclass_transform(
    kw_only_default=True, frozen_default=True, field_specifiers=(dataclasses.field,)
)
def configurable(cls: type[T]) -> type[T]:
    """Makes a class a frozen, keyword-only dataclass whose fields gin can bind."""
    cls = dataclasses.dataclass(frozen=True, kw_only=True)(cls)
    given = [name for name in ("observation_space", "action_space") if name in annotations(cls)]
    return typing.cast(type[T], gin.configurable(cls, denylist=given))


def checked(function: F) -> F:
    """Checks and normalises a function's arguments, as `Settings` does with its fields."""
    signature = inspect.signature(function)

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        bound = signature.bind(*args, **kwargs)
        for name, value in bound.arguments.items():
            annotation = signature.parameters[name].annotation
            bound.arguments[name] = normalise(f"{function.__name__}.{name}", annotation, value)
        return function(*bound.args, **bound.kwargs)

    # Gin reads a signature without following `__wrapped__`.
    call.__signature__ = signature  # type: ignore[attr-defined]
    return typing.cast(F, call)


def with_defaults(cls: type[T], **defaults: Any) -> Callable[[], T]:
    """Returns a factory for a configurable whose defaults differ, yet still yield to bindings."""

    def build() -> T:
        bound = gin.get_bindings(cls, resolve_references=False)
        return cls(**{name: value for name, value in defaults.items() if name not in bound})

    return build


@functools.cache
def annotations(cls: Any) -> dict[str, Any]:
    """Returns the annotation of each field, leaving out the two that Flax adds to its modules."""
    declared = {field.name: field.type for field in dataclasses.fields(cls) if field.init}
    if "parent" in declared:
        del declared["parent"], declared["name"]
    # A field annotated with a string, as under `from __future__ import annotations`, is resolved
    # in the module of the class that declares it.
    for name, annotation in declared.items():
        if isinstance(annotation, str):
            owner = next(
                base for base in cls.__mro__ if name in vars(base).get("__annotations__", ())
            )
            holder = type("Holder", (), {"__annotations__": {name: annotation}})
            holder.__module__ = owner.__module__
            declared[name] = typing.get_type_hints(holder, include_extras=True)[name]
    return declared


def is_fixed(cls: type, name: str) -> bool:
    return FIXED in getattr(annotations(cls).get(name), "__metadata__", ())


def normalise(name: str, annotation: Any, value: Any) -> Any:
    """Returns `value` in the annotated type: 1e6 as an int, a list as a tuple, `@Adam` built."""
    try:
        return _convert(annotation, value)
    except _Mismatch:
        message = f"{name} must be {_describe(annotation)}, not {value!r}."
        choices = [a for o in _options(annotation) if _origin(o) is Literal for a in _args(o)]
        if isinstance(value, str) and choices:
            message += " " + suggest(value, choices)
        elif isinstance(value, str) and "@" in message:
            message += f" A reference takes no quotes: {name} = @{value.strip('@()')}()"
        raise InputError(message) from None


class _Mismatch(Exception):
    pass


_origin, _args = typing.get_origin, typing.get_args


def _options(annotation: Any) -> tuple[Any, ...]:
    if _origin(annotation) is Annotated and annotation.__metadata__ == (FIXED,):
        annotation = _args(annotation)[0]
    is_union = _origin(annotation) in (typing.Union, types.UnionType)
    return _args(annotation) if is_union else (annotation,)


def _convert(annotation: Any, value: Any) -> Any:
    for option in _options(annotation):
        try:
            return _convert_to(option, value)
        except _Mismatch:
            continue
    raise _Mismatch


def _convert_to(kind: Any, value: Any) -> Any:
    origin, args = _origin(kind), _args(kind)
    if origin is Annotated:
        value = _convert(args[0], value)
        fits = all(rule.holds(value) for rule in args[1:] if isinstance(rule, Range))
    elif origin is Literal:
        fits = value in args
    elif origin is tuple and args[-1:] == (...,):
        items = value if isinstance(value, list | tuple) else [value]
        return tuple(_convert(args[0], item) for item in items)
    elif origin is collections.abc.Callable:
        fits = callable(value)
    elif kind in (int, float):
        fits = isinstance(value, numbers.Real) and not isinstance(value, bool)
        fits = fits and math.isfinite(value) and (kind is float or value == int(value))
        value = kind(value) if fits else value
    elif isinstance(kind, type) and kind is not Any and origin is None:
        if isinstance(value, type) and issubclass(value, kind):
            value = value()
        fits = isinstance(value, kind)
    else:
        fits = True
    if not fits:
        raise _Mismatch
    return value


_WORDS = {
    int: "a whole number",
    float: "a finite number",
    bool: "True or False",
    str: "text in quotes",
    type(None): "None",
}


def _describe(annotation: Any) -> str:
    def describe(kind: Any) -> str:
        origin, args = _origin(kind), _args(kind)
        if origin is Annotated:
            ranges = [rule.wording for rule in args[1:] if isinstance(rule, Range)]
            return " ".join([_describe(args[0]), *ranges])
        if origin is Literal:
            return " or ".join(map(repr, args))
        if origin is tuple:
            return f"a list, each item {_describe(args[0])}"
        if origin is collections.abc.Callable:
            return "a reference to a function, with no parentheses"
        return _WORDS.get(kind) or f"an @reference to a {kind.__name__}"

    return " or ".join(map(describe, _options(annotation))).replace(" a O", " an O")
