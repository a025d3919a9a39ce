"""Reads --grid flags into points, each with its bindings and the name of its folder."""

import hashlib
import io
import itertools
import math
import re
import tokenize
from collections.abc import Sequence
from typing import NamedTuple

from agents.errors import InputError, format_number, shorten
from runners.gin_config.tokens import BRACKET_DEPTHS

MOST_RUNS = 10_000
_LONGEST_NAME = 100
MOST_CHARACTERS = 1_000_000
LONGEST_POINT = 10_000


class Point(NamedTuple):
    name: str
    bindings: tuple[str, ...]

    @property
    def label(self) -> str:
        return ", ".join(self.bindings) or "as given"


def points(grid: Sequence[str], seeds: int) -> list[Point]:
    if sum(map(len, grid)) > MOST_CHARACTERS:
        raise InputError(
            f"The --grid flags are too long. The limit is {MOST_CHARACTERS:,} characters in all."
        )
    axes: dict[str, list[str]] = {}
    for flag in grid:
        key, values = _axis(flag)
        if key in axes:
            raise InputError(f"--grid names {shorten(key)} twice. Put all its values in one list.")
        if re.search(r"Runner\.(seed|base_dir)$", key):
            raise InputError(f"A sweep sets {key} itself. Use --seeds and --base_dir.")
        axes[key] = values
    if sum(len(key) + max(map(len, values)) for key, values in axes.items()) > LONGEST_POINT:
        raise InputError(
            f"The --grid bindings of one run are too long. The limit is {LONGEST_POINT:,} "
            "characters. Give long values names, as macros in a gin file."
        )
    if (count := seeds * math.prod(map(len, axes.values()))) > MOST_RUNS:
        raise InputError(
            f"That is {format_number(count)} runs, and the limit is {MOST_RUNS:,}. Split the sweep."
        )
    combinations = (dict(zip(axes, own, strict=True)) for own in itertools.product(*axes.values()))
    return [Point(_name(own), tuple(f"{k} = {v}" for k, v in own.items())) for own in combinations]


def _axis(flag: str) -> tuple[str, list[str]]:
    """Values stay text, since gin reads them, references and all."""
    key, _, text = (part.strip() for part in flag.partition("="))
    values = _items(text) if key and text[:1] + text[-1:] in ("[]", "()") else []
    if not values or not all(values):
        raise InputError(
            f"--grid={shorten(flag)} is not a name and a list of values. Write it, in quotes, as "
            "--grid='Adam.learning_rate=[1e-3, 3e-4]'."
        )
    if len(set(values)) < len(values):
        raise InputError(f"--grid={shorten(flag)} lists a value twice. Remove one.")
    return key, values


def _items(text: str) -> list[str]:
    """Splits a list at its own commas, and spells each item without the spaces between tokens."""
    items: list[list[str]] = [[]]
    depth = 0
    for token in _tokens(text)[1:-1]:
        if (depth := depth + BRACKET_DEPTHS.get(token, 0)) < 0:
            return []
        if token == "," and depth == 0:
            items.append([])
            continue
        # Two words that touched would read as one value, and hide a missing comma.
        if items[-1] and re.fullmatch(r"\w\w", items[-1][-1][-1] + token[0]):
            items[-1].append(" ")
        items[-1].append(token)
    return ["".join(item) for item in (items if items[-1] else items[:-1])]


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
