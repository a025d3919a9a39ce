"""Names configurables and their parameters as a user would type them."""

import inspect
from collections.abc import Mapping
from typing import Any

import gin

from agents.settings import Settings, annotations, gin_internals
from agents.settings.gin_internals import Target
from runners.gin_config.statements import selector_of

EVALUATION_SCOPE = "eval"
MACRO, CONSTANT = _MACROS = ("gin.macro", "gin.constant")


def short_name(target: Target) -> str:
    scope, selector = target
    if selector in _MACROS:
        return scope
    name = str(gin_internals.CONFIGURABLES.minimal_selector(selector))
    return f"{scope}/{name}" if scope else name


def target_of(owner: str) -> Target:
    return "", selector_of(owner)


def key(target: Target, name: str) -> str:
    return short_name(target) if target[1] in _MACROS else f"{short_name(target)}.{name}"


def declared(selector: str) -> dict[str, Any]:
    """Returns the annotation of each parameter that a configurable takes by name."""
    wrapped = gin_internals.CONFIGURABLES[selector].wrapped
    if isinstance(wrapped, type) and issubclass(wrapped, Settings):
        return annotations(wrapped)
    return {
        name: own.annotation
        for name, own in inspect.signature(wrapped).parameters.items()
        if own.kind in (own.POSITIONAL_OR_KEYWORD, own.KEYWORD_ONLY)
    }


def parameters(selector: str) -> list[str]:
    """Returns the names that a configurable declares and lets gin bind."""
    configurable = gin_internals.CONFIGURABLES[selector]
    names = configurable.allowlist or declared(selector)
    return [name for name in names if name not in (configurable.denylist or ())]


def can_bind(selector: str, name: str) -> bool:
    """Unlike `parameters`, also counts the names that only `**kwargs` takes."""
    configurable = gin_internals.CONFIGURABLES[selector]
    return (
        gin_internals.might_have_parameter(configurable.wrapped, name)
        and name not in (configurable.denylist or ())
        and name in (configurable.allowlist or [name])
    )


def reference_to(function: Any) -> str | None:
    """Returns the gin reference of a function, if it has one."""
    known = gin_internals.find_configurable(function)
    return "@" + short_name(("", known.selector)) if known else None


def is_built_in(module: str) -> bool:
    return module.partition(".")[0] in ("agents", "runners", "gin", "gymnasium", "gymnax")


def modules_of(config: Mapping[Target, Any]) -> set[str]:
    """Returns those that define the configurables which a config binds or refers to."""
    known = [gin_internals.CONFIGURABLES[selector] for _, selector in config]
    known += [reference.configurable for reference in gin.config.iterate_references(config)]
    return {str(own.wrapped.__module__) for own in known}


def literals(targets: set[Target]) -> dict[str, str]:
    """Returns what these configurables were called with, as gin keys and gin values."""
    return {
        key(target, name): repr(value)
        for target in sorted(targets)
        for name, value in gin_internals.OPERATIVE_BINDINGS.get(target, {}).items()
        if gin_internals.is_literal(value)
    }
