"""Lets a caller build a `Runner` without the checks that trace it, which take most of the time."""

import contextlib
import contextvars
from collections.abc import Iterator

_IS_WANTED = contextvars.ContextVar("is_tracing_wanted", default=True)


def is_wanted() -> bool:
    return _IS_WANTED.get()


@contextlib.contextmanager
def skipped() -> Iterator[None]:
    """For a run whose program has been checked with other numbers, or is checked later."""
    token = _IS_WANTED.set(False)
    try:
        yield
    finally:
        _IS_WANTED.reset(token)
