"""How the processes of one run talk: process 0 decides, and asks the others to do their part.

Messages are JSON, and go through the key-value store of JAX's coordinator. So a process may wait
for one as long as it has to, where a collective operation would time out.
"""

import collections
import contextlib
import contextvars
import json
import re
import signal
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax

from agents.errors import InputError, shorten
from agents.policy.tensor_file import DamagedFileError
from runners.support.errors import Interrupted, RunError, WriteError, interruption

# Between two waits, Python can handle a signal.
_WAIT_MILLISECONDS = 250
_ERRORS = {own.__name__: own for own in (DamagedFileError, InputError, WriteError, RunError)}
# JAX raises XLA's errors under several classes.
_XLA_STATUS = re.compile(r"[A-Z_]+: ")
_Message = dict[str, Any]


class Hosts:
    """By default there is one process, which has nobody to ask.

    Attributes:
        is_in_step: False once another process may be stuck, waiting for this one's device.
    """

    def __init__(self, index: int = 0, count: int = 1, store: Any = None) -> None:
        self.index, self.count, self._store = index, count, store
        self.is_in_step = True
        self._partners = [0] if index else list(range(1, count))
        self._sent, self._received = collections.Counter[int](), collections.Counter[int]()
        self._have_left = set[int]()

    @contextlib.contextmanager
    def asking(self, request: str, *arguments: Any) -> Iterator[list[Any]]:
        """The others do this while process 0 does the block. Their answers then fill the list.

        One that raises is not there for a collective. So what can fail in one process alone, as a
        read of a file can, must not precede a collective in the same request.
        """
        answers: list[Any] = []
        if not self._partners:
            yield answers
            return
        if not self.is_in_step or self._have_left:
            raise RunError("The run's other processes have gone.")
        self._send({"value": [request, *arguments], "asks": True})
        with self._keeping_in_step():
            try:
                yield answers
            except (InputError, RunError):
                self._receive()
                raise
            replies = self._receive()
        answers += self._values(replies)

    def serve(self, requests: Mapping[str, Callable[..., Any]]) -> None:
        """Does what process 0 asks, until that one leaves."""
        with self._keeping_in_step():
            while asked := self._values(self._receive())[0]:
                request, *arguments = asked
                try:
                    reply = {"value": requests[request](*arguments)}
                except (InputError, RunError) as error:
                    reply = _as_message(error)
                self._send(reply)

    def of_first(self, value: Any) -> Any:
        """All call it, and get the value that process 0 has given."""
        if self.index:
            return self._values(self._receive())[0]
        self._send({"value": value})
        return value

    def check(self, facts: Any, check_one: Callable[[int, Any], None]) -> None:
        """All call it. Process 0 checks each other's facts, and none goes on unless all pass."""
        if self.index:
            self._send({"value": facts})
        else:
            for index, own in zip(self._partners, self._values(self._receive()), strict=True):
                check_one(index, own)
        self.of_first(None)

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        """The run that is built in the block is theirs. Each learns how the others have left it."""
        self._have_left.clear()
        try:
            with for_new_runs(self):
                yield
        except BaseException as error:
            self._leave(_as_message(error))
            raise
        self._leave({"value": None})

    @contextlib.contextmanager
    def seeming_alone(self) -> Iterator[None]:
        """MJX, for one, puts its model on `jax.devices()[0]`, which only process 0 can reach."""
        with contextlib.ExitStack() as undo:
            if self.index:
                undo.callback(setattr, jax, "devices", jax.devices)
                jax.devices = lambda backend=None: jax.local_devices(backend=backend)
            yield

    def _leave(self, message: _Message) -> None:
        """Process 0 holds the store, so it stays until all have read from it."""
        try:
            self._send({**message, "leaves": True})
            while self.is_in_step and len(self._have_left) < len(self._partners):
                if any("asks" in own for own in self._receive().values()):
                    self.is_in_step = False
        except (jax.errors.JaxRuntimeError, KeyboardInterrupt):
            self.is_in_step = False

    @contextlib.contextmanager
    def _keeping_in_step(self) -> Iterator[None]:
        try:
            yield
        except (InputError, RunError):
            raise
        except BaseException as error:
            if self._have_left and isinstance(error, Interrupted):
                raise
            self.is_in_step = False
            if not (isinstance(error, Exception) and _XLA_STATUS.match(str(error))):
                raise
            self._values(self._last_words())
            raise RunError(
                f"The devices' work failed, as it does when another process has ended: "
                f"{shorten(str(error))}\nThe last checkpoint stays, and the same commands resume."
            ) from None

    def _last_words(self) -> dict[int, _Message]:
        """Returns what the others have sent to process 0, without waiting for more."""
        messages = {}
        for other in () if self.index else self._partners:
            with contextlib.suppress(jax.errors.JaxRuntimeError):
                key = _key(other, self.index, self._received[other])
                messages[other] = json.loads(self._store.key_value_try_get(key))
        return messages

    def _send(self, message: _Message) -> None:
        text = json.dumps({**message, "is_in_step": self.is_in_step})
        for other in self._partners:
            self._store.key_value_set(_key(self.index, other, self._sent[other]), text)
            self._sent[other] += 1

    def _receive(self) -> dict[int, _Message]:
        """Returns the next message of each partner that is still there."""
        messages = {}
        for other in (own for own in self._partners if own not in self._have_left):
            key = _key(other, self.index, self._received[other])
            messages[other] = message = json.loads(self._wait_for(key))
            self._received[other] += 1
            self._store.key_value_delete(key)
            self._have_left |= {other} if "leaves" in message else set()
            if not message["is_in_step"]:
                self.is_in_step = False
                break
        return messages

    def _wait_for(self, key: str) -> str:
        """If the sender has died, JAX ends this process."""
        while True:
            try:
                return str(self._store.blocking_key_value_get(key, _WAIT_MILLISECONDS))
            except jax.errors.JaxRuntimeError as error:
                if not str(error).startswith("DEADLINE_EXCEEDED"):
                    raise

    def _values(self, messages: Mapping[int, _Message]) -> list[Any]:
        for sender, message in messages.items():
            if "stopped_by" in message:
                raise interruption(message["stopped_by"], message["env_steps"])
            if "error" in message:
                raise _ERRORS[message["error"]](f"In process {sender}: {message['text']}")
        return [message["value"] for message in messages.values()]


ALONE = Hosts()
_of_new_runs = contextvars.ContextVar("hosts", default=ALONE)


def of_new_runs() -> Hosts:
    return _of_new_runs.get()


@contextlib.contextmanager
def for_new_runs(hosts: Hosts) -> Iterator[None]:
    token = _of_new_runs.set(hosts)
    try:
        yield
    finally:
        _of_new_runs.reset(token)


def _key(sender: int, receiver: int, number: int) -> str:
    return f"levodopa/{sender}/{receiver}/{number}"


def _as_message(error: BaseException) -> _Message:
    if isinstance(error, Interrupted):
        return {"stopped_by": error.signal_number, "env_steps": error.env_steps}
    if type(error) is KeyboardInterrupt:
        return {"stopped_by": signal.SIGINT, "env_steps": None}
    for name, kind in _ERRORS.items():
        if isinstance(error, kind):
            return {"error": name, "text": error.message}
    return {"error": RunError.__name__, "text": f"{type(error).__name__}: {error}"}
