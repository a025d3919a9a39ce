"""The annotations of hyperparameters: their ranges, their limits, and when they may change."""

import dataclasses
import functools
import math
import typing
from collections.abc import Callable
from typing import Annotated, Any, TypeVar

T = TypeVar("T")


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


INT64 = Limit(2**63 - 1)
_FLOAT32 = Limit(3.4028235e38)

Count = Annotated[int, Range(lambda x: x >= 1, "of 1 or more"), INT64]
Natural = Annotated[int, Range(lambda x: x >= 0, "of 0 or more"), INT64]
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

FIXED = "cannot change when a run resumes"
Fixed = Annotated[T, FIXED]
TRACED = "may be an array in a sweep, so no Python `if` depends on its value"
Traced = Annotated[T, TRACED]
STATEFUL = "adds to a checkpoint, so cannot change to or from None when a run resumes"
Stateful = Annotated[T, STATEFUL]
BY_NAME = "is a function that only training calls, so a policy file holds just its name"
ByName = Annotated[T, BY_NAME]
_DROPPED = "is no setting of this subclass"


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


def no_setting(value: Any, in_old_files: bool = False) -> Any:
    """Declares that a subclass has no use for a setting of its parent, and gives it this value.

    A binding of it is refused, unless files of earlier releases may hold one.
    """
    return dataclasses.field(default=value, init=False, metadata={_DROPPED: in_old_files})


def dropped_settings(cls: Any) -> set[str]:
    """Returns the names of those that old files may hold."""
    fields = dataclasses.fields(cls) if dataclasses.is_dataclass(cls) else ()
    return {field.name for field in fields if field.metadata.get(_DROPPED)}


def is_fixed(cls: type, name: str) -> bool:
    return FIXED in getattr(annotations(cls).get(name), "__metadata__", ())


def is_stored_by_name(cls: type, name: str) -> bool:
    return BY_NAME in getattr(annotations(cls).get(name), "__metadata__", ())


def is_stateful(cls: type, name: str) -> bool:
    return STATEFUL in getattr(annotations(cls).get(name), "__metadata__", ())


def limit_of(annotation: Any) -> float:
    rules = getattr(annotation, "__metadata__", ())
    return min((rule.most for rule in rules if isinstance(rule, Limit)), default=math.inf)
