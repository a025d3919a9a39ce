"""Lets the runs of a process share traces and programs, if they differ only in traced numbers.

That holds only for built-in agents. A user's code may read a global that has changed since, and may
not accept an array for a number.
"""

import itertools
import json
import sys
import threading
import types
from collections.abc import Hashable, Iterable
from typing import Any

import jax
import numpy as np

from agents.agent import Agent
from agents.policy import description
from agents.settings import settings, traced
from runners.core.loop import Loop

_MOST_KEPT = 8
_TRACED_PACKAGES = ("agents.", "replay_memory.", "runners.core.", "runners.drivers.")
_OUR_PACKAGES = {"agents", "replay_memory", "runners", *sys.stdlib_module_names}
# An entry keeps its code alive, since the key has only the ids.
_lock, _loops = threading.Lock(), dict[Hashable, tuple[Loop, list[Any]]]()


@settings.recording_reads(False)
def shared(loop: Loop, *kind: Hashable) -> Loop:
    """Returns a twin of an earlier loop of this `kind`, if any. Call it before `loop` traces."""
    numbers = traced.numbers(loop.agent)
    blank = traced.with_numbers(loop.agent, dict.fromkeys(numbers, 0.0))
    if not (text := _built_in_description(blank)):
        return loop
    code = _code_in_use()
    platform = jax.default_backend(), jax.config.values["jax_enable_x64"]
    key = text, *loop.form, *kind, *platform, *map(id, code)
    if key not in _loops and any(map(_is_users, code)):
        return loop
    loop.numbers = jax.device_put({path: np.float32(own) for path, own in numbers.items()})
    with _lock:
        first, _ = _loops[key] = _loops.pop(key, (loop, code))
        if len(_loops) > _MOST_KEPT:
            del _loops[next(iter(_loops))]
    if loop.learns:
        for (_, part), (_, earlier) in zip(
            *map(traced.walk, (loop.agent, first.agent)), strict=True
        ):
            settings.share_reads(part, earlier)
    return first.for_agent(loop.agent, loop.numbers)


def forget() -> None:
    _loops.clear()
    jax.clear_caches()


def _built_in_description(agent: Agent) -> str | None:
    """That of a wrapper or a match would leave out what its files hold."""
    if agent is not agent.unwrapped:
        return None
    described = description.describe(agent)
    is_users = any("module" in part for part in description.objects_in(described))
    return None if is_users else json.dumps(described)


def _code_in_use() -> list[Any]:
    """Differs once a notebook has patched or reloaded any of it."""
    modules = [own for name, own in list(sys.modules.items()) if name.startswith(_TRACED_PACKAGES)]
    values = _members(modules)
    classes = dict.fromkeys(own for own in values if isinstance(own, type))
    values += _members(cls for cls in classes if cls.__module__.startswith(_TRACED_PACKAGES))
    # Autoreload replaces the code of a function that stays.
    return values + [own.__code__ for own in values if type(own) is types.FunctionType]


def _members(holders: Iterable[Any]) -> list[Any]:
    """Python adds special attributes as it runs, such as a record of warnings."""
    pairs = itertools.chain.from_iterable(vars(holder).items() for holder in holders)
    return [own for name, own in pairs if callable(own) or name[:2] != "__"]


def _is_users(code: Any) -> bool:
    if not isinstance(code, types.FunctionType):
        return False
    package = code.__globals__.get("__name__", "").partition(".")[0]
    return package not in _OUR_PACKAGES and "-packages" not in code.__code__.co_filename
