"""Finds the name that a mistyped one stands for. Whatever it suggests can be bound."""

import ast
import contextlib
from collections.abc import Collection

from agents.errors import nearest, shorten, suggest
from agents.settings import gin_internals, inheritance
from runners.gin_config import bindings
from runners.gin_config.bindings import Binding, is_registered, selector_of
from runners.gin_config.dopamine import vocabulary as dopamine


def for_reference(name: str) -> str:
    theirs = [*dopamine.REFERENCES, *dopamine.EPSILON_FUNCTIONS]
    match = nearest(name, _owners()) or nearest(name.rpartition(".")[2], theirs)
    return f"Did you mean {match}?" if match else ""


def for_owner(binding: Binding) -> str:
    """Returns a sentence for a binding whose owner does not exist."""
    owners = [*_owners(), *dopamine.OWNERS]
    plain = binding.owner.rpartition(".")[2]
    if owner := nearest(binding.owner, owners) or nearest(plain, owners):
        if accepts(owner, binding.name):
            return f"Did you mean {_key(binding, owner, binding.name)}?"
        if name := nearest(binding.name, _parameters(owner)):
            return f"Did you mean {_key(binding, owner, name)}?"
    return elsewhere(binding, binding.name)


def for_parameter(binding: Binding) -> str:
    """Returns the problem and its cure, for a binding whose owner does not take its parameter."""
    owner, name = binding.written_owner, binding.name
    cure = elsewhere(binding, name)
    if gin_internals.might_have_parameter(
        gin_internals.CONFIGURABLES[_selector(owner)].wrapped, name
    ):
        return f"{owner}.{name} is set by its caller, so it cannot be bound. {cure}".strip()
    if not cure and (match := nearest(name, _parameters(owner))):
        cure = f"Did you mean {_key(binding, owner, match)}{_assignment(binding)}?"
    return f"{owner} has no parameter {name!r}. {cure or suggest(name, _parameters(owner))}"


def elsewhere(binding: Binding, name: str) -> str:
    """Returns a sentence with the most general configurables that have this parameter, if any."""
    selectors = [own for own in _selectors() if name in bindings.parameters(own)]
    owners = [
        bindings.short_name(("", selector))
        for selector in selectors
        if not set(inheritance.lineage(selector)[:-1]) & set(selectors)
    ]
    owners.sort(key=lambda owner: owner not in ("DQNAgent", "Adam", "RMSProp"))
    keys = [_key(binding, owner, name) for owner in owners[:4]]
    return f"Did you mean {' or '.join(keys)}?" if keys else ""


def all_parameters() -> set[str]:
    return {name for selector in _selectors() for name in bindings.parameters(selector)}


def accepts(owner: str, name: str) -> bool:
    """Returns whether an owner, Dopamine's or ours, takes this parameter."""
    return name in dopamine.PARAMETERS.get(owner, ()) or bindings.can_bind(_selector(owner), name)


def _parameters(owner: str) -> Collection[str]:
    # Where both vocabularies have the owner, only our parameters are offered.
    theirs = () if is_registered(owner) else dopamine.PARAMETERS.get(owner, ())
    return [*bindings.parameters(_selector(owner)), *theirs]


def _selector(owner: str) -> str:
    return selector_of(owner if is_registered(owner) else dopamine.OWNERS[owner])


def _selectors() -> list[str]:
    return [own for own, _ in gin_internals.CONFIGURABLES.items() if not own.startswith("gin.")]


def _owners() -> list[str]:
    return [bindings.short_name(("", selector)) for selector in _selectors()]


def _key(binding: Binding, owner: str, name: str) -> str:
    return f"{binding.scope}/{owner}.{name}".lstrip("/")


def _assignment(binding: Binding) -> str:
    """Returns ' = value' for a short literal. Any other value may not print as it was typed."""
    text = repr(binding.value)
    with contextlib.suppress(SyntaxError, ValueError):
        if shorten(text) == text and ast.literal_eval(text) == binding.value:
            return f" = {text}"
    return ""
