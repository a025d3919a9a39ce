"""Bindings as they are read, and the names of configurables as a user would type them."""

import inspect
from collections.abc import Mapping
from typing import Any, NamedTuple

import gin

from agents.errors import InputError
from agents.settings import Settings, annotations, gin_internals
from agents.settings.gin_internals import Target

_OWN_PACKAGES = ("agents.", "runners.")
EVALUATION_SCOPE = "eval"
MACRO, CONSTANT = _MACROS = ("gin.macro", "gin.constant")


class Binding(NamedTuple):
    """`owner` is the plain name of a built-in configurable, or the complete one of a user's.

    A macro has no `name`. `file` is None on the command line. A quiet binding was not typed as it
    stands, so it gets no notice if nothing uses it. `written_owner` is the owner as a suggestion
    should spell it, which translation leaves alone.
    """

    scope: str
    owner: str
    name: str
    value: Any
    file: str | None = None
    line: int = 0
    is_quiet: bool = False
    written_owner: str = ""

    @property
    def macro_name(self) -> str:
        return f"{self.scope}/{self.owner}".lstrip("/")

    @property
    def key(self) -> str:
        return f"{self.owner}.{self.name}"

    def mistake(self, message: str) -> InputError:
        return mistake_at(self.file, self.line, message)


def mistake_at(file: str | None, line: int, message: str) -> InputError:
    return InputError(f"{file}, line {line}: {message}" if file else f"In the bindings: {message}")


def is_registered(name: str) -> bool:
    return bool(gin_internals.CONFIGURABLES.matching_selectors(name))


def find_owner(name: str) -> str | None:
    """Returns the owner that a typed name stands for, if there is one."""
    registry = gin_internals.CONFIGURABLES
    matches: list[str] = registry.matching_selectors(name)
    if len(matches) > 1:
        raise InputError(f"{name!r} could be {' or '.join(matches)}. Write the longer name.")
    if not matches:
        # A saved config tells a built-in from a user's namesake by its file, which may have moved.
        namesakes = registry.matching_selectors(plain := name.rpartition(".")[2])
        is_built_in = [match.startswith(_OWN_PACKAGES) for match in namesakes]
        return plain if any(is_built_in) and not all(is_built_in) else None
    return registry[matches[0]].name if matches[0].startswith(_OWN_PACKAGES) else matches[0]


def selector_of(owner: str) -> str:
    """Returns gin's complete name for an owner, whatever a user's module has called its classes."""
    matches: list[str] = gin_internals.CONFIGURABLES.matching_selectors(owner)
    return next((match for match in matches if match.startswith(_OWN_PACKAGES)), matches[0])


def reference(owner: str, is_called: bool, scope: str = "") -> Any:
    name = gin_internals.CONFIGURABLES.minimal_selector(selector_of(owner))
    return gin.config.ConfigurableReference(f"{scope}/{name}".lstrip("/"), is_called)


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
