"""Lets a class's bindings reach its subclasses, and records which configurables are called."""

import contextlib
import inspect
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import gin
from gin import config as gin_state

from agents.settings import Settings, annotations

EVALUATION_SCOPE = "eval"
MACRO, CONSTANT = _MACROS = ("gin.macro", "gin.constant")

Target = tuple[str, str]  # A scope and a complete selector.


class Origin(NamedTuple):
    order: float = float("inf")
    is_on_command_line: bool = False
    is_quiet: bool = False


origins: dict[tuple[Target, str], Origin] = {}
_recordings: list[set[Target]] = []


def lineage(selector: str) -> list[str]:
    """Returns the selectors whose bindings reach this one, the most general first."""
    wrapped = gin_state._REGISTRY[selector].wrapped
    if not (isinstance(wrapped, type) and issubclass(wrapped, Settings)):
        return [selector]
    known = [gin_state._INVERSE_REGISTRY.get(base) for base in reversed(wrapped.__mro__[1:])]
    return [parent.selector for parent in known if parent] + [selector]


def candidates(target: Target, inherit_scopes: bool = True) -> list[tuple[Target, str]]:
    """Returns the bindings that reach a call, the weakest first.

    The deepest scope wins, then the command line, then the subclass.
    """
    scopes = target[0].split("/") if target[0] else []
    found = []
    for depth in range(0 if inherit_scopes else len(scopes), len(scopes) + 1):
        sources = [("/".join(scopes[:depth]), ancestor) for ancestor in lineage(target[1])]
        keys = [(source, name) for source in sources for name in gin_state._CONFIG.get(source, ())]
        found += sorted(keys, key=lambda key: origins.get(key, Origin()).is_on_command_line)
    return found


def values(target: Target, inherit_scopes: bool = True) -> dict[str, Any]:
    found = candidates(target, inherit_scopes)
    return {name: gin_state._CONFIG[source][name] for source, name in found}


def _get_bindings(
    selector: str, scope_components: Sequence[str] | None = None, inherit_scopes: bool = True
) -> dict[str, Any]:
    target = "/".join(scope_components or gin.current_scope()), selector
    for recording in _recordings:
        recording.add(target)
    return values(target, inherit_scopes)


# Gin has no hook for this. Going through its lookup keeps the operative config right.
gin_state._get_bindings = _get_bindings


@contextlib.contextmanager
def recording() -> Iterator[set[Target]]:
    """Collects the configurables that are called, each with its scope."""
    _recordings.append(called := set[Target]())
    try:
        yield called
    finally:
        _recordings.pop()


def short_name(target: Target) -> str:
    scope, selector = target
    if selector in _MACROS:
        return scope
    name = str(gin_state._REGISTRY.minimal_selector(selector))
    return f"{scope}/{name}" if scope else name


def key(target: Target, name: str) -> str:
    return short_name(target) if target[1] in _MACROS else f"{short_name(target)}.{name}"


def declared(selector: str) -> dict[str, Any]:
    """Returns the annotation of each parameter that a configurable takes by name."""
    wrapped = gin_state._REGISTRY[selector].wrapped
    if isinstance(wrapped, type) and issubclass(wrapped, Settings):
        return annotations(wrapped)
    return {
        name: own.annotation
        for name, own in inspect.signature(wrapped).parameters.items()
        if own.kind in (own.POSITIONAL_OR_KEYWORD, own.KEYWORD_ONLY)
    }


def parameters(selector: str) -> list[str]:
    """Returns the names that a configurable declares and lets gin bind."""
    configurable = gin_state._REGISTRY[selector]
    names = configurable.allowlist or declared(selector)
    return [name for name in names if name not in (configurable.denylist or ())]


def can_bind(selector: str, name: str) -> bool:
    """Unlike `parameters`, also counts the names that only `**kwargs` takes."""
    configurable = gin_state._REGISTRY[selector]
    return (
        gin_state._might_have_parameter(configurable.wrapped, name)
        and name not in (configurable.denylist or ())
        and name in (configurable.allowlist or [name])
    )


def reference_to(function: Any) -> str | None:
    """Returns the gin reference of a function, if it has one."""
    known = gin_state._inverse_lookup(function)
    return "@" + short_name(("", known.selector)) if known else None


def literals(targets: set[Target]) -> dict[str, str]:
    """Returns what these configurables were called with, as gin keys and gin values."""
    return {
        key(target, name): repr(value)
        for target in sorted(targets)
        for name, value in gin_state._OPERATIVE_CONFIG.get(target, {}).items()
        if gin_state._is_literally_representable(value)
    }
