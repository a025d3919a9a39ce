"""Compares the groups' final scores, on each task and across tasks."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from runners.reports import statistics
from runners.reports.atari import Scale, human_scales
from runners.reports.groups import Group
from runners.reports.statistics import Band, Estimate, Floats

RAW, HUMAN, MIN_MAX = "return", "human-normalised score", "min-max normalised score"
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

    def improvements(self) -> Iterator[tuple[str, str, Estimate]]:
        """Yields each pair once. The reverse has the complementary probability."""
        for (label, ours), (rival, theirs) in itertools.combinations(self.scores.items(), 2):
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


def compare(groups: Sequence[Group], tasks: Sequence[str]) -> Iterator[Comparison]:
    """Returns differ in scale between tasks, so only normalised scores are pooled."""
    ranges = {task: scale for task in tasks if (scale := _score_range(groups, task))}
    games = {task: human_scales()[task] for task in ranges if task in human_scales()}
    for unit, scales in ((HUMAN, games), (MIN_MAX, ranges)):
        for suite in _suites(groups, list(scales)):
            yield _comparison(groups, unit, {task: scales[task] for task in suite})
    for task in ranges:
        yield _comparison(groups, RAW, {task: Scale()})
        if task in games:
            yield _comparison(groups, HUMAN, {task: games[task]})


def _comparison(groups: Sequence[Group], unit: str, scales: dict[str, Scale]) -> Comparison:
    scores = {
        group.label: [list(map(scale.normalise, group.scores(t))) for t, scale in scales.items()]
        for group in groups
        if all(map(group.scores, scales))
    }
    return Comparison(tuple(scales), unit, scores)


def _score_range(groups: Sequence[Group], task: str) -> Scale | None:
    if not (scores := [score for group in groups for score in group.scores(task)]):
        return None
    lowest, highest = min(scores), max(scores)
    return Scale(lowest, highest if highest > lowest else lowest + 1)


def _suites(groups: Sequence[Group], tasks: list[str]) -> list[tuple[str, ...]]:
    """Returns the sets of tasks to pool: those that all groups share, then each group's own."""
    covered = [own for group in groups if len(own := tuple(filter(group.scores, tasks))) > 1]
    shared = tuple(task for task in tasks if all(task in own for own in covered))
    suites = dict.fromkeys([shared, *sorted(covered, key=len, reverse=True)] if covered else [])
    return [suite for suite in suites if len(suite) > 1][:_MAX_SUITES]
