"""Reads --space flags. Values stay text, since gin reads them."""

import dataclasses
import math
import re
from collections.abc import Sequence
from typing import Any

from agents.errors import InputError, shorten
from runners.sweeps import grid

_RANGE = re.compile(r"(log|uniform|int|integer)\s*(\(.*\))", re.DOTALL)
_SET_BY_THE_SEARCH = re.compile(r"Runner\.(seed|base_dir|num_iterations)$")
_DIGITS = 6
# No range of round numbers has a whole number this far along it.
_ODD_SHARE = 1 / math.pi
_LARGEST_INTEGER = 2**53


@dataclasses.dataclass(frozen=True)
class Interval:
    """`kind` is 'log', 'uniform' or 'int'. Both ends belong to it."""

    kind: str
    low: float
    high: float

    def __str__(self) -> str:
        return f"{self.kind}({self.low!r}, {self.high!r})"

    @property
    def size(self) -> float:
        return self.high - self.low + 1 if self.kind == "int" else math.inf

    def examples(self) -> list[str]:
        """Returns the values that must all be valid for the whole range to be."""
        inner = [] if self.kind == "int" else [self.low + _ODD_SHARE * (self.high - self.low)]
        return [repr(value) for value in (self.low, self.high, *inner)]

    def distribution(self, optuna: Any) -> Any:
        if self.kind == "int":
            return optuna.distributions.IntDistribution(self.low, self.high)
        return optuna.distributions.FloatDistribution(self.low, self.high, log=self.kind == "log")

    def text(self, drawn: float) -> str:
        """Keeps six digits, and more in a range that is narrow for the size of its numbers."""
        if self.kind == "int":
            return str(drawn)
        shared = math.ceil(math.log10(max(abs(drawn) / (self.high - self.low), 1)))
        return repr(min(max(float(f"{drawn:.{_DIGITS + shared}g}"), self.low), self.high))

    def value(self, text: str) -> float:
        return int(text) if self.kind == "int" else float(text)


@dataclasses.dataclass(frozen=True)
class Choice:
    items: tuple[str, ...]

    def __str__(self) -> str:
        return f"[{', '.join(self.items)}]"

    @property
    def size(self) -> float:
        return len(self.items)

    def examples(self) -> list[str]:
        return list(self.items)

    def distribution(self, optuna: Any) -> Any:
        return optuna.distributions.CategoricalDistribution(self.items)

    def text(self, drawn: str) -> str:
        return drawn

    def value(self, text: str) -> str:
        return text


Space = dict[str, Interval | Choice]


def read(flags: Sequence[str]) -> Space:
    flags = [flags] if isinstance(flags, str) else flags
    if not flags:
        raise InputError("Give at least one --space, such as 'Adam.learning_rate=log(1e-5, 1e-2)'.")
    if sum(map(len, flags)) > grid.LONGEST_POINT:
        raise InputError(
            f"The --space flags are too long. The limit is {grid.LONGEST_POINT:,} characters in "
            "all. Give long values names, as macros in a gin file."
        )
    space: Space = {}
    for flag in flags:
        name, _, text = (part.strip() for part in flag.partition("="))
        if name in space:
            raise InputError(f"--space names {shorten(name)} twice. Remove one.")
        if _SET_BY_THE_SEARCH.search(name):
            raise InputError(f"{shorten(name)} must be the same in all trials. Remove its --space.")
        try:
            space[name] = _dimension(text if name else "")
        except InputError as error:
            raise InputError(f"--space={shorten(flag)} {error.message}") from None
    return space


def _dimension(text: str) -> Interval | Choice:
    if match := _RANGE.fullmatch(text):
        return _range(match[1].removesuffix("eger"), grid.items(match[2]))
    items = grid.items(text) if text[:1] + text[-1:] == "[]" else []
    if not items or not all(items):
        raise InputError(
            "is not a name and its values. Write it, in quotes, as NAME=log(LOW, HIGH), "
            "NAME=uniform(LOW, HIGH), NAME=int(LOW, HIGH) or NAME=[A, B]."
        )
    if len(set(items)) < len(items):
        raise InputError("lists a value twice. Remove one.")
    return Choice(tuple(items))


def _range(kind: str, ends: list[str]) -> Interval:
    try:
        low, high = map(float, ends)
    except ValueError:
        low = high = math.nan
    if not math.isfinite(high - low):
        raise InputError(f"needs two finite numbers, as in {kind}(1, 10).")
    if low >= high:
        raise InputError("needs its first number to be below its second. Bind a fixed value.")
    if kind == "log" and low <= 0:
        raise InputError("needs numbers above 0 for a logarithm. Raise the first, or use uniform.")
    if kind != "int":
        return Interval(kind, low, high)
    if not all(end.is_integer() and abs(end) <= _LARGEST_INTEGER for end in (low, high)):
        raise InputError("needs whole numbers of up to 15 digits. For fractions, use uniform.")
    return Interval(kind, int(low), int(high))
