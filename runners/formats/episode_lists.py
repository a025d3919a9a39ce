"""Names some of a dataset's episodes, as in 'pendulum/expert-v0[0:10,15]'."""

import itertools
import re
from collections.abc import Iterable

from agents.errors import InputError, shorten

_LIST = re.compile(r"\[([\d:, ]*)\]$")
_PART = re.compile(r" *(\d{1,18})(?::(\d{1,18}))? *")


def without_list(source: str) -> str:
    return _LIST.sub("", source)


def with_list(source: str, episodes: Iterable[int]) -> str:
    parts = []
    for _, pairs in itertools.groupby(enumerate(sorted(episodes)), lambda own: own[1] - own[0]):
        first, *rest = (number for _, number in pairs)
        parts.append(f"{first}:{rest[-1] + 1}" if rest else str(first))
    return f"{source}[{','.join(parts)}]"


def listed(source: str, total: int) -> list[int] | None:
    """Returns the numbers of the episodes, or None if the source lists none and so means all."""
    if not (match := _LIST.search(source)):
        return None
    episodes = list[int]()
    for text in match[1].split(","):
        part = _PART.fullmatch(text)
        own = range(int(part[1]), int(part[2] or int(part[1]) + 1)) if part else range(0)
        if not own or own.stop > total:
            raise InputError(
                f"{without_list(source)} has the episodes 0:{total}, so [{shorten(text)}] names "
                "none or too many. List one or more of them, as in [0:10,15]."
            )
        episodes += own
    return episodes
