"""Says which of a user's files could not be read or written."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from agents.errors import InputError


@contextlib.contextmanager
def naming_the_file(verb: str, path: Path, cure: str = "") -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"Cannot {verb} {path}: {error.strerror}. {cure}".rstrip()) from None
