"""Puts off SIGINT and SIGTERM until the run can save."""

import contextlib
import signal
import threading
import time
from collections.abc import Iterator

# Wrappers such as `timeout` deliver one signal twice, so only a later repeat stops at once.
_GRACE_SECONDS = 5.0


class Signalled(Exception):
    """Unwinds to where the run can save."""


class Signals:
    def __init__(self) -> None:
        self.received: int | None = None
        self._since = 0.0

    @contextlib.contextmanager
    def deferred(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            if threading.current_thread() is threading.main_thread():
                for number in (signal.SIGINT, signal.SIGTERM):
                    stack.callback(signal.signal, number, signal.signal(number, self._note))
            yield

    def heed(self) -> None:
        if self.received is not None:
            raise Signalled

    def _note(self, number: int, frame: object) -> None:
        if self.received is None:
            self.received, self._since = number, time.monotonic()
        elif time.monotonic() - self._since > _GRACE_SECONDS:
            raise KeyboardInterrupt
