"""Reads --grid flags and lists into points, each with its bindings and its folder's name."""

import hashlib
import io
import itertools
import math
import re
import tokenize
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from agents.errors import InputError, format_number, shorten
from runners.gin_config.limits import BRACKET_DEPTHS

MOST_RUNS = 10_000
_LONGEST_NAME = 100
MOST_CHARACTERS = 1_000_000
LONGEST_POINT = 10_000

# A point as a user lists it: values by their gin names, or bindings.
Listed = Mapping[str, Any] | Sequence[str]


class Point(NamedTuple):
    name: str
    bindings: tuple[str, ...]

    @property
    def label(self) -> str:
        return ", ".join(self.bindings) or "as given"


def points(grid: Sequence[str], seeds: int, listed: Sequence[Listed] | None = None) -> list[Point]:
    """Returns each of the `listed` points with each combination of the grid."""
    if isinstance(grid, Mapping):
        raise InputError(
            "grid takes text, not a dict. Write it as ['Adam.learning_rate = [1e-3, 1e-4]']."
        )
    if sum(map(len, grid)) > MOST_CHARACTERS:
        raise InputError(
            f"The --grid flags are too long. The limit is {MOST_CHARACTERS:,} characters in all."
        )
    axes: dict[str, list[str]] = {}
    for flag in [grid] if isinstance(grid, str) else grid:
        key, values = _axis(flag)
        if key in axes:
            raise InputError(f"--grid names {shorten(key)} twice. Put all its values in one list.")
        axes[key] = values
    starts = [{}] if listed is None else _read_listed(listed)
    for key in {*axes, *itertools.chain(*starts)}:
        if re.search(r"Runner\.(seed|base_dir)$", key):
            raise InputError(f"A sweep sets {key} itself. Use --seeds and --base_dir.")
    if both := sorted(axes.keys() & set(itertools.chain(*starts))):
        raise InputError(f"Both the grid and a point set {shorten(both[0])}. Remove one.")
    longest = max(sum(len(key + value) for key, value in own.items()) for own in starts)
    longest += sum(len(key) + max(map(len, values)) for key, values in axes.items())
    if longest > LONGEST_POINT:
        raise InputError(
            f"The --grid bindings of one run are too long. The limit is {LONGEST_POINT:,} "
            "characters. Give long values names, as macros in a gin file."
        )
    if (count := seeds * len(starts) * math.prod(map(len, axes.values()))) > MOST_RUNS:
        raise InputError(
            f"That is {format_number(count)} runs, and the limit is {MOST_RUNS:,}. Split the sweep."
        )
    combinations = (
        start | dict(zip(axes, own, strict=True))
        for start in starts
        for own in itertools.product(*axes.values())
    )
    return [Point(_name(own), tuple(f"{k} = {v}" for k, v in own.items())) for own in combinations]


def _read_listed(listed: Sequence[Listed]) -> list[dict[str, str]]:
    read: dict[str, dict[str, str]] = {}
    for own in [listed] if isinstance(listed, str | Mapping) else listed:
        if isinstance(own, Mapping):
            own = [f"{key} = {_as_gin(value)}" for key, value in own.items()]
        values = dict(map(_binding, own if isinstance(own, list | tuple) else [own]))
        if read.setdefault(_name(values), values) is not values:
            raise InputError(f"The point {shorten(str(values))} is listed twice. Remove one.")
    if not read:
        raise InputError("The list of points is empty. Add one, or leave the list out.")
    return list(read.values())


def _binding(text: Any) -> tuple[str, str]:
    key, _, value = (part.strip() for part in str(text).partition("="))
    if not key or len(values := items(f"[{value}]")) != 1:
        raise InputError(
            f"{shorten(repr(text))} in a point is not a name and a value. Write a point as "
            "{'Adam.learning_rate': 1e-3}, or as ['Adam.learning_rate = 1e-3']."
        )
    return key, values[0]


def _as_gin(value: Any) -> str:
    if isinstance(value, np.generic | np.ndarray):
        value = value.tolist()
    if isinstance(value, list | tuple):
        inner = ", ".join(map(_as_gin, value))
        comma = "," if len(value) == 1 else ""
        return f"[{inner}]" if isinstance(value, list) else f"({inner}{comma})"
    is_reference = isinstance(value, str) and value.startswith(("@", "%"))
    return value if is_reference else repr(value)


def _axis(flag: str) -> tuple[str, list[str]]:
    """Values stay text, since gin reads them, references and all."""
    key, _, text = (part.strip() for part in flag.partition("="))
    values = items(text) if key and text[:1] + text[-1:] in ("[]", "()") else []
    if not values or not all(values):
        raise InputError(
            f"--grid={shorten(flag)} is not a name and a list of values. Write it, in quotes, as "
            "--grid='Adam.learning_rate=[1e-3, 3e-4]'."
        )
    if len(set(values)) < len(values):
        raise InputError(f"--grid={shorten(flag)} lists a value twice. Remove one.")
    return key, values


def items(text: str) -> list[str]:
    """Splits a list at its own commas, and spells each item without the spaces between tokens."""
    found: list[list[str]] = [[]]
    depth = 0
    for token in _tokens(text)[1:-1]:
        if (depth := depth + BRACKET_DEPTHS.get(token, 0)) < 0:
            return []
        if token == "," and depth == 0:
            found.append([])
            continue
        # Two words that touched would read as one value, and hide a missing comma.
        if found[-1] and re.fullmatch(r"\w\w", found[-1][-1][-1] + token[0]):
            found[-1].append(" ")
        found[-1].append(token)
    return ["".join(item) for item in (found if found[-1] else found[:-1])]


def _tokens(text: str) -> list[str]:
    """Returns none if the text has a stray character, past which Python may take quadratic time."""
    tokens = []
    try:
        for token in tokenize.generate_tokens(io.StringIO(text).readline):
            if token.type == tokenize.ERRORTOKEN:
                return []
            tokens.append(token.string)
    except (SyntaxError, tokenize.TokenError):
        return []
    return [token for token in tokens if token.strip()]


def _name(values: dict[str, str]) -> str:
    """Does not depend on the order of the flags. A name that loses anything gains a hash."""
    exact = ",".join(f"{key}={value}" for key, value in sorted(values.items())) or "base"
    unquoted = re.sub(r"""=(['"])([A-Za-z][\w-]*)\1""", r"=\2", exact)
    name = re.sub(r"[^A-Za-z0-9_.,=+-]+", "_", unquoted)[:_LONGEST_NAME]
    is_whole = name == unquoted and name[0].isalpha()
    return (
        name if is_whole else f"{name.strip('._')}-{hashlib.sha256(exact.encode()).hexdigest()[:8]}"
    )
