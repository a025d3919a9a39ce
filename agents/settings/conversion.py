"""Converts a value to its annotated type, or says what is wrong with it."""

import ast
import collections.abc
import math
import numbers
import os
import sys
import types
import typing
from typing import Annotated, Any, Literal

import gin

from agents.errors import InputError, format_number, nearest, shorten
from agents.settings.fields import BY_NAME, FIXED, INT64, STATEFUL, TRACED, Range, limit_of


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


class FrozenMapping(dict[Any, Any]):
    """What a `Mapping` field holds, since compiled programs are looked up by their settings."""

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(frozenset(self.items()))


_origin, _args = typing.get_origin, typing.get_args


def _options(annotation: Any) -> tuple[Any, ...]:
    marks = FIXED, TRACED, STATEFUL, BY_NAME
    if _origin(annotation) is Annotated and all(m in marks for m in annotation.__metadata__):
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
    elif origin is collections.abc.Mapping:
        # A policy file holds it as pairs.
        pairs = tuple(value.items()) if isinstance(value, dict) else value
        fits = type(pairs) is tuple and all(type(p) is tuple and len(p) == 2 for p in pairs)
        value = fits and FrozenMapping(sorted(tuple(map(_convert, args, p)) for p in pairs))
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
            if most >= INT64.most:
                return text
            if _origin(args[0]) is tuple:
                return text.replace("a list", f"a list of up to {most:,}", 1)
            return f"{text} (at most {most:,})"
        if origin is Literal:
            return " or ".join(map(repr, args))
        if origin is tuple:
            return f"a list, each item {describe_type(args[0])}"
        if origin is collections.abc.Mapping:
            return f"a dict from {describe_type(args[0])} to {describe_type(args[1])}"
        if origin is collections.abc.Callable:
            return "an @reference to a function (without parentheses)"
        article = "an" if kind.__name__[0] in "AEIOU" else "a"
        return _WORDS.get(kind) or f"an @reference to {article} {kind.__name__}"

    return " or ".join(map(describe, _options(annotation)))
