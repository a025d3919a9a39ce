"""Keeps a closed pipe, a lost terminal or a full disk from raising at every `print`."""

import contextlib
import errno
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

_READER_IS_GONE = (errno.EPIPE, errno.EIO)


class Forgiving:
    """A stream that discards its text from the first failed write on."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self.error: OSError | None = None  # Unless it was only that nobody reads any more.

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        with self._forgiving():
            self._stream.write(text)
        return len(text)

    def flush(self) -> None:
        with self._forgiving():
            self._stream.flush()

    @contextlib.contextmanager
    def _forgiving(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self.error = None if error.errno in _READER_IS_GONE else error
            # The stream keeps what it could not write, and would fail again when it is closed.
            with contextlib.suppress(OSError), open(os.devnull, "wb") as nowhere:
                os.dup2(nowhere.fileno(), self._stream.fileno())


@contextlib.contextmanager
def forgiving() -> Iterator[Forgiving]:
    """Covers stdout and stderr, and so what an environment prints too. Yields stdout."""
    stdout, stderr = _wrapped(sys.stdout), _wrapped(sys.stderr)
    with contextlib.ExitStack() as redirected:
        # Another thread may have wrapped them, and then it is that thread's to put them back.
        if stdout is not sys.stdout:
            redirected.enter_context(contextlib.redirect_stdout(stdout))
        if stderr is not sys.stderr:
            redirected.enter_context(contextlib.redirect_stderr(stderr))
        try:
            yield stdout
        finally:
            stdout.flush()
            stderr.flush()


def _wrapped(stream: Any) -> Forgiving:
    if stream is None:  # Its descriptor was closed when Python started.
        stream = Path(os.devnull).open("w", encoding="utf-8")  # noqa: SIM115
    return stream if isinstance(stream, Forgiving) else Forgiving(stream)
