"""Frozen, gin-configurable hyperparameters, checked against their type annotations."""

from agents.settings import gin_internals, inheritance
from agents.settings.conversion import check_limits, describe_type, hashable, normalise
from agents.settings.fields import (
    MOST_LAYERS,
    Count,
    Count32,
    Fixed,
    Fraction,
    Limit,
    Multiplier,
    Natural,
    NonNegative,
    Positive,
    Range,
    Real,
    Seed,
    Size,
    Stateful,
    Traced,
    Widths,
    annotations,
    is_fixed,
    is_stateful,
)
from agents.settings.settings import Settings, checked, configurable, is_traced, with_defaults

__all__ = [
    "MOST_LAYERS",
    "Count",
    "Count32",
    "Fixed",
    "Fraction",
    "Limit",
    "Multiplier",
    "Natural",
    "NonNegative",
    "Positive",
    "Range",
    "Real",
    "Seed",
    "Settings",
    "Size",
    "Stateful",
    "Traced",
    "Widths",
    "annotations",
    "check_limits",
    "checked",
    "configurable",
    "describe_type",
    "hashable",
    "is_fixed",
    "is_stateful",
    "is_traced",
    "normalise",
    "with_defaults",
]

gin_internals.look_up_bindings_with(inheritance.look_up)
