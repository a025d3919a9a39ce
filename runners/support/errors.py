"""Ways in which a run ends early. A user's mistake is an `agents.InputError` instead."""

import contextlib
import signal
import traceback
from collections.abc import Iterator


class RunError(RuntimeError):
    """The run cannot go on. Its last good checkpoint stays."""

    def __init__(self, *args: object) -> None:
        super().__init__(*args)
        # Gin appends its call stack to str(error), so commands print this instead.
        self.message = str(self)


class Interrupted(KeyboardInterrupt):
    """A signal stopped the run, after it had saved."""

    def __init__(self, signal_number: int, env_steps: int) -> None:
        super().__init__(
            f"Stopped by {signal.Signals(signal_number).name} and saved at step {env_steps:,}."
        )
        self.signal_number = signal_number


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
    except SystemExit as error:
        raise exit_as_failure(error) from error
