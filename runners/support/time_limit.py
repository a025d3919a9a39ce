"""The time that `Runner.max_wall_seconds` leaves to a run, or to a whole sweep."""

import math
import time


def deadline_after(seconds: float | None, began: float) -> float:
    """Deadlines are on the clock of `time.time`, which all of a sweep's processes share."""
    return math.inf if seconds is None else began + seconds


class TimeLimit:
    """It holds only after some progress, so that repeating a command always gets to the end."""

    def __init__(self, deadline: float = math.inf) -> None:
        self.deadline, self._holds_from = deadline, math.inf

    def note_progress(self, seconds_of_grace: float = 0) -> None:
        self._holds_from = min(self._holds_from, time.time() + seconds_of_grace)

    @property
    def is_over(self) -> bool:
        return time.time() >= max(self.deadline, self._holds_from)
