"""The error for a user's mistake, the notice, and help with wording them."""

import contextlib
import contextvars
import difflib
import heapq
import sys
from collections.abc import Callable, Iterable, Iterator
from decimal import Decimal

# Comparing two names closely takes time that grows faster than their length.
_LONGEST_COMPARED, _MOST_COMPARED = 250, 100
_LONGEST_SHOWN = 200


class InputError(ValueError):
    """A setting, file or environment is wrong. The message names the cause and the cure."""

    def __init__(self, message: str) -> None:
        super().__init__(message)
        # Gin appends its call stack to str(error), so commands print this instead.
        self.message = message


def nearest(name: str, choices: Iterable[str]) -> str | None:
    """Returns the choice that `name` most likely misspells."""
    if len(name) > _LONGEST_COMPARED:
        return None
    by_lower_case = {choice.lower(): choice for choice in choices}
    matcher = difflib.SequenceMatcher(b=name.lower())

    def shared_letters(choice: str) -> float:
        matcher.set_seq1(choice)
        return matcher.quick_ratio()

    likeliest = heapq.nlargest(_MOST_COMPARED, by_lower_case, key=shared_letters)
    matches = difflib.get_close_matches(name.lower(), likeliest, n=1)
    return by_lower_case[matches[0]] if matches else None


def suggest(name: str, choices: Iterable[str]) -> str:
    """Returns a sentence with the nearest spelling, or with the choices if none is near."""
    choices = sorted(set(choices))
    if match := nearest(name, choices):
        return f"Did you mean {match!r}?"
    more = ", ..." if len(choices) > 30 else "."
    return f"The choices are: {', '.join(choices[:30])}{more}"


def shorten(text: str) -> str:
    """Returns as much of a user's text as a message has room for."""
    return text if len(text) <= _LONGEST_SHOWN else f"{text[:_LONGEST_SHOWN]}..."


def format_number(number: float) -> str:
    """Writes 1,000,000 in full, and a number too long to read as 9.2e18."""
    if abs(number) < 1e15:
        return f"{number:,}".removesuffix(".0")
    return f"{Decimal(number):.1e}".replace(".0e", "e").replace("e+", "e")


def _print_notice(message: str) -> None:
    print(f"Notice: {message}", file=sys.stderr, flush=True)


_listener = contextvars.ContextVar[Callable[[str], object]]("listener", default=_print_notice)


def notice(message: str) -> None:
    """Tells the user something that does not stop a run or a policy."""
    _listener.get()(message)


@contextlib.contextmanager
def notices_to(listener: Callable[[str], object]) -> Iterator[None]:
    """Hands the block's notices to `listener`. A notice of its own goes where they went before."""
    outside = contextvars.copy_context()
    token = _listener.set(lambda message: outside.copy().run(listener, message))
    try:
        yield
    finally:
        _listener.reset(token)
