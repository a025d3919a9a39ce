"""What a report is about: groups of runs on tasks."""

import collections
import dataclasses
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from agents.errors import InputError, shorten, suggest
from runners.reports import comparisons, curves, groups
from runners.reports.comparisons import Comparison
from runners.reports.groups import Group, group_runs
from runners.reports.runs import LoggedRun
from runners.storage.searches import FRESH, Search

Row = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Study:
    """`metric` is what the runs are scored by."""

    groups: list[Group]
    tasks: list[str]
    metric: str = curves.RETURN
    searches: Mapping[Path, Search] = dataclasses.field(default_factory=dict)

    @classmethod
    def of(cls, runs: Sequence[LoggedRun]) -> "Study":
        runs = groups.with_labels(runs)
        return cls(group_runs(runs), list(dict.fromkeys(run.task for run in runs)))

    def with_searches(self, searches: Mapping[Path, Search]) -> "Study":
        """Calls groups by their trials, where that tells them apart.

        One drawn number would tell them apart too, and would hide the other settings.
        """
        trials = {}
        for folder, group in itertools.product(searches, self.groups):
            first = Path(next(iter(group.runs_by_task.values()))[0].name)
            if first.is_relative_to(folder):
                trials[group.label] = next(p for p in first.relative_to(folder).parts if p != FRESH)
        labels = {trials.get(group.label, group.label) for group in self.groups}
        study = self.renamed(trials) if len(labels) == len(self.groups) else self
        return dataclasses.replace(study, searches=searches)

    def with_relative_paths(self, inputs: Sequence[Path]) -> "Study":
        """Names its runs and searches from the inputs that they lie under, for a file to show."""
        short = groups.short_paths(inputs)

        def relative(name: str | Path) -> Path:
            roots = (own for own in inputs if own.is_absolute() and str(name).startswith(str(own)))
            root = max(roots, default=None)
            return Path(str(name).replace(str(root), str(short[root]), 1) if root else name)

        study = self._with_runs(lambda run: dataclasses.replace(run, name=str(relative(run.name))))
        searches = {relative(folder): search for folder, search in self.searches.items()}
        return dataclasses.replace(study, searches=searches)

    def cells(self) -> Iterator[tuple[Row, list[LoggedRun]]]:
        """Yields the names of each group and task, with its seeds."""
        for group in self.groups:
            for task, runs in group.runs_by_task.items():
                yield {"group": group.label, "task": task}, runs

    def runs(self) -> list[LoggedRun]:
        return [run for _, runs in self.cells() for run in runs]

    def comparisons(self) -> Iterator[Comparison]:
        return comparisons.compare(self.groups, self.tasks, self.metric)

    def on_each_task(self) -> list[Comparison]:
        return [own for own in self.comparisons() if own.unit == self.metric]

    def across_tasks(self) -> Comparison | None:
        """Returns the pooled comparison with the most groups, and then the most tasks."""
        pooled = [own for own in self.comparisons() if len(own.tasks) > 1]
        return max(pooled, key=lambda own: (len(own.scores), len(own.tasks)), default=None)

    def best_first(self) -> list[str]:
        """Returns every group's label, the leaders across tasks or on each task first."""
        pooled = self.across_tasks()
        rankings = [own.ranking() for own in ([pooled] if pooled else self.on_each_task())]
        places = sorted((place, label) for own in rankings for place, label in enumerate(own))
        labels = [*(label for _, label in places), *(group.label for group in self.groups)]
        return list(dict.fromkeys(labels))

    def scored_by(self, metric: str) -> "Study":
        if metric == self.metric:
            return self
        logged = {key for run in self.runs() for key in curves.columns(run)}
        if metric not in logged:
            raise InputError(f"No run has logged {shorten(metric)!r}. {suggest(metric, logged)}")
        study = self._with_runs(lambda run: dataclasses.replace(run, scored_by=metric))
        return dataclasses.replace(study, metric=metric)

    def _with_runs(self, new: Callable[[LoggedRun], LoggedRun]) -> "Study":
        groups = [
            Group(
                group.label, {task: list(map(new, own)) for task, own in group.runs_by_task.items()}
            )
            for group in self.groups
        ]
        return dataclasses.replace(self, groups=groups)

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
