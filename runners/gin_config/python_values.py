"""Turns bound values that came from Python into references, wherever gin can name them."""

import dataclasses
import itertools
import os
from typing import Any

import gin
import numpy as np

from agents.settings import annotations, gin_internals, inheritance
from agents.settings.gin_internals import Config
from runners.gin_config import bindings, frozen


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
            return self._reference("", known, is_called=False)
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
        return self._reference(scope, known, is_called=True)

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

    def _reference(self, scope: str, configurable: Any, is_called: bool) -> Any:
        name = bindings.short_name((scope, configurable.selector))
        return gin.config.ConfigurableReference(name, is_called)


def _label(value: Any) -> str:
    if type(value) in (list, tuple):
        return f"[{', '.join(map(_label, value))}]"
    return " ".join(str(getattr(value, "__name__", type(value).__name__)).split())
