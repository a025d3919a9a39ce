"""Compares the groups' scores, on each task and across tasks."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import scipy.stats

from runners.reports import scoring, statistics
from runners.reports.atari import Scale, human_scales
from runners.reports.scoring import Count, Scoring
from runners.reports.statistics import Band, Estimate, Floats

HUMAN, MIN_MAX = "human-normalised score", "min-max normalised score"
_MAX_SUITES = 4
_MOST_LISTED_BASES = 3


class Standing(NamedTuple):
    """`rank` is such as '2', or '=1' for each of the groups that tie."""

    rank: str
    estimate: Estimate
    mean: float
    runs: Count

    def texts(self) -> list[str]:
        """A group whose runs all diverged has a place, but has earned no number to print."""
        return self.estimate.texts() if self.runs.scored else []


@dataclasses.dataclass(frozen=True)
class Comparison:
    """`scores` holds a list for each task, by the label of each group that has them all."""

    scorings: Sequence[Scoring]
    unit: str
    scores: dict[str, list[list[float]]]

    @property
    def tasks(self) -> tuple[str, ...]:
        return tuple(own.task for own in self.scorings)

    @property
    def unit_name(self) -> str:
        """Says which return it is."""
        return scoring.name_of(self.scorings[0].key) if self.unit == scoring.RETURN else self.unit

    @functools.cached_property
    def basis(self) -> str:
        """A sentence with the kind of return, the step and the window."""
        bases = {own.task: own.basis for own in self.scorings if own.basis}
        if len(distinct := set(bases.values())) < 2:
            return str(distinct.pop()) if distinct else "Every run diverged."
        name = scoring.name_of(self.scorings[0].key)
        if len(bases) > _MOST_LISTED_BASES:
            first, last = min(own.first for own in distinct), max(own.last for own in distinct)
            return f"{name}, over each task's own window between steps {first:,} and {last:,}."
        parts = (f"on {task}{str(own).removeprefix(name)[:-1]}" for task, own in bases.items())
        return f"{name} {'; '.join(parts)}."

    def count(self, label: str) -> Count:
        return scoring.total(own.count(label) for own in self.scorings)

    @functools.cached_property
    def ranking(self) -> dict[str, Standing]:
        """Best first. Equal IQMs go by the mean, and then by fewer divergences."""
        sign = scoring.direction(self.scorings[0].key) or 1
        estimates = {k: statistics.interquartile_mean(own) for k, own in self.scores.items()}
        means = {k: float(np.concatenate(own).mean()) for k, own in self.scores.items()}

        def strictly(label: str) -> float:
            return sign * statistics.interquartile_mean(self._strict_scores[label]).value

        alike = _ties(estimates, lambda label: sign * estimates[label].value)
        ranking: dict[str, Standing] = {}
        for tie in (tie for own in alike for tie in (_ties(own, strictly) if own[1:] else [own])):
            rank = f"{'=' if len(tie) > 1 else ''}{len(ranking) + 1}"
            for label in sorted(tie, key=lambda own: (-sign * means[own], self._diverged(own))):
                ranking[label] = Standing(rank, estimates[label], means[label], self.count(label))
        return ranking

    def _diverged(self, label: str) -> int:
        return sum(sum(own.divergences(label)) for own in self.scorings)

    @functools.cached_property
    def _strict_scores(self) -> dict[str, list[list[float]]]:
        """A diverged run loses even to one whose score is the worst that was logged."""
        largest = max(abs(s) for own in self.scores.values() for task in own for s in task)
        penalty = scoring.direction(self.scorings[0].key) * (largest or 1)
        return {
            label: [
                (np.array(scores) - penalty * np.array(task.divergences(label))).tolist()
                for task, scores in zip(self.scorings, own, strict=True)
            ]
            for label, own in self.scores.items()
        }

    def clear_best(self) -> str | None:
        """Returns the first group, if it and the next have intervals, and its own is above all."""
        (label, best), *others = ((k, own.estimate) for k, own in self.ranking.items())
        if scoring.direction(self.scorings[0].key) <= 0:
            return None
        if best.low is None or not others or others[0][1].high is None:
            return None
        if best.low <= max(own.value if own.high is None else own.high for _, own in others):
            return None
        ours, *on_other_tasks = self.scores[label]
        rivals = (self.scores[rival][0] for rival, _ in others)
        return label if on_other_tasks or all(_outranks(ours, own) for own in rivals) else None

    def improvements(
        self, leaders: Collection[str] | None = None
    ) -> Iterator[tuple[str, str, Estimate]]:
        """Yields each pair once, or each with a leader in it. The reverse is the complement."""
        pairs = itertools.combinations(self._strict_scores.items(), 2)
        for (label, ours), (rival, theirs) in pairs:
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


def _ties(labels: Iterable[str], merit: Callable[[str], float]) -> list[list[str]]:
    """Returns the labels of equal merit, the best first."""
    merits = {label: merit(label) for label in labels}
    ties: list[list[str]] = []
    for label in sorted(merits, key=lambda own: -merits[own]):
        if not ties or not math.isclose(merits[ties[-1][0]], merits[label]):
            ties.append([])
        ties[-1].append(label)
    return ties


def _outranks(ours: Sequence[float], theirs: Sequence[float]) -> bool:
    """Three seeds can all land on one of two peaks, and their narrow interval then misleads."""
    return min(ours) > max(theirs) or scipy.stats.mannwhitneyu(ours, theirs).pvalue <= 0.05


def compare(scorings: Mapping[str, Scoring], labels: Sequence[str]) -> Iterator[Comparison]:
    """Returns differ in scale between tasks, so only normalised scores of one kind are pooled."""
    ranges = _score_ranges(scorings)
    games = {
        task: scale
        for task in ranges
        if (scale := human_scale(scorings[task])) and scorings[task].key.endswith("return")
    }
    spreads = {task: scale for task, scale in ranges.items() if not math.isclose(*scale)}

    def comparison(unit: str, scales: dict[str, Scale]) -> Comparison:
        scores = {
            label: [
                list(map(own.normalise, scorings[t].scores[label])) for t, own in scales.items()
            ]
            for label in labels
            if all(label in scorings[task].scores for task in scales)
        }
        return Comparison([scorings[task] for task in scales], unit, scores)

    for unit, scales in ((HUMAN, games), (MIN_MAX, spreads)):
        for key in dict.fromkeys(scorings[task].key for task in scales):
            for suite in _suites([scorings[t] for t in scales if scorings[t].key == key], labels):
                yield comparison(unit, {task: scales[task] for task in suite})
    for task in ranges:
        yield comparison(scorings[task].metric, {task: Scale()})
        if task in games:
            yield comparison(HUMAN, {task: games[task]})


def human_scale(task: Scoring) -> Scale | None:
    """Returns that of an Atari game with a human's score."""
    return human_scales().get(task.game or "")


def tied_tasks(scorings: Mapping[str, Scoring]) -> list[str]:
    """Returns the tasks whose scores are all equal, so that they have no min-max scale."""
    return [task for task, scale in _score_ranges(scorings).items() if math.isclose(*scale)]


def _score_ranges(scorings: Mapping[str, Scoring]) -> dict[str, Scale]:
    scores = {task: list(itertools.chain(*own.scores.values())) for task, own in scorings.items()}
    return {task: Scale(min(own), max(own)) for task, own in scores.items() if own}


def _suites(scorings: Sequence[Scoring], labels: Sequence[str]) -> list[tuple[str, ...]]:
    """Returns the sets of tasks to pool: those that all groups share, then each group's own."""
    of_each = (tuple(own.task for own in scorings if label in own.scores) for label in labels)
    covered = [own for own in of_each if len(own) > 1]
    shared = tuple(own.task for own in scorings if all(own.task in tasks for tasks in covered))
    suites = dict.fromkeys([shared, *sorted(covered, key=len, reverse=True)] if covered else [])
    return [suite for suite in suites if len(suite) > 1][:_MAX_SUITES]
