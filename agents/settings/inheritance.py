"""Lets a class's bindings reach its subclasses, as `DQNAgent.gamma` reaches Rainbow.

It holds however the bindings were loaded. It can also record which configurables are called.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import gin

from agents.settings import gin_internals
from agents.settings.gin_internals import BINDINGS, CONFIGURABLES, Target, store
from agents.settings.settings import Settings


class Origin(NamedTuple):
    """Where a binding was written. The default is one that went to gin directly."""

    order: float = float("inf")
    is_on_command_line: bool = False
    is_quiet: bool = False
    is_preset: bool = False


class _Noted(NamedTuple):
    origin: Origin
    siblings: dict[str, Any]
    value: Any


def bind(target: Target, name: str, value: Any, origin: Origin) -> None:
    BINDINGS.setdefault(target, {})[name] = value
    store().origins[target, name] = _Noted(origin, BINDINGS[target], value)


def origin_of(target: Target, name: str) -> Origin:
    """A note lapses once gin's config is cleared, or the parameter is bound to another value."""
    noted = store().origins.get((target, name))
    if noted and noted.siblings is BINDINGS.get(target) and BINDINGS[target][name] is noted.value:
        return noted.origin
    return Origin()


def lineage(selector: str) -> list[str]:
    """Returns the selectors whose bindings reach this one, the most general first."""
    wrapped = CONFIGURABLES[selector].wrapped
    if not (isinstance(wrapped, type) and issubclass(wrapped, Settings)):
        return [selector]
    known = [gin_internals.registered_as(base) for base in reversed(wrapped.__mro__[1:])]
    return [parent.selector for parent in known if parent] + [selector]


def candidates(target: Target, inherit_scopes: bool = True) -> list[tuple[Target, str]]:
    """Returns the bindings that reach a call, the weakest first.

    The deepest scope wins, then the command line, then the subclass.
    """
    scope, selector = target
    scopes = scope.split("/") if scope else []
    found = []
    for depth in range(0 if inherit_scopes else len(scopes), len(scopes) + 1):
        sources = [("/".join(scopes[:depth]), ancestor) for ancestor in lineage(selector)]
        keys = [(source, name) for source in sources for name in BINDINGS.get(source, ())]
        found += sorted(keys, key=lambda key: origin_of(*key).is_on_command_line)
    return found


def values(target: Target, inherit_scopes: bool = True) -> dict[str, Any]:
    return {name: BINDINGS[source][name] for source, name in candidates(target, inherit_scopes)}


def look_up(
    selector: str, scope_components: Sequence[str] | None = None, inherit_scopes: bool = True
) -> dict[str, Any]:
    """Returns the arguments of a call. Gin asks this, which keeps its operative config right."""
    target = "/".join(scope_components or gin.current_scope()), selector
    for called in store().recordings:
        called.add(target)
    return values(target, inherit_scopes)


@contextlib.contextmanager
def recording() -> Iterator[set[Target]]:
    """Collects the configurables that are called, each with its scope."""
    store().recordings.append(called := set[Target]())
    try:
        yield called
    finally:
        store().recordings.pop()
