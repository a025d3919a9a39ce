"""The clock of a vector environment in which some steps only reset a member."""

import numpy as np
from numpy.typing import NDArray

from runners.core import clock
from runners.core.loop import Loop


class UnevenClock:
    """Counts only real steps. A rollout is due once every environment has filled it.

    One that fills it sooner goes on, and the rollout has its newest steps.
    """

    def __init__(self, loop: Loop) -> None:
        self._loop = loop
        self.fresh_steps = np.zeros(loop.num_envs, np.int64)

    def advance(self, step: int, took_step: NDArray[np.bool_]) -> tuple[int, NDArray[np.uint32]]:
        """Returns the step count after a vector step, and that step's counter."""
        loop, after, due = self._loop, step + int(took_step.sum()), 0
        if loop.learns and (needed := loop.agent.memory.fresh_steps):
            self.fresh_steps += took_step
            if self.fresh_steps.min() >= needed:
                self.fresh_steps[:], due = 0, 1
        elif loop.learns:
            (due,) = np.diff(loop.learner_steps_by(np.array([step, after])))
        return after, clock.step_counters(np.array(after), np.array(due))
