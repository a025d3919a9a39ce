"""Compares the groups' final scores, on each task and across tasks."""

import dataclasses
import itertools
import math
from collections.abc import Collection, Iterator, Sequence

import numpy as np

from runners.reports import statistics
from runners.reports.atari import Scale, human_scales
from runners.reports.groups import Group
from runners.reports.statistics import Band, Estimate, Floats

HUMAN, MIN_MAX = "human-normalised score", "min-max normalised score"
_MAX_SUITES = 4


@dataclasses.dataclass(frozen=True)
class Comparison:
    """`scores` holds a list for each task, by the label of each group that has them all."""

    tasks: tuple[str, ...]
    unit: str
    scores: dict[str, list[list[float]]]

    def ranking(self) -> dict[str, Estimate]:
        means = {label: statistics.interquartile_mean(own) for label, own in self.scores.items()}
        return dict(sorted(means.items(), key=lambda item: -item[1].value))

    def improvements(
        self, leaders: Collection[str] | None = None
    ) -> Iterator[tuple[str, str, Estimate]]:
        """Yields each pair once, or each with a leader in it. The reverse is the complement."""
        for (label, ours), (rival, theirs) in itertools.combinations(self.scores.items(), 2):
            if leaders is None or label in leaders or rival in leaders:
                yield label, rival, statistics.probability_of_improvement(ours, theirs)

    def profiles(self) -> Iterator[tuple[str, Floats, Band]]:
        """A profile steps down at its own scores, and spans those of all the groups."""
        pooled = {label: np.concatenate(own) for label, own in self.scores.items()}
        everything = np.concatenate(list(pooled.values()))
        margin = 0.03 * (np.ptp(everything) or 1)
        ends = everything.min() - margin, everything.max() + margin
        for label, own in self.scores.items():
            thresholds = np.union1d(pooled[label], ends)
            yield label, thresholds, statistics.performance_profile(own, thresholds)


def compare(groups: Sequence[Group], tasks: Sequence[str], metric: str) -> Iterator[Comparison]:
    """Returns differ in scale between tasks, so only normalised scores are pooled."""
    ranges = _score_ranges(groups, tasks)
    humans = human_scales_of(groups) if metric.endswith("return") else {}
    games = {task: humans[task] for task in ranges if task in humans}
    spreads = {task: scale for task, scale in ranges.items() if not math.isclose(*scale)}
    for unit, scales in ((HUMAN, games), (MIN_MAX, spreads)):
        for suite in _suites(groups, list(scales)):
            yield _comparison(groups, unit, {task: scales[task] for task in suite})
    for task in ranges:
        yield _comparison(groups, metric, {task: Scale()})
        if task in games:
            yield _comparison(groups, HUMAN, {task: games[task]})


def human_scales_of(groups: Sequence[Group]) -> dict[str, Scale]:
    """Returns that of each task which is an Atari game with a human's score."""
    games = {task: runs[0].game for group in groups for task, runs in group.runs_by_task.items()}
    return {task: human_scales()[game] for task, game in games.items() if game in human_scales()}


def tied_tasks(groups: Sequence[Group], tasks: Sequence[str]) -> list[str]:
    """Returns the tasks whose scores are all equal, so that they have no min-max scale."""
    return [task for task, scale in _score_ranges(groups, tasks).items() if math.isclose(*scale)]


def _comparison(groups: Sequence[Group], unit: str, scales: dict[str, Scale]) -> Comparison:
    scores = {
        group.label: [list(map(scale.normalise, group.scores(t))) for t, scale in scales.items()]
        for group in groups
        if all(map(group.scores, scales))
    }
    return Comparison(tuple(scales), unit, scores)


def _score_ranges(groups: Sequence[Group], tasks: Sequence[str]) -> dict[str, Scale]:
    scores = {task: [score for group in groups for score in group.scores(task)] for task in tasks}
    return {task: Scale(min(own), max(own)) for task, own in scores.items() if own}


def _suites(groups: Sequence[Group], tasks: list[str]) -> list[tuple[str, ...]]:
    """Returns the sets of tasks to pool: those that all groups share, then each group's own."""
    covered = [own for group in groups if len(own := tuple(filter(group.scores, tasks))) > 1]
    shared = tuple(task for task in tasks if all(task in own for own in covered))
    suites = dict.fromkeys([shared, *sorted(covered, key=len, reverse=True)] if covered else [])
    return [suite for suite in suites if len(suite) > 1][:_MAX_SUITES]
