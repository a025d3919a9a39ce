"""Lets a class's bindings reach its subclasses, and tracks which bindings were used."""

import contextlib
import inspect
from collections.abc import Iterator, Sequence
from typing import Any

import gin
from gin import config as gin_state

from agents.errors import InputError, suggest
from agents.settings import Settings, annotations
from runners.notices import notice

EVALUATION_SCOPE = "eval"
_MACROS = ("gin.macro", "gin.constant")

Target = tuple[str, str]  # A scope and a complete selector.

from_command_line: set[tuple[Target, str]] = set()
_recordings: list[set[Target]] = []


def _lineage(selector: str) -> list[str]:
    """Returns the selectors whose bindings reach this one, the most general first."""
    wrapped = gin_state._REGISTRY[selector].wrapped
    if not (isinstance(wrapped, type) and issubclass(wrapped, Settings)):
        return [selector]
    known = [gin_state._INVERSE_REGISTRY.get(base) for base in reversed(wrapped.__mro__[1:])]
    return [parent.selector for parent in known if parent] + [selector]


def _sources(scopes: Sequence[str], selector: str) -> Iterator[tuple[int, Target]]:
    for depth in range(len(scopes) + 1):
        for ancestor in _lineage(selector):
            yield depth, ("/".join(scopes[:depth]), ancestor)


def _get_bindings(
    selector: str, scope_components: Sequence[str] | None = None, inherit_scopes: bool = True
) -> dict[str, Any]:
    """Replaces gin's lookup. The deepest scope wins, then the command line, then the subclass."""
    scopes = scope_components or gin.current_scope()
    for recording in _recordings:
        recording.add(("/".join(scopes), selector))
    candidates = [
        ((depth, (target, name) in from_command_line), name, value)
        for depth, target in _sources(scopes, selector)
        if inherit_scopes or depth == len(scopes)
        for name, value in gin_state._CONFIG.get(target, {}).items()
    ]
    return {name: value for _, name, value in sorted(candidates, key=lambda entry: entry[0])}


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
    return f"{scope}/" * bool(scope) + str(gin_state._REGISTRY.minimal_selector(selector))


def parameters(selector: str) -> list[str]:
    """Returns the names that a configurable declares and lets gin bind."""
    configurable = gin_state._REGISTRY[selector]
    wrapped = configurable.wrapped
    if isinstance(wrapped, type) and issubclass(wrapped, Settings):
        names = list(annotations(wrapped))
    else:
        names = list(inspect.signature(wrapped).parameters)
    return [name for name in names if name not in (configurable.denylist or ())]


def reference_to(function: Any) -> str | None:
    """Returns the gin reference of a function, if it has one."""
    known = gin_state._inverse_lookup(function)
    return "@" + short_name(("", known.selector)) if known else None


def _operative() -> dict[Target, dict[str, Any]]:
    """Returns gin's operative config, with the configurables that are only called later."""
    config = {target: dict(values) for target, values in gin_state._OPERATIVE_CONFIG.items()}
    pending = list(gin_state.iterate_references(config))
    while pending:
        reference = pending.pop()
        if (target := reference.config_key) not in config:
            config[target] = _get_bindings(target[1], reference.scopes)
            pending.extend(gin_state.iterate_references(config[target]))
    return config


def operative_text() -> str:
    """Returns a gin file that repeats the run in whichever folder it is given."""
    config = _operative()
    for (_, selector), values in config.items():
        if selector.endswith("Runner"):
            values.pop("base_dir", None)
    # Flax copies modules outside their scope with every field given, which leaves empty entries.
    return str(gin_state._config_str({target: kept for target, kept in config.items() if kept}))


def literals(targets: set[Target]) -> dict[str, str]:
    """Returns what these configurables were called with, as gin keys and gin values."""
    return {
        short_name(target) + f".{name}" * (target[1] not in _MACROS): repr(value)
        for target in sorted(targets)
        for name, value in gin_state._OPERATIVE_CONFIG.get(target, {}).items()
        if gin_state._is_literally_representable(value)
    }


def report_unused() -> None:
    """Refuses a scope that nothing enters, and gives one notice for all other unused bindings."""
    reached = {
        source
        for scope, selector in _operative()
        for _, source in _sources(scope.split("/") if scope else [], selector)
    }
    scopes = {"", EVALUATION_SCOPE, *(scope for scope, kind in reached if kind not in _MACROS)}
    scopes |= {"/".join(ref.scopes) for ref in gin_state.iterate_references(gin_state._CONFIG)}
    unused = []
    for target, values in gin_state._CONFIG.items():
        scope, selector = target
        if target in reached:
            continue
        if selector in _MACROS:
            unused.append(f"{scope} (a macro, since it names no class)")
        elif scope in scopes:
            unused += [f"{short_name(target)}.{name}" for name in values]
        else:
            raise InputError(
                f"{short_name(target)}.{next(iter(values))} is bound in the scope {scope!r}, which "
                f"nothing enters. {suggest(scope, scopes - {''})}"
            )
    if unused:
        notice(f"nothing in this run uses {', '.join(unused)}.")
