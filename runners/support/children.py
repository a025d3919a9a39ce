"""Child processes that answer calls, and that end with their parent even when a call hangs."""

import atexit
import contextlib
import ctypes
import multiprocessing
import os
import pickle
import select
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from multiprocessing import resource_tracker
from multiprocessing.connection import Connection
from typing import Any

from runners.support import machine, output
from runners.support.errors import Aborted
from runners.support.signals import stop_signals

Answer = Callable[[Any], Any]
# Runs in the child. What it enters on the stack is closed when the child ends.
Setup = Callable[[contextlib.ExitStack], Answer]

_SECONDS_TO_CLOSE, _SECONDS_WHEN_ABANDONED = 10, 3
_STARTING = threading.Lock()


class Child:
    """Takes one call at a time.

    Nothing is ever sent on its lifeline, which closes when the parent dies or abandons it. The
    child then breaks off its call, and has three seconds to close what it opened.
    """

    def __init__(self, setup: Setup, variables: Mapping[str, str]) -> None:
        """The child has these `variables` from its start, before it imports the user's script."""
        machine.open_file_limit()  # Each child takes a few of this process's files.
        # Forking a process that runs JAX can deadlock. A daemon could not start a simulator.
        context = multiprocessing.get_context("spawn")
        self.pipe, their_pipe = context.Pipe()
        their_lifeline, self._lifeline = context.Pipe(duplex=False)
        self.process = context.Process(target=_serve, args=(setup, their_pipe, their_lifeline))
        self._is_called = False
        with _environment_with(variables), _signals_blocked():
            self.process.start()
        their_pipe.close()
        their_lifeline.close()
        self._waits_for_answer = _waiting_for(self.pipe)
        atexit.register(self.close)

    def send(self, request: Any) -> None:
        self._is_called = True
        # If the process has ended, `receive` says so.
        with contextlib.suppress(ConnectionError):
            self.pipe.send_bytes(pickle.dumps(request))

    def is_ready(self, seconds: float = 0) -> bool:
        """Returns whether it has answered or ended. Its own children may keep the pipe open."""
        return self.pipe.poll(seconds) or not self.process.is_alive()

    def receive(self) -> Any:
        """Raises EOFError if the process has ended."""
        while not self._waits_for_answer(1):
            if not self.process.is_alive() and not self.pipe.poll():
                raise EOFError
        self._is_called = False
        try:
            return self.pipe.recv()
        except OSError:
            raise EOFError from None

    def hang_up(self) -> None:
        """Lets the process end, and abandons it if it is in the middle of a call."""
        if self._is_called and not self.pipe.closed and not self.is_ready():
            self._lifeline.close()
        self.pipe.close()

    def close(self) -> None:
        atexit.unregister(self.close)
        try:
            self.hang_up()
            if self.process.is_alive():
                is_abandoned = self._lifeline.closed
                self.process.join(_SECONDS_WHEN_ABANDONED if is_abandoned else _SECONDS_TO_CLOSE)
        finally:
            self.process.kill()
            self.process.join()
            self._lifeline.close()


def _waiting_for(pipe: Connection) -> Callable[[float], object]:
    """`pipe.poll` builds a selector at each call, which takes as long as a cheap step."""
    if sys.platform == "win32":
        return pipe.poll
    poller = select.poll()
    poller.register(pipe, select.POLLIN)
    return lambda seconds: pipe.closed or poller.poll(1_000 * seconds)


@contextlib.contextmanager
def _environment_with(variables: Mapping[str, str]) -> Iterator[None]:
    with _STARTING:
        before = {name: os.environ[name] for name in variables if name in os.environ}
        os.environ.update(variables)
        try:
            yield
        finally:
            for name in variables.keys() - before.keys():
                del os.environ[name]
            os.environ.update(before)


@contextlib.contextmanager
def _signals_blocked() -> Iterator[None]:
    """A child inherits the mask, so Ctrl-C cannot raise in it while it still imports."""
    if sys.platform == "win32":
        yield
        return
    before = signal.pthread_sigmask(signal.SIG_BLOCK, stop_signals())
    try:
        # The first child would start this helper, and that unblocks the signals.
        resource_tracker.ensure_running()
        signal.pthread_sigmask(signal.SIG_BLOCK, stop_signals())
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _serve(setup: Setup, pipe: Connection, lifeline: Connection) -> None:
    """Answers calls until the parent closes the pipe, or dies."""
    is_closing = False

    def break_off(number: int, frame: object) -> None:
        if not is_closing:
            raise Aborted(number)

    with output.forgiving(), contextlib.ExitStack() as opened, contextlib.suppress(Aborted):
        answer = setup(opened)
        try:
            if sys.platform != "win32":
                signal.signal(signal.SIGUSR2, break_off)
                signal.pthread_sigmask(signal.SIG_UNBLOCK, stop_signals())
            _end_with(lifeline)
            if lifeline.poll():  # The parent died while this process was starting.
                return
            while True:
                pipe.send_bytes(pickle.dumps(answer(pipe.recv())))
        except (EOFError, ConnectionError):
            pass
        finally:
            is_closing = True


def _end_with(lifeline: Connection) -> None:
    def wait() -> None:
        lifeline.poll(None)
        if sys.platform != "win32":
            signal.pthread_kill(main_thread, signal.SIGUSR2)
        time.sleep(_SECONDS_WHEN_ABANDONED)
        os._exit(1)

    if sys.platform == "linux":
        import fcntl

        # A hang that holds the GIL stops that thread, so the kernel also sends SIGQUIT when the
        # lifeline closes. Its handler is C's `alarm`, which takes the signal's number, 3, for
        # seconds, and the alarm ends the process. A parent-death signal would not do: it also
        # comes when only the thread that started this process ends.
        libc = ctypes.CDLL(None)
        libc.signal(signal.SIGQUIT, libc.alarm)
        fcntl.fcntl(lifeline, fcntl.F_SETOWN, os.getpid())
        fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGQUIT)
        fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)
    main_thread = threading.get_ident()
    threading.Thread(target=wait, daemon=True).start()
