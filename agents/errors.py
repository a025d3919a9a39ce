"""The error for a user's mistake, and help with wording it."""

import difflib
from collections.abc import Iterable


class InputError(ValueError):
    """A setting, file or environment is wrong. The message names the cause and the cure."""

    def __init__(self, message: str) -> None:
        super().__init__(message)
        # Gin appends its call stack to str(error), so commands print this instead.
        self.message = message


def nearest(name: str, choices: Iterable[str]) -> str | None:
    """Returns the choice that `name` most likely misspells."""
    by_lower_case = {choice.lower(): choice for choice in choices}
    matches = difflib.get_close_matches(name.lower(), by_lower_case, n=1)
    return by_lower_case[matches[0]] if matches else None


def suggest(name: str, choices: Iterable[str]) -> str:
    """Returns a sentence with the nearest spelling, or with the choices if none is near."""
    choices = sorted(set(choices))
    if match := nearest(name, choices):
        return f"Did you mean {match!r}?"
    more = ", ..." if len(choices) > 30 else "."
    return f"The choices are: {', '.join(choices[:30])}{more}"
