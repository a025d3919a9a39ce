"""Reads --grid flags into points, each with its bindings and the name of its folder."""

import hashlib
import io
import itertools
import math
import re
import tokenize
from collections.abc import Sequence
from typing import NamedTuple

from agents.errors import InputError

MOST_RUNS = 10_000
_LONGEST_NAME = 100
_DEPTHS = {"(": 1, "[": 1, "{": 1, ")": -1, "]": -1, "}": -1}


class Point(NamedTuple):
    name: str
    bindings: tuple[str, ...]

    @property
    def label(self) -> str:
        return ", ".join(self.bindings) or "as given"


def points(grid: Sequence[str], seeds: int) -> list[Point]:
    axes: dict[str, list[str]] = {}
    for flag in grid:
        key, values = _axis(flag)
        if key in axes:
            raise InputError(f"--grid names {key} twice. Put all its values in one list.")
        if re.search(r"Runner\.(seed|base_dir)$", key):
            raise InputError(f"A sweep sets {key} itself. Use --seeds and --base_dir.")
        axes[key] = values
    if (count := seeds * math.prod(map(len, axes.values()))) > MOST_RUNS:
        raise InputError(
            f"That is {count:,} runs, and the limit is {MOST_RUNS:,}. Split the sweep."
        )
    combinations = (dict(zip(axes, own, strict=True)) for own in itertools.product(*axes.values()))
    return [Point(_name(own), tuple(f"{k} = {v}" for k, v in own.items())) for own in combinations]


def _axis(flag: str) -> tuple[str, list[str]]:
    """Values stay text, since gin reads them, references and all."""
    key, _, text = (part.strip() for part in flag.partition("="))
    values = _items(text) if key and text[:1] + text[-1:] in ("[]", "()") else []
    if not values or not all(values):
        raise InputError(
            f"--grid={flag} is not a name and a list of values. Write it, in quotes, as "
            "--grid='Adam.learning_rate=[1e-3, 3e-4]'."
        )
    if len(set(values)) < len(values):
        raise InputError(f"--grid={flag} lists a value twice. Remove one.")
    return key, values


def _items(text: str) -> list[str]:
    """Splits a list at its own commas, and spells each item without the spaces between tokens."""
    items, depth = [""], 0
    try:
        tokens = [t.string for t in tokenize.generate_tokens(io.StringIO(text).readline)]
    except (SyntaxError, tokenize.TokenError):
        return []
    for token in [token for token in tokens if token.strip()][1:-1]:
        if (depth := depth + _DEPTHS.get(token, 0)) < 0:
            return []
        if token == "," and depth == 0:
            items.append("")
        else:
            # Two words that touched would read as one value, and hide a missing comma.
            items[-1] += " " * bool(re.fullmatch(r"\w\w", items[-1][-1:] + token[0])) + token
    return items if items[-1] else items[:-1]


def _name(values: dict[str, str]) -> str:
    """Does not depend on the order of the flags. A name that loses anything gains a hash."""
    exact = ",".join(f"{key}={value}" for key, value in sorted(values.items())) or "base"
    unquoted = re.sub(r"""=(['"])([A-Za-z][\w-]*)\1""", r"=\2", exact)
    name = re.sub(r"[^A-Za-z0-9_.,=+-]+", "_", unquoted)[:_LONGEST_NAME]
    is_whole = name == unquoted and name[0].isalpha()
    return (
        name if is_whole else f"{name.strip('._')}-{hashlib.sha256(exact.encode()).hexdigest()[:8]}"
    )
