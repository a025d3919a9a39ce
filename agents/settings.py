"""Frozen, gin-configurable hyperparameters, checked against their type annotations."""

import ast
import collections.abc
import dataclasses
import functools
import inspect
import math
import numbers
import os
import sys
import types
import typing
from collections.abc import Callable
from typing import Annotated, Any, Literal, TypeVar, dataclass_transform

import gin

from agents.errors import InputError, format_number, nearest, shorten

T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])

# A notebook cell that defines a configurable must be able to run twice.
gin.enter_interactive_mode()


@dataclasses.dataclass(frozen=True)
class Range:
    """Annotates a number with the values that it may take."""

    holds: Callable[[float], bool]
    wording: str


@dataclasses.dataclass(frozen=True)
class Limit:
    """Annotates a number with its largest magnitude, or a tuple with its most items.

    Of several, the lowest holds. Unlike a `Range`, it is checked as soon as gin has been read.
    """

    most: float


_INT64 = Limit(2**63 - 1)
_FLOAT32 = Limit(3.4028235e38)

Count = Annotated[int, Range(lambda x: x >= 1, "of 1 or more"), _INT64]
Natural = Annotated[int, Range(lambda x: x >= 0, "of 0 or more"), _INT64]
# NumPy's own fresh seeds have 128 bits.
Seed = Annotated[int, Range(lambda x: x >= 0, "of 0 or more"), Limit(2**128 - 1)]
# A count that compiled code keeps in 32 bits.
Count32 = Annotated[Count, Limit(1_000_000_000)]
# The length of an array's axis.
Size = Annotated[Count, Limit(10_000_000)]
# A count that multiplies the work of each update.
Multiplier = Annotated[Count, Limit(100_000)]
# Each layer is traced and compiled by itself.
MOST_LAYERS = Limit(100)
Widths = Annotated[tuple[Size, ...], MOST_LAYERS]

Real = Annotated[float, _FLOAT32]
Positive = Annotated[Real, Range(lambda x: x > 0, "above 0")]
NonNegative = Annotated[Real, Range(lambda x: x >= 0, "of 0 or more")]
Fraction = Annotated[float, Range(lambda x: 0 <= x <= 1, "from 0 to 1")]

_FROM_THE_ENVIRONMENT = (
    "observation_space",
    "action_space",
    "others_observation_space",
    "others_action_space",
)

FIXED = "cannot change when a run resumes"
Fixed = Annotated[T, FIXED]
TRACED = "may be an array in a sweep, so no Python `if` depends on its value"
Traced = Annotated[T, TRACED]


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
    given = [name for name in annotations(cls) if name in _FROM_THE_ENVIRONMENT]
    return typing.cast(type[T], gin.configurable(cls, denylist=given))


def checked(function: F) -> F:
    """Checks and normalises a function's arguments, as `Settings` does with its fields."""
    signature = inspect.signature(function)

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        bound = signature.bind(*args, **kwargs)
        for name, value in bound.arguments.items():
            annotation = signature.parameters[name].annotation
            if annotation not in (Any, inspect.Parameter.empty):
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


def annotations(cls: Any) -> dict[str, Any]:
    """Returns the annotation of each field, leaving out the two that Flax adds to its modules."""
    return _annotations(cls)


@functools.cache
def _annotations(cls: Any) -> dict[str, Any]:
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


def is_traced(cls: type, name: str) -> bool:
    return issubclass(cls, Settings) and TRACED in getattr(
        annotations(cls)[name], "__metadata__", ()
    )


def normalise(name: str, annotation: Any, value: Any) -> Any:
    """Returns `value` in the annotated type: 1e6 as an int, a list as a tuple, `@Adam` built."""
    check_limits(name, annotation, value)
    try:
        return _convert(annotation, value)
    except _Mismatch:
        message = f"{name} must be {describe_type(annotation)}, not {_show(value)}."
        cure = _cure(name, annotation, value) if isinstance(value, str) else ""
        raise InputError(f"{message} {cure}".strip()) from None


def check_limits(name: str, annotation: Any, value: Any) -> None:
    """Refuses a number or a list that is past its `Limit`. A value of another type passes."""
    is_list, is_number = isinstance(value, list | tuple), isinstance(value, numbers.Real)
    for option in _options(annotation):
        kind, most = _args(option)[0] if _origin(option) is Annotated else option, limit_of(option)
        if _origin(kind) is tuple and _args(kind)[-1:] == (...,):
            items = value if is_list else [value]
            if len(items) > most:
                raise InputError(f"{name} has {len(items):,} items. The limit is {most:,}.")
            for item in items:
                check_limits(name, _args(kind)[0], item)
        elif is_number and most < abs(value) < math.inf:
            problem, sign = ("too large", "") if value > 0 else ("too far below 0", "-")
            raise InputError(
                f"{name} is {problem}, at {_show(value)}. The limit is {sign}{format_number(most)}."
            )


def limit_of(annotation: Any) -> float:
    rules = getattr(annotation, "__metadata__", ())
    return min((rule.most for rule in rules if isinstance(rule, Limit)), default=math.inf)


def _show(value: Any) -> str:
    if type(value) in (int, float) and 10_000 <= abs(value) < math.inf:
        return format_number(value)
    is_plain = isinstance(value, str | numbers.Real | list | tuple | dict | None)
    return shorten(repr(value)) if is_plain else getattr(value, "__name__", type(value).__name__)


def _cure(name: str, annotation: Any, text: str) -> str:
    """Returns what was probably meant by text that does not fit."""
    options = _options(annotation)
    choices = [choice for kind in options if _origin(kind) is Literal for choice in _args(kind)]
    if match := nearest(text, map(str, choices)):
        return f"Did you mean {match!r}?"
    if literal := _fitting_literal(annotation, text):
        return f"Leave out the quotes: {name} = {literal}"
    classes = [kind for kind in options if isinstance(kind, type) and kind not in _WORDS]
    for kind in classes:
        classes += type.__subclasses__(kind)
    if match := nearest(text.strip("@()"), [kind.__name__ for kind in classes if _is_named(kind)]):
        return f"Write a reference: {name} = @{match}()"
    return ""


def _fitting_literal(annotation: Any, text: str) -> str | None:
    if shorten(text) != text:
        return None
    try:
        value = ast.literal_eval(text)
        check_limits("", annotation, value)
        _convert(annotation, value)
    except (SyntaxError, TypeError, ValueError, _Mismatch):
        return None
    return repr(value)


def _is_named(cls: type) -> bool:
    """Returns whether gin knows this class by its plain name."""
    try:
        known = gin.get_configurable(cls.__name__)
    except (KeyError, ValueError):
        return False
    return isinstance(known, type) and issubclass(known, cls)


class _Mismatch(Exception):
    pass


_origin, _args = typing.get_origin, typing.get_args


def _options(annotation: Any) -> tuple[Any, ...]:
    if _origin(annotation) is Annotated and annotation.__metadata__ in ((FIXED,), (TRACED,)):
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
        fits = fits and _is_finite(value)
        fits = fits and (kind is float or value == int(value))
        value = kind(value) if fits else value
    elif isinstance(kind, type) and kind not in (Any, list, tuple) and origin is None:
        if isinstance(value, type) and issubclass(value, kind):
            value = value()
        fits = isinstance(value, kind)
    else:
        return hashable(value)
    if not fits:
        raise _Mismatch
    return value


def _is_finite(number: Any) -> bool:
    """Unlike `math.isfinite`, takes an integer that is too large for a float."""
    return abs(number) <= sys.float_info.max if isinstance(number, int) else math.isfinite(number)


def hashable(value: Any) -> Any:
    """Turns gin's lists into tuples, since compiled programs are looked up by their settings."""
    return tuple(map(hashable, value)) if type(value) in (list, tuple) else value


_WORDS = {
    int: "a whole number",
    float: "a finite number",
    bool: "True or False",
    str: "text in quotes",
    type(None): "None",
    os.PathLike: "a path",
}


def describe_type(annotation: Any) -> str:
    def describe(kind: Any) -> str:
        origin, args = _origin(kind), _args(kind)
        if origin is Annotated:
            ranges = [rule.wording for rule in args[1:] if isinstance(rule, Range)]
            text, most = " ".join([describe_type(args[0]), *ranges]), limit_of(kind)
            # The limits of the machine's own types would only be noise beside every number.
            if most >= _INT64.most:
                return text
            if _origin(args[0]) is tuple:
                return text.replace("a list", f"a list of up to {most:,}", 1)
            return f"{text} (at most {most:,})"
        if origin is Literal:
            return " or ".join(map(repr, args))
        if origin is tuple:
            return f"a list, each item {describe_type(args[0])}"
        if origin is collections.abc.Callable:
            return "an @reference to a function (without parentheses)"
        article = "an" if kind.__name__[0] in "AEIOU" else "a"
        return _WORDS.get(kind) or f"an @reference to {article} {kind.__name__}"

    return " or ".join(map(describe, _options(annotation)))
