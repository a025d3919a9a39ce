"""Finds the mistakes in bindings that show before anything is built."""

from collections.abc import Sequence
from typing import Any

import gin

from agents.agent import Agent
from agents.errors import InputError, suggest
from agents.settings import Settings, check_limits, gin_internals, inheritance
from agents.settings.gin_internals import Target
from runners.gin_config import bindings, limits, suggestions
from runners.gin_config.bindings import Binding


def check_values(read: Sequence[Binding]) -> None:
    """Checks the macros, references and limits, once gin has all of these bindings."""
    defined = {binding.macro_name for binding in read if not binding.name}
    used = {ref.config_key[0] for ref in gin.config.iterate_references([b.value for b in read])}
    strays = [b for b in read if not b.name and b.file is None and b.macro_name not in used]
    parameters = suggestions.all_parameters() if strays else set()
    for binding in strays:
        if binding.owner in parameters:
            cure = suggestions.elsewhere(binding, binding.owner)
            raise binding.mistake(f"{binding.owner} needs its class in front. {cure}")
    for target, values in list(gin_internals.BINDINGS.items()):
        for name, value in values.items():
            for reference in gin.config.iterate_references(value):
                macro, kind = reference.config_key
                if kind == bindings.MACRO and macro not in defined:
                    cure = suggest(macro, defined) if defined else f"Bind it: {macro} = ..."
                    raise InputError(f"The macro %{macro} is never given a value. {cure}")
                if (macro, kind) == ("gin.REQUIRED", bindings.CONSTANT):
                    key = bindings.key(target, name)
                    raise InputError(f"{key} is %gin.REQUIRED. Bind it to a value.")
    _check_expansion()


def _check_expansion() -> None:
    """Refuses cycles, expansions that are too deep or too large, and numbers past their limits."""
    expansion = _Expansion()
    for target in list(gin_internals.BINDINGS):
        declared = bindings.declared(target[1])
        for name, value in expansion.values(target, depth=0).items():
            check_limits(bindings.key(target, name), declared.get(name), value)


class _Expansion:
    """Follows macros and references as gin will, but builds nothing.

    It counts over a whole config, since many small expansions cost as much as one large one.
    """

    def __init__(self) -> None:
        self._path: list[Target] = []
        self._references = self._characters = 0

    def values(self, target: Target, depth: int) -> dict[str, Any]:
        """Returns the values that reach a call, with each macro replaced by its own."""
        if target in self._path:
            cycle = [*self._path[self._path.index(target) :], target]
            raise InputError(
                f"These bindings need themselves: {' -> '.join(map(bindings.short_name, cycle))}. "
                "Change one, or give the inner reference a scope of its own."
            )
        self._path.append(target)
        found = {name: self._expand(own, depth) for name, own in inheritance.values(target).items()}
        self._path.pop()
        return found

    def _expand(self, value: Any, depth: int) -> Any:
        # The shortest item is a digit and a comma.
        self._characters += 2 + (len(value) if isinstance(value, str | bytes) else 0)
        if self._characters > limits.MOST_CHARACTERS:
            raise self._refusal("too much text", f"{limits.MOST_CHARACTERS:,} characters in all")
        if depth > limits.DEEPEST_NESTING:
            raise self._refusal("too deep a nesting", f"{limits.DEEPEST_NESTING} levels")
        if isinstance(value, list | tuple):
            return [self._expand(item, depth + 1) for item in value]
        if isinstance(value, dict):
            for item in (*value, *value.values()):
                self._expand(item, depth + 1)
        if isinstance(value, gin.config.ConfigurableReference) and _is_built(value):
            return self._follow(value, depth + 1)
        return value

    def _follow(self, reference: Any, depth: int) -> Any:
        self._references += 1
        if self._references > limits.MOST_REFERENCES:
            raise self._refusal("too many of them", f"{limits.MOST_REFERENCES:,} in all")
        scope, selector = reference.config_key
        if selector == bindings.CONSTANT:
            return gin_internals.CONSTANTS.get(scope)
        outer_scope, _ = self._path[-1]
        values = self.values((scope or outer_scope, selector), depth)
        return values.get("value") if selector == bindings.MACRO else reference

    def _refusal(self, problem: str, limit: str) -> InputError:
        return InputError(
            f"The macros and references in {bindings.short_name(self._path[0])} lead to {problem}. "
            f"The limit is {limit}."
        )


def _is_built(reference: Any) -> bool:
    """A field builds a class such as `@Adam` even if the reference has no parentheses."""
    wrapped = reference.configurable.wrapped
    is_settings = isinstance(wrapped, type) and issubclass(wrapped, Settings)
    return reference.evaluate or (is_settings and not issubclass(wrapped, Agent))
