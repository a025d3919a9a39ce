"""Carries a factory and gin's config to a worker process, and the bindings it used back.

The run's folder and its policy files record those bindings, as if the factory had run here.
"""

import dataclasses
import importlib
import pickle
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import cloudpickle
import gin

from agents.errors import InputError
from agents.settings import gin_internals, inheritance
from runners.environments.host import conventions
from runners.gin_config import bindings, frozen, parsing

_CURE = "Define it at the top level of a module, or bind Runner.worker_processes = False."


class WorkerConfig(NamedTuple):
    gin_config: frozen.FrozenConfig
    scope: list[str]
    factory: bytes | str  # A pickle, or a gin reference.
    importable: list[str] | None


class Call(NamedTuple):
    """A configurable that the factory called, with its arguments as gin values."""

    module: str
    scope: str
    selector: str
    arguments: dict[str, str]


def pack(factory: Callable[[], Any]) -> WorkerConfig:
    # The worker has imported less than this process, even of what is built in.
    own = gin_internals.find_configurable(factory)
    modules = bindings.modules_of(
        {**gin_internals.BINDINGS, **({("", own.selector): {}} if own else {})}
    )
    config = frozen.freeze()
    imports = (*config.imports, *sorted(modules & sys.modules.keys()))
    config = dataclasses.replace(config, imports=imports, objects={})
    try:
        sent = bindings.reference_to(factory) or cloudpickle.dumps(factory)
    except (TypeError, pickle.PicklingError) as error:
        raise InputError(
            f"Runner.create_environment_fn cannot be sent to a worker process ({error}). {_CURE}"
        ) from None
    allowed = parsing.importable.get()
    importable = None if allowed is None else [*allowed, *sys.modules]
    return WorkerConfig(config, gin.current_scope(), sent, importable)


def build_environment(config: WorkerConfig) -> tuple[Any, list[Call]]:
    """Calls the factory, in the worker."""
    # What a notebook defines is unknown here. That matters only if the factory is among it.
    config.gin_config.bind(skips_unknown=True)
    if isinstance(config.factory, bytes):
        factory = pickle.loads(config.factory)
    elif gin_internals.CONFIGURABLES.matching_selectors(config.factory[1:]):
        factory = gin.get_configurable(config.factory[1:])
    else:
        raise InputError(f"A worker process cannot import {config.factory}. {_CURE}")
    with (
        parsing.only_importing(config.importable),
        gin.config_scope(config.scope),
        inheritance.recording() as called,
    ):
        env = conventions.build(factory)
    return env, [
        _describe(target) for target in called if target in gin_internals.OPERATIVE_BINDINGS
    ]


def record(calls: list[Call]) -> None:
    """Enters a worker's calls in this process's operative config."""
    for module, scope, selector, arguments in calls:
        importlib.import_module(module)
        if selector not in gin_internals.CONFIGURABLES:
            continue
        for name, value in inheritance.look_up(selector, scope.split("/")).items():
            if not gin_internals.is_literal(value):
                raise InputError(
                    f"{bindings.short_name((scope, selector))}.{name} is bound to a Python object, "
                    "which a worker process cannot see. Bind a literal or an @reference."
                )
        values = {name: frozen.for_gin(frozen.parse(text)) for name, text in arguments.items()}
        gin_internals.OPERATIVE_BINDINGS.setdefault((scope, selector), {}).update(values)


def _describe(target: gin_internals.Target) -> Call:
    scope, selector = target
    arguments = {
        name: repr(value)
        for name, value in gin_internals.OPERATIVE_BINDINGS[target].items()
        if gin_internals.is_literal(value)
    }
    module = gin_internals.CONFIGURABLES[selector].wrapped.__module__
    # A worker imports the user's script under another name.
    module, selector = (name.replace("__mp_main__", "__main__") for name in (module, selector))
    return Call(module, scope, selector, arguments)
