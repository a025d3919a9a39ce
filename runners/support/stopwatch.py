"""Times work whose speed is wanted."""

import time

# No call to a compiled program is quicker than this.
_LEAST_SECONDS = 1e-6


class Stopwatch:
    """Starts when it is made. On Windows, `time.monotonic` ticks only every 15.6 ms."""

    def __init__(self) -> None:
        self._began = time.perf_counter()

    @property
    def seconds(self) -> float:
        """Is never zero, however coarse the clock, so a rate may divide by it."""
        return max(time.perf_counter() - self._began, _LEAST_SECONDS)
