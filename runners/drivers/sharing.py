"""Lets the runs of a process share traces and programs, if they differ only in traced numbers.

That holds only for built-in agents. A user's code may read a global that has changed since, and may
not accept an array for a number.
"""

import json
import sys
import threading
from collections.abc import Hashable
from typing import Any

import jax
import numpy as np

from agents.agent import Agent
from agents.policy import description
from agents.settings import settings, traced
from runners.core.loop import Loop

_MOST_KEPT = 8
_TRACED_PACKAGES = ("agents.", "replay_memory.", "runners.core.", "runners.drivers.")
# An entry keeps its code alive, since the key has only the ids.
_lock, _loops = threading.Lock(), dict[Hashable, tuple[Loop, list[Any]]]()


@settings.recording_reads(False)
def shared(loop: Loop, *kind: Hashable) -> Loop:
    """Returns a twin of an earlier loop of this `kind`, if any. Call it before `loop` traces."""
    numbers = traced.numbers(loop.agent)
    blank = traced.with_numbers(loop.agent, dict.fromkeys(numbers, 0.0))
    if not (text := _built_in_description(blank)):
        return loop
    loop.numbers = jax.device_put({path: np.float32(own) for path, own in numbers.items()})
    code, platform = _code_in_use(), (jax.default_backend(), jax.config.values["jax_enable_x64"])
    key = text, *loop.form, *kind, *platform, *map(id, code)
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
    """A wrapper's also leaves out what its files hold."""
    described = description.describe(agent)
    is_users = any("module" in part for part in description.objects_in(described))
    return None if is_users or agent is not agent.unwrapped else json.dumps(described)


def _code_in_use() -> list[Any]:
    """Differs once a notebook has patched or reloaded any of it."""
    modules = [own for name, own in list(sys.modules.items()) if name.startswith(_TRACED_PACKAGES)]
    values = [value for module in modules for value in vars(module).values()]
    classes = {value: None for value in values if isinstance(value, type)}
    values += [value for cls in classes for value in vars(cls).values()]
    return [getattr(own, "__code__", own) for own in values if callable(own)]
