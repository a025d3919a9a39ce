"""Carries a factory and gin's config to a worker process, and the bindings it used back.

The run's folder and its policy files record those bindings, as if the factory had run here.
"""

import importlib
import pickle
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import cloudpickle
import gin
from gin import config as gin_state

from agents.errors import InputError
from runners.environments.host import conventions
from runners.gin_config import bindings

_CURE = "Define it at the top level of a module, or bind Runner.worker_processes = False."


class WorkerConfig(NamedTuple):
    gin_text: str
    scope: list[str]
    factory: bytes | str  # A pickle, or a gin reference.


class Call(NamedTuple):
    """A configurable that the factory called, with its arguments as gin values."""

    module: str
    scope: str
    selector: str
    arguments: dict[str, str]


def pack(factory: Callable[[], Any]) -> WorkerConfig:
    # The user's Python code may have imported modules that no gin statement names.
    known = [gin_state._REGISTRY[selector] for _, selector in gin_state._CONFIG]
    known += [ref.configurable for ref in gin_state.iterate_references(gin_state._CONFIG)]
    if own := gin_state._inverse_lookup(factory):
        known.append(own)
    modules = sorted({configurable.wrapped.__module__ for configurable in known})
    imports = [f"import {name}\n" for name in modules if re.fullmatch(r"[A-Za-z_][\w.]*", name)]
    try:
        sent = bindings.reference_to(factory) or cloudpickle.dumps(factory)
    except (TypeError, pickle.PicklingError) as error:
        raise InputError(
            f"Runner.create_environment_fn cannot be sent to a worker process ({error}). {_CURE}"
        ) from None
    return WorkerConfig("".join(imports) + gin.config_str(), gin.current_scope(), sent)


def build_environment(config: WorkerConfig) -> tuple[Any, list[Call]]:
    """Calls the factory, in the worker."""
    # What a notebook defines is unknown here. That matters only if the factory is among it.
    gin.parse_config(config.gin_text, skip_unknown=True)
    if isinstance(config.factory, bytes):
        factory = pickle.loads(config.factory)
    elif gin_state._REGISTRY.matching_selectors(config.factory[1:]):
        factory = gin.get_configurable(config.factory[1:])
    else:
        raise InputError(f"A worker process cannot import {config.factory}. {_CURE}")
    with gin.config_scope(config.scope), bindings.recording() as called:
        env = conventions.build(factory)
    return env, [_describe(target) for target in called if target in gin_state._OPERATIVE_CONFIG]


def record(calls: list[Call]) -> None:
    """Enters a worker's calls in this process's operative config."""
    for module, scope, selector, arguments in calls:
        importlib.import_module(module)
        if selector not in gin_state._REGISTRY:
            continue
        for name, value in gin_state._get_bindings(selector, scope.split("/")).items():
            if not gin_state._is_literally_representable(value):
                raise InputError(
                    f"{bindings.short_name((scope, selector))}.{name} is bound to a Python object, "
                    "which a worker process cannot see. Bind a literal or an @reference."
                )
        values = {name: gin_state.parse_value(text) for name, text in arguments.items()}
        gin_state._OPERATIVE_CONFIG.setdefault((scope, selector), {}).update(values)


def _describe(target: bindings.Target) -> Call:
    scope, selector = target
    arguments = {
        name: repr(value)
        for name, value in gin_state._OPERATIVE_CONFIG[target].items()
        if gin_state._is_literally_representable(value)
    }
    module = gin_state._REGISTRY[selector].wrapped.__module__
    # A worker imports the user's script under another name.
    module, selector = (name.replace("__mp_main__", "__main__") for name in (module, selector))
    return Call(module, scope, selector, arguments)
