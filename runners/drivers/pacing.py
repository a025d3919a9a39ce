"""Sizes compiled chunks so that each hands back control after about `CHUNK_SECONDS`."""

import time
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from agents.components import control
from runners.core.clock import LEARNER_STEPS
from runners.core.loop import Loop
from runners.drivers import stretches
from runners.drivers.stretches import Stretch

# Often enough for signals and the progress bar.
CHUNK_SECONDS = 0.25
LONGEST_CHUNK = 2048
# A chunk reports on every step of every environment, and this bounds that report.
_MOST_REPORTED_STEPS = 1 << 18


class Plan(NamedTuple):
    """A chunk's step counters, always equally many, its length, and what it is made of."""

    counters: NDArray[np.uint32]
    length: int
    stretch: Stretch | None


class Pacer:
    """Lengths are in vector steps. `num_runs` counts the runs that share each chunk."""

    def __init__(self, loop: Loop, num_runs: int = 1) -> None:
        self._loop, self._affordable = loop, 4
        fitting = _MOST_REPORTED_STEPS // (num_runs * loop.num_envs)
        self._longest = int(np.clip(fitting, 1, LONGEST_CHUNK))
        self._stretch: Stretch | None = None

    def expect_iterations_of(self, steps: int) -> None:
        """On an accelerator, chooses the stretch that suits them."""
        if control.on_accelerator():
            length = steps // self._loop.num_envs
            self._stretch = stretches.choose(self._loop, length, self._longest)
            self._longest = max(self._longest, self._stretch.length if self._stretch else 0)

    def begin(self, step: int, wanted: int) -> Plan:
        """Which program takes a step depends on where its iteration ends, and not on timing."""
        self._began = time.monotonic()
        counters = self._loop.step_counters(step, self._longest)
        length = min(wanted, self._affordable, self._longest)
        if self._loop.learns and not self._has_learnt(step):
            # Warm-up says nothing about the speed of learning, so a chunk ends where that starts.
            if len(due := np.flatnonzero(counters[:length, LEARNER_STEPS])):
                length, self._affordable = int(due[0]) + 1, 1
        elif stretch := self._stretch:
            if to_next_cycle := -(step // self._loop.num_envs) % stretch.cycle_length:
                length = min(length, to_next_cycle)
            elif wanted >= stretch.length:
                whole = max(length // stretch.length, 1) * stretch.length
                if stretch.fits(counters[:whole]):
                    return Plan(counters, whole, stretch)
        return Plan(counters, length, None)

    def end(self, length: int) -> None:
        affordable = int(length * CHUNK_SECONDS / (time.monotonic() - self._began)) + 1
        self._affordable = min(affordable, 8 * self._affordable)

    def _has_learnt(self, step: int) -> bool:
        return bool(self._loop.learner_steps_by(np.array(step)))
