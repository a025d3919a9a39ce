"""A small process that answers Ctrl-C for a command that is stuck in native code.

Python runs a signal's handler only between its own instructions, but it writes the signal's number
to the wakeup file at once. The watchdog reads that file. It runs as a script, on the standard
library alone.
"""

import contextlib
import os
import select
import signal
import subprocess
import sys
import time
from collections.abc import Iterator

ABORTING = (signal.SIGINT, signal.SIGTERM)
OUT_OF_TIME = (signal.SIGUSR1,) if hasattr(signal, "SIGUSR1") else ()
HINT = "A second Ctrl-C or SIGTERM stops without saving."
# Wrappers such as `timeout` deliver one signal twice, so only a later repeat counts.
_REPEAT_SECONDS = 0.5
_SECONDS_TO_ACKNOWLEDGE, _SECONDS_TO_ABORT = 0.5, 8.0
_ACKNOWLEDGED = 0
_SHOW_CURSOR = "\x1b[?25h"

_pipes: list[int] = []  # To the watchdog, while there is one.


def aborts(number: int, seconds_since_first: float) -> bool:
    """A lost terminal sends SIGHUP more than once, so that signal never does."""
    return number in ABORTING and seconds_since_first > _REPEAT_SECONDS


@contextlib.contextmanager
def watching() -> Iterator[None]:
    """After a KeyboardInterrupt the watchdog stays, since closing an environment can hang too."""
    if os.name != "posix":
        yield
        return
    theirs, ours = os.pipe()
    script = [sys.executable, "-I", "-S", __file__, str(os.getpid())]
    process = subprocess.Popen(
        script, stdin=theirs, stdout=subprocess.DEVNULL, start_new_session=True
    )
    os.close(theirs)
    os.set_blocking(ours, False)
    _pipes.append(ours)
    signal.set_wakeup_fd(ours, warn_on_full_buffer=False)
    # Otherwise a signal to a forked child would count against this process.
    os.register_at_fork(after_in_child=_disconnect)
    try:
        yield
    finally:
        if isinstance(sys.exception(), KeyboardInterrupt):
            acknowledge()
        else:
            _disconnect()
            process.kill()
            process.wait()


def acknowledge() -> None:
    """Tells the watchdog that the user has had an answer."""
    for pipe in _pipes:
        with contextlib.suppress(OSError):
            os.write(pipe, bytes([_ACKNOWLEDGED]))


def _disconnect() -> None:
    while _pipes:
        signal.set_wakeup_fd(-1)
        os.close(_pipes.pop())


def _numbers(seconds: float | None = None) -> Iterator[int]:
    """Yields what the command writes within this time, and exits once the command has."""
    began = time.monotonic()
    while True:
        left = None if seconds is None else max(began + seconds - time.monotonic(), 0)
        if not select.select([sys.stdin], [], [], left)[0]:
            return
        if not (written := os.read(sys.stdin.fileno(), 1)):
            sys.exit()
        yield written[0]


def _say(message: str) -> None:
    with contextlib.suppress(OSError):
        # A progress bar hides the cursor, and leaves it at the end of its line.
        start = f"{_SHOW_CURSOR}\n" if os.isatty(2) else ""
        os.write(2, f"{start}{message}\n".encode())


def _watch(command: int) -> None:
    stopping = (*ABORTING, *OUT_OF_TIME, signal.SIGHUP)
    for number in stopping:
        signal.signal(number, signal.SIG_IGN)
    first = signal.Signals(next(number for number in _numbers() if number in stopping))
    since = time.monotonic()
    if _ACKNOWLEDGED not in _numbers(_SECONDS_TO_ACKNOWLEDGE):
        _say(f"Got {first.name}: saving any run and stopping, once a long call returns. {HINT}")
    next(number for number in _numbers() if aborts(number, time.monotonic() - since))
    for _ in _numbers(_SECONDS_TO_ABORT):
        pass
    if os.getppid() == command:
        _say("The command did not stop, so it is killed. A run's last checkpoint stays.")
        os.kill(command, signal.SIGKILL)


if __name__ == "__main__":
    _watch(int(sys.argv[1]))
