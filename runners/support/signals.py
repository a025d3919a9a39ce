"""Puts off SIGINT, SIGTERM, SIGHUP and SIGUSR1 until the run can save."""

import contextlib
import functools
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import ClassVar

from runners.support import watchdog
from runners.support.errors import Aborted


class Signalled(Exception):
    """Unwinds to where the run can save."""


def stop_signals() -> list[int]:
    """Leaves out SIGHUP if it is ignored, as under `nohup`."""
    hangs_up = hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN
    return [*watchdog.ABORTING, *watchdog.OUT_OF_TIME, *([signal.SIGHUP] if hangs_up else [])]


@contextlib.contextmanager
def raised_through_native_code() -> Iterator[None]:
    """Raises what a signal's handler raised, where native code has made another error of it."""
    raised: list[BaseException] = []

    def handle(handler: Callable[..., object], *arguments: object) -> None:
        try:
            handler(*arguments)
        except BaseException as error:
            raised.append(error)
            raise

    with contextlib.ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            for number in stop_signals():
                if callable(handler := signal.getsignal(number)):
                    stack.callback(signal.signal, number, handler)
                    signal.signal(number, functools.partial(handle, handler))
        try:
            yield
        except Exception:
            if not raised:
                raise
            raise raised[0] from None


class Signals:
    # Off in a sweep's processes, which get a signal both from its sender and from the sweep.
    second_aborts: ClassVar[bool] = True

    def __init__(self) -> None:
        self.received: int | None = None
        self._since = 0.0

    @contextlib.contextmanager
    def deferred(self) -> Iterator[None]:
        """Only the main thread can handle signals, so in another this does nothing.

        A signal also counts for the block around this one, as when a sweep trains in its process.
        """
        with contextlib.ExitStack() as stack:
            if threading.current_thread() is threading.main_thread():
                outer = getattr(signal.getsignal(signal.SIGINT), "__self__", None)
                if isinstance(outer, Signals):
                    self._adopt(outer)
                    stack.callback(outer._adopt, self)
                for number in stop_signals():
                    stack.callback(signal.signal, number, signal.signal(number, self._note))
            yield

    def raise_if_received(self) -> None:
        if self.received is not None:
            raise Signalled

    def _adopt(self, other: "Signals") -> None:
        self.received, self._since = other.received, other._since

    def _note(self, number: int, frame: object) -> None:
        if self.received is None:
            self.received, self._since = number, time.monotonic()
            watchdog.acknowledge()
            name = signal.Signals(number).name
            # A stream raises this if the signal came in the middle of a write to it.
            with contextlib.suppress(RuntimeError):
                print(f"Got {name}: saving, then stopping. {watchdog.HINT}", file=sys.stderr)
        elif self.second_aborts and watchdog.aborts(number, time.monotonic() - self._since):
            raise Aborted(number)
