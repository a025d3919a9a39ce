"""The bindings that a run uses: the config that repeats it, and a notice of all others."""

import dataclasses
import itertools
import os
from collections.abc import Sequence
from typing import Any

import gin
import numpy as np

from agents.errors import InputError, notice, suggest
from agents.settings import Settings, annotations, gin_internals, inheritance
from agents.settings.gin_internals import Config
from agents.settings.inheritance import origin_of
from runners.gin_config import bindings, frozen
from runners.gin_config.bindings import CONSTANT, MACRO


def resolve(given: Config, player_names: Sequence[str] = (), is_traced: bool = True) -> Config:
    """Reports unused bindings, and returns those that repeat the run in any folder.

    `given` are values that Python code passed, and that gin therefore did not see.
    """
    config = {target: dict(values) for target, values in gin_internals.OPERATIVE_BINDINGS.items()}
    _add_referenced(config)
    _report_unused(config, player_names, is_traced)
    # The user's own code may call its configurables at any time.
    for target, values in [*given.items(), *_of_own_code().items()]:
        config.setdefault(target, {}).update(values)
    _add_referenced(config)
    _lift_common_values(config)
    # Left in, an inherited value would outrank a later binding without the scope.
    for (scope, selector), values in config.items():
        own = {name for source, name in inheritance.candidates((scope, selector)) if source[0]}
        outer = config.get(("", selector), {}) if scope else {}
        for name in [name for name in values if name in outer and name not in own]:
            if repr(values[name]) == repr(outer[name]):
                del values[name]
    # Flax copies modules outside their scope with every field given, which leaves empty entries.
    return {target: kept for target, kept in config.items() if kept}


def _of_own_code() -> Config:
    """Returns the bindings of the user's functions and classes, apart from checked settings."""

    def is_own(selector: str) -> bool:
        own = gin_internals.CONFIGURABLES[selector].wrapped
        return not (bindings.is_built_in(own.__module__) or Settings in getattr(own, "__mro__", ()))

    return {
        target: dict(own) for target, own in gin_internals.BINDINGS.items() if is_own(target[1])
    }


def _lift_common_values(config: Config) -> None:
    """Copies out of their scopes the values that all calls share, as a game's players do."""
    for selector in {selector for _, selector in config} - {MACRO, CONSTANT}:
        calls = [values for (_, other), values in config.items() if other == selector]
        if len(calls) > 1 and ("", selector) not in config:
            config["", selector] = {
                name: value
                for name, value in calls[0].items()
                if all(name in other and repr(other[name]) == repr(value) for other in calls)
                and not _reaches_others(config, selector, name)
            }


def _reaches_others(config: Config, selector: str, name: str) -> bool:
    """Returns whether a subclass that leaves this parameter unbound would inherit it."""
    return any(
        name not in values and selector in inheritance.lineage(other)
        for (_, other), values in config.items()
    )


def _add_referenced(config: Config) -> None:
    """Adds the configurables that are only called later."""
    pending = list(gin.config.iterate_references(config))
    while pending:
        if (target := pending.pop().config_key) not in config:
            config[target] = inheritance.values(target)
            pending.extend(gin.config.iterate_references(config[target]))


def _report_unused(config: Config, player_names: Sequence[str], is_traced: bool) -> None:
    """Refuses a scope that nothing enters, and gives one notice for all other unused bindings."""
    used, outranked = set(), {}
    for target in config:
        reaching = inheritance.candidates(target)
        winners = {name: (source, name) for source, name in reaching}
        for binding in reaching:
            _, name = binding
            winner = winners[name]
            # To be overridden by a later binding is to be expected, but not by an earlier one.
            if origin_of(*winner).order >= origin_of(*binding).order:
                used.add(binding)
            else:
                outranked[binding] = f" ({bindings.key(*winner)} outranks it)"
    of_own_code = _of_own_code()
    used |= {(own.config_key, "value") for own in gin.config.iterate_references(of_own_code)}
    if not is_traced:
        used |= {(target, name) for target, values in of_own_code.items() for name in values}

    entered = [
        *config,
        *(r.config_key for r in gin.config.iterate_references(gin_internals.BINDINGS)),
    ]
    paths = [scope.split("/") for scope, kind in entered if kind not in (MACRO, CONSTANT)]
    scopes = {"/".join(path[: depth + 1]) for path in paths for depth in range(len(path))}
    scopes |= {"", bindings.EVALUATION_SCOPE}
    unused, uncalled = [], []
    for target, values in gin_internals.BINDINGS.items():
        for name in values:
            if (binding := (target, name)) in used or origin_of(*binding).is_quiet:
                continue
            if target[1] == MACRO:
                unused.append(f"the macro {target[0]}")
            elif target[0] in scopes and binding not in outranked and target in of_own_code:
                uncalled.append(bindings.key(*binding))
            elif target[0] in scopes:
                unused.append(bindings.key(*binding) + outranked.get(binding, ""))
            else:
                cure = suggest(target[0], scopes - {""})
                if player_names:
                    cure += f"\nThe players are: {', '.join(player_names)}."
                raise InputError(
                    f"{bindings.key(*binding)} is bound in the scope {target[0]!r}, which nothing "
                    f"enters. {cure}"
                )
    if unused:
        notice(f"nothing in this run uses {', '.join(unused)}.")
    if uncalled:
        notice(f"nothing uses {', '.join(uncalled)}, unless your code does once it trains.")


def expressed(config: Config) -> frozen.FrozenConfig:
    writer, left_out = _Writer(config), {}
    for target, values in config.items():
        for name, value in values.items():
            if not gin_internals.is_literal(value) and not writer.replace(target, name, value):
                left_out[bindings.key(target, name)] = _label(value)
    return dataclasses.replace(frozen.freeze(writer.config), left_out=left_out)


class _Inexpressible(Exception):
    pass


class _Writer:
    def __init__(self, config: Config) -> None:
        self.config = {target: dict(values) for target, values in config.items()}

    def replace(self, target: gin_internals.Target, name: str, value: Any) -> bool:
        """Returns whether the value could be written. If not, nothing of it is."""
        before = dict(self.config)
        try:
            self.config[target][name] = self._express(name, value)
        except _Inexpressible:
            self.config = before
            del self.config[target][name]
            return False
        return True

    def _express(self, name: str, value: Any) -> Any:
        if isinstance(value, np.generic):
            value = value.item()
        if isinstance(value, os.PathLike):
            return os.fspath(value)
        if type(value) in (list, tuple):
            return type(value)(self._express(name, item) for item in value)
        if gin_internals.is_literal(value):
            return value
        if callable(value) and (known := gin_internals.find_configurable(value)):
            return bindings.reference(known.selector, is_called=False)
        known = gin_internals.registered_as(type(value))
        if not (known and dataclasses.is_dataclass(value)):
            raise _Inexpressible
        scope = self._free_scope(name, known.selector)
        self.config[scope, known.selector] = own = {}
        defaults = {field.name: field.default for field in dataclasses.fields(value)}
        for field in annotations(type(value)):
            part = getattr(value, field)
            if part is not defaults[field] or gin_internals.is_literal(part):
                own[field] = self._express(field, part)
        return bindings.reference(known.selector, is_called=True, scope=scope)

    def _free_scope(self, name: str, selector: str) -> str:
        """An object needs no scope unless its bindings would reach, or clash with, another's."""
        related = {
            scope
            for scope, other in self.config
            if selector in inheritance.lineage(other) or other in inheritance.lineage(selector)
        }
        if not related:
            return ""
        scopes = itertools.chain([name], (f"{name}_{n}" for n in itertools.count(2)))
        return next(scope for scope in scopes if scope not in related)


def _label(value: Any) -> str:
    if type(value) in (list, tuple):
        return f"[{', '.join(map(_label, value))}]"
    return " ".join(str(getattr(value, "__name__", type(value).__name__)).split())
