"""What a report is about: groups of runs on tasks."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

from runners.reports import comparisons
from runners.reports.comparisons import Comparison
from runners.reports.groups import Group, group_runs
from runners.reports.runs import Run
from runners.storage.logs import position

Row = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Study:
    groups: list[Group]
    tasks: list[str]

    @classmethod
    def of(cls, runs: Sequence[Run]) -> "Study":
        return cls(group_runs(runs), list(dict.fromkeys(run.task for run in runs)))

    def cells(self) -> Iterator[tuple[Row, list[Run]]]:
        """Yields the names of each group and task, with its seeds."""
        for group in self.groups:
            for task, runs in group.runs_by_task.items():
                yield {"group": group.label, "task": task}, runs

    def comparisons(self) -> Iterator[Comparison]:
        return comparisons.compare(self.groups, self.tasks)

    def cautions(self) -> Iterator[str]:
        """Yields what would make a comparison mislead."""
        for cell, runs in self.cells():
            where = f"{cell['group']} on {cell['task']}"
            seeds = [run.seed for run in runs if run.seed is not None]
            if len(set(seeds)) < len(seeds):
                yield f"{where} repeats a seed, so its intervals are too narrow."
        for task in self.tasks:
            runs = [r for g in self.groups for r in g.runs_by_task.get(task, [])]
            scored = [run for run in runs if run.score is not None]
            if len({run.score_key for run in scored}) > 1:
                yield f"On {task}, some scores are evaluation returns and some training returns."
            steps = [position(run.metrics[-1]) for run in scored]
            if steps and min(steps) < 0.9 * max(steps):
                yield (
                    f"On {task}, final scores come from runs of {min(steps):,} to "
                    f"{max(steps):,} steps."
                )
