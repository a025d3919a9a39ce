"""Starts the members of an AsyncVectorEnv as new processes, since a fork of JAX can deadlock.

Gymnasium forks unless it is told otherwise, and it has no way to look inside a member. So while a
factory runs, the vector's constructor is replaced by one that sees to both.
"""

import contextlib
import functools
import inspect
import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from gymnasium.vector import AsyncVectorEnv

from agents.errors import InputError
from agents.settings import gin_internals
from runners.environments.host import workers
from runners.environments.host.vector_view import ASK, SPEC

_CALLS = "levodopa_calls"
_lock, _factories = threading.Lock(), list[None]()  # An entry for each that runs, in any thread.
_construct = AsyncVectorEnv.__init__


@contextlib.contextmanager
def in_place_of_forking() -> Iterator[None]:
    with _lock:
        _factories.append(None)
        AsyncVectorEnv.__init__ = _spawn  # type: ignore[method-assign]
    try:
        yield
    finally:
        with _lock:
            _factories.pop()
            if not _factories:
                AsyncVectorEnv.__init__ = _construct  # type: ignore[method-assign]


@functools.wraps(_construct)
def _spawn(self: AsyncVectorEnv, *arguments: Any, **keywords: Any) -> None:
    given = inspect.signature(_construct).bind(self, *arguments, **keywords).arguments
    if given.get("context") == "fork":
        raise InputError(
            "The factory's AsyncVectorEnv has context='fork', but a fork of a process that runs "
            "JAX can deadlock. Leave the context out, or use a SyncVectorEnv."
        )
    given["context"] = given.get("context") or "spawn"
    members = given["env_fns"] = [_Member(own, i) for i, own in enumerate(given["env_fns"])]
    # Without it, a member that was reset after its episode resets again at its next step.
    given["shared_memory"] = True
    try:
        _construct(**given)
    except (EOFError, ConnectionError):
        raise InputError(
            "A process of the factory's AsyncVectorEnv ended as it started, and printed any error "
            "above. Each one imports your script again, so start the run under `if __name__ == "
            "'__main__':`. If a member cannot be built in a new process, use a SyncVectorEnv."
        ) from None
    workers.record_calls(self.call(_CALLS)[0])
    # A member could not send back a spec that holds a notebook's class, or a lambda.
    setattr(self, SPEC, members[0].spec)


class _Member:
    """Builds a member here as it is, and in a new process with what a fork would have inherited."""

    def __init__(self, make: Callable[[], Any], index: int) -> None:
        self._make, self._index = make, index

    def __call__(self) -> Any:
        env = self._make()
        self.spec = env.spec
        return env

    def __reduce__(self) -> tuple[Any, ...]:
        try:
            config = workers.config_for(self._make)
        except InputError:
            raise InputError(
                "A member of the factory's AsyncVectorEnv cannot be sent to a new process. Make "
                "it with a function at the top level of a module, or use a SyncVectorEnv."
            ) from None
        return functools.partial, (_open_member, config, self._index)


def _open_member(config: workers.WorkerConfig, index: int) -> Any:
    # Ctrl-C must leave the members alive for the final save.
    signal.signal(signal.SIGINT, lambda *_: None)
    # A member that uses JAX must not claim the learner's device.
    jax.config.update("jax_platforms", "cpu")
    # Starting this process ran the top level of the user's script, which may load a config.
    gin_internals.store().clear()
    env, calls = workers.build_environment(config)

    def answer(function: Callable[..., Any], arguments: Sequence[tuple[Any, ...]]) -> Any:
        return function(env, *arguments[index])

    vars(env).update({ASK: answer, _CALLS: calls})
    return env
