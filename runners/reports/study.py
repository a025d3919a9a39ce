"""What a report is about: groups of runs on tasks."""

import collections
import dataclasses
import functools
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from agents.errors import InputError, shorten, suggest
from runners.reports import comparisons, flags, groups
from runners.reports.comparisons import Comparison
from runners.reports.curves import Cell
from runners.reports.groups import Group, group_runs
from runners.reports.inputs import Inputs
from runners.reports.logged_run import LoggedRun
from runners.reports.scoring import RETURN, Scoring, Step
from runners.storage.searches import Search

Row = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Study:
    """The runs are scored by `metric` at `step`. `flaws` name what could not be read."""

    groups: list[Group]
    tasks: list[str]
    metric: str = RETURN
    step: Step = None
    flaws: Sequence[str] = ()
    searches: Mapping[Path, Search] = dataclasses.field(default_factory=dict)

    @classmethod
    def of(cls, inputs: Inputs, step: Step = None, allow_code_change: bool = False) -> "Study":
        runs = flags.with_unset_flags(groups.with_labels(inputs.runs))
        runs = runs if allow_code_change else groups.with_code_versions(runs)
        tasks = list(dict.fromkeys(run.task for run in runs))
        return cls(group_runs(runs), tasks, step=step, flaws=inputs.flaws)

    def with_searches(self, searches: Mapping[Path, Search]) -> "Study":
        return dataclasses.replace(self, searches=searches)

    def with_relative_paths(self, inputs: Sequence[Path]) -> "Study":
        """Names its runs and searches from the inputs that they lie under, for a file to show."""
        short = groups.short_paths(inputs)

        def relative(text: str) -> str:
            root = max(
                (own for own in inputs if own.is_absolute() and str(own) in text), default=None
            )
            return text.replace(str(root), str(short[root])) if root else text

        def renamed(runs: list[LoggedRun]) -> list[LoggedRun]:
            return [dataclasses.replace(run, name=relative(run.name)) for run in runs]

        return dataclasses.replace(
            self,
            groups=[
                Group(own.label, {task: renamed(runs) for task, runs in own.runs_by_task.items()})
                for own in self.groups
            ],
            flaws=list(map(relative, self.flaws)),
            searches={Path(relative(str(folder))): own for folder, own in self.searches.items()},
        )

    @functools.cached_property
    def scorings(self) -> dict[str, Scoring]:
        def on(task: str) -> dict[str, list[LoggedRun]]:
            return {g.label: g.runs_by_task[task] for g in self.groups if task in g.runs_by_task}

        return {task: Scoring(task, on(task), self.metric, self.step) for task in self.tasks}

    def cells(self) -> Iterator[Cell]:
        for group in self.groups:
            yield from (Cell(group.label, self.scorings[task]) for task in group.runs_by_task)

    def runs(self) -> list[LoggedRun]:
        return [run for cell in self.cells() for run in cell.runs]

    @functools.cached_property
    def comparisons(self) -> list[Comparison]:
        return list(comparisons.compare(self.scorings, [group.label for group in self.groups]))

    def on_each_task(self) -> list[Comparison]:
        return [own for own in self.comparisons if own.unit == self.metric]

    def across_tasks(self) -> Comparison | None:
        """Returns the pooled comparison with the most groups, and then the most tasks."""
        pooled = [own for own in self.comparisons if len(own.tasks) > 1]
        return max(pooled, key=lambda own: (len(own.scores), len(own.tasks)), default=None)

    def best_first(self) -> list[str]:
        """Returns every group's label, the leaders across tasks or on each task first."""
        pooled = self.across_tasks()
        rankings = [own.ranking for own in ([pooled] if pooled else self.on_each_task())]
        places = sorted((place, label) for own in rankings for place, label in enumerate(own))
        labels = [*(label for _, label in places), *(group.label for group in self.groups)]
        return list(dict.fromkeys(labels))

    def scored_by(self, metric: str) -> "Study":
        if metric == self.metric:
            return self
        logged = {key for cell in self.cells() for run in cell.runs for key in cell.columns(run)}
        if metric not in logged:
            raise InputError(f"No run has logged {shorten(metric)!r}. {suggest(metric, logged)}")
        return dataclasses.replace(self, metric=metric)

    def renamed(self, names: Mapping[str, str] | Sequence[str]) -> "Study":
        """Takes the new names by the old, or flags of the form 'OLD=NEW'."""
        old = [group.label for group in self.groups]
        if not isinstance(names, Mapping):
            flags = [names] if isinstance(names, str) else names
            names = dict(_split_at_label(flag, old) for flag in flags)
        for label, name in names.items():
            if label not in old:
                raise InputError(f"No group is called {shorten(label)!r}. {suggest(label, old)}")
            if not name.strip():
                raise InputError(f"--rename gives {label!r} an empty name. Write OLD=NEW.")
        groups = [Group(names.get(own.label, own.label), own.runs_by_task) for own in self.groups]
        name, count = collections.Counter(group.label for group in groups).most_common(1)[0]
        if count > 1:
            raise InputError(f"--rename leaves {count} groups called {name!r}. Give each its own.")
        return dataclasses.replace(self, groups=groups)


def _split_at_label(flag: str, labels: Sequence[str]) -> tuple[str, str]:
    """Both names may hold '=', so this splits after the longest start that is a group's label."""
    splits = [(flag[:i].strip(), flag[i + 1 :].strip()) for i, c in enumerate(flag) if c == "="]
    if not splits or flag.strip() in labels:
        raise InputError(f"--rename={shorten(flag)} has no new name. Write --rename='OLD=NEW'.")
    return next((split for split in reversed(splits) if split[0] in labels), splits[-1])
