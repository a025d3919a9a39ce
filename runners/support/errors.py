"""Ways in which a run ends early. A user's mistake is an `agents.InputError` instead."""

import contextlib
import signal
import traceback
from collections.abc import Iterator

from runners.support.watchdog import OUT_OF_TIME

_TRY_AGAIN = 75  # EX_TEMPFAIL of sysexits.h.


class RunError(RuntimeError):
    """The run cannot go on. Its last good checkpoint stays."""

    def __init__(self, *args: object) -> None:
        super().__init__(*args)
        # Gin appends its call stack to str(error), so commands print this instead.
        self.message = str(self)


class WriteError(RunError):
    """A file of the run's folder could not be written, as on a full disk."""


class Interrupted(KeyboardInterrupt):
    """A signal stopped the run, after it had saved. With no signal, its time limit did.

    Attributes:
        code: A command's exit status.
    """

    def __init__(self, signal_number: int | None, env_steps: int | None = None) -> None:
        cause = signal.Signals(signal_number).name if signal_number else "Runner.max_wall_seconds"
        saved = "" if env_steps is None else f" and saved at step {env_steps:,}"
        super().__init__(f"Stopped by {cause}{saved}.")
        self.signal_number, self.env_steps = signal_number, env_steps
        self.code = _TRY_AGAIN if isinstance(self, OutOfTime) else 128 + (signal_number or 0)


class OutOfTime(Interrupted, SystemExit):  # type: ignore[misc]
    """`Runner.max_wall_seconds` or SIGUSR1 stopped the run. Uncaught, it exits with status 75."""


def interruption(signal_number: int | None, env_steps: int | None) -> Interrupted:
    kind = OutOfTime if signal_number in (None, *OUT_OF_TIME) else Interrupted
    return kind(signal_number, env_steps)


class Aborted(KeyboardInterrupt):
    """A second signal, or the end of the parent process, stopped the work where it was."""

    def __init__(self, signal_number: int) -> None:
        name = signal.Signals(signal_number).name
        super().__init__(f"Stopped by {name}, without waiting for a save.")
        self.signal_number = signal_number


def exit_as_failure(error: SystemExit) -> RunError:
    # Weights & Biases replaces `sys.exit` by a function of its own.
    frames = traceback.extract_tb(error.__traceback__)
    frame = next((own for own in reversed(frames) if own.name != "exit"), frames[-1])
    # Only an exception from a worker has a note, and its traceback here ends at the pipe.
    is_remote = hasattr(error, "__notes__")
    where = "a worker process" if is_remote else f"{frame.filename}, line {frame.lineno},"
    code = "" if error.code is None else repr(error.code)
    return RunError(f"Code in {where} called sys.exit({code}) before the work was done.")


@contextlib.contextmanager
def failing_on_exit() -> Iterator[None]:
    """Keeps `sys.exit` in an environment or a callback from passing for success."""
    try:
        yield
    except OutOfTime:
        raise
    except SystemExit as error:
        raise exit_as_failure(error) from error
