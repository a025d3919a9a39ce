"""Sizes compiled chunks so that each hands back control after about `CHUNK_SECONDS`."""

import time

import numpy as np
from numpy.typing import NDArray

from runners.core.clock import LEARNER_STEPS
from runners.core.loop import Loop

# Often enough for signals and the progress bar.
CHUNK_SECONDS = 0.25
LONGEST_CHUNK = 2048
# A chunk reports on every step of every environment, and this bounds that report.
_MOST_REPORTED_STEPS = 1 << 18


class Pacer:
    """Lengths are in vector steps. `num_runs` counts the runs that share each chunk."""

    def __init__(self, loop: Loop, num_runs: int = 1) -> None:
        self._loop, self._affordable = loop, 4
        fitting = _MOST_REPORTED_STEPS // (num_runs * loop.num_envs)
        self._longest = int(np.clip(fitting, 1, LONGEST_CHUNK))

    def begin(self, step: int, wanted: int) -> tuple[NDArray[np.uint32], int]:
        """Returns the next chunk's step counters, always equally many, and its length."""
        self._began = time.monotonic()
        counters = self._loop.step_counters(step, self._longest)
        length = min(wanted, self._affordable, self._longest)
        # Warm-up says nothing about the speed of learning, so a chunk ends where learning starts.
        due = np.flatnonzero(counters[:length, LEARNER_STEPS])
        if len(due) and not self._has_learnt(step):
            length, self._affordable = int(due[0]) + 1, 1
        return counters, length

    def end(self, length: int) -> None:
        affordable = int(length * CHUNK_SECONDS / (time.monotonic() - self._began)) + 1
        self._affordable = min(affordable, 8 * self._affordable)

    def _has_learnt(self, step: int) -> bool:
        return bool(self._loop.learner_steps_by(np.array(step)))
