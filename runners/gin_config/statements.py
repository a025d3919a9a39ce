"""A binding between being read and being given to gin, and the names that it may use."""

from typing import Any, NamedTuple

import gin

from agents.errors import InputError
from agents.settings import gin_internals

_OWN_PACKAGES = ("agents.", "runners.")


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
