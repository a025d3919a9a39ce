"""Checks a sweep as its command does, so that a test can run its jobs in this process."""

from runners.run_spec.spec import STOPPING
from runners.sweeps import grid, sweeping
from runners.sweeps.planner import Planner


class Planned:
    def __init__(self, folder, bindings, flags=(), seeds=2):
        self._planner = Planner((), bindings, folder, "sweep", STOPPING)
        self.runs = sweeping.check(self._planner, grid.points(flags, seeds), seeds)
        self.needs = self._planner.needs

    def jobs(self, stored, workers, memory, host_batches=None):
        at_once = host_batches or workers
        return self._planner.jobs_by_room(self.runs, stored, workers, memory, at_once)
