"""Simulates experiments whose true values are known, and prints how often each interval holds them.

python -m benchmarks.coverage --seed_counts=3,5,10 --experiments=4000
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import scipy.stats
from absl import flags

from runners.reports import statistics
from runners.reports.statistics import Floats
from runners.support import command

TRUE_VALUE_SEEDS = 200_000
PROFILE_QUANTILES = (0.1, 0.25, 0.5, 0.75, 0.9)


class Tasks(NamedTuple):
    """A score is normal, and 1 higher if its seed solves the task. Each field has a row a task."""

    means: Floats
    deviations: Floats
    chances_to_solve: Floats

    def draw(self, generator: np.random.Generator, experiments: int, seeds: int) -> Floats:
        shape = experiments, len(self.means), seeds
        solved = generator.random(shape) < self.chances_to_solve
        return generator.normal(self.means, self.deviations, shape) + solved

    def first(self, count: int) -> "Tasks":
        return Tasks(*(field[:count] for field in self))


class Coverage(NamedTuple):
    share: float
    width: float


def _tasks(*fields: float | Floats) -> Tasks:
    return Tasks(*(np.broadcast_to(field, 5)[:, None] for field in fields))


_MEANS, _DEVIATIONS = np.array([0.5, 0.2, 0.35, 0.7, 0.9]), np.array([0.2, 0.05, 0.1, 0.15, 0.1])
_CHANCES = np.array([0.7, 0.3, 0.5, 0.8, 0.9])
# Each has our scores, and those of the rival for the probability of improvement.
SCORES = {
    "normal": (_tasks(_MEANS, _DEVIATIONS, 0), _tasks(_MEANS - 0.1, _DEVIATIONS, 0)),
    "two-peaked": (_tasks(0, 0.05, _CHANCES), _tasks(0, 0.05, _CHANCES - 0.2)),
}

# Takes our and the rival's scores, as [experiment, task, seed], and a great many of each, as
# [task, seed]. Returns the true value, and each interval's ends as [experiment, end, ...].
Kind = Callable[[Floats, Floats, Floats, Floats], tuple[Floats, Floats]]


def _iqm(ours: Floats, _: Floats, all_ours: Floats, __: Floats) -> tuple[Floats, Floats]:
    ends = [statistics.interquartile_mean(list(own))[1:] for own in ours]
    return scipy.stats.trim_mean(all_ours.ravel(), 0.25), np.array(ends)


def _curve(ours: Floats, _: Floats, all_ours: Floats, __: Floats) -> tuple[Floats, Floats]:
    """Each task has a curve of its own, so each counts as an experiment."""
    ends = statistics.mean_curve(ours.reshape(-1, ours.shape[-1]).T)[1:]
    return np.tile(all_ours.mean(1), len(ours)), np.transpose(ends)


def _improvement(
    ours: Floats, theirs: Floats, all_ours: Floats, all_theirs: Floats
) -> tuple[Floats, Floats]:
    pairs = zip(ours, theirs, strict=True)
    ends = [statistics.probability_of_improvement(own, other)[1:] for own, other in pairs]
    return (all_ours > all_theirs).mean(), np.array(ends)


def _profile(ours: Floats, _: Floats, all_ours: Floats, __: Floats) -> tuple[Floats, Floats]:
    thresholds = np.quantile(all_ours, PROFILE_QUANTILES)
    ends = [statistics.performance_profile(list(own), thresholds)[1:] for own in ours]
    return 1 - np.array(PROFILE_QUANTILES), np.array(ends)


KINDS: dict[str, Kind] = {
    "IQM": _iqm,
    "Curve": _curve,
    "Improvement": _improvement,
    "Profile": _profile,
}


def measure(kind: str, scores: str, tasks: int, seeds: int, experiments: int) -> Coverage:
    """Returns the coverage, at a profile's worst threshold, and the median width."""
    generator = np.random.default_rng([tasks, seeds])
    sides = [side.first(tasks) for side in SCORES[scores]]
    ours, theirs = (side.draw(generator, experiments, seeds) for side in sides)
    all_ours, all_theirs = (side.draw(generator, 1, TRUE_VALUE_SEEDS // tasks)[0] for side in sides)
    truth, ends = KINDS[kind](ours, theirs, all_ours, all_theirs)
    low, high = ends[:, 0], ends[:, 1]
    covers = (low <= truth) & (truth <= high)
    return Coverage(float(covers.mean(0).min()), float(np.median(high - low)))


def main() -> None:
    counts = [int(count) for count in flags.FLAGS.seed_counts]
    print("| Interval | Scores | Tasks |", " | ".join(f"{count} seeds" for count in counts), "|")
    print("|---|---|--:|" + "--:|" * len(counts))
    for kind in KINDS:
        for scores in SCORES:
            for tasks in (1, 5):
                row = [measure(kind, scores, tasks, n, flags.FLAGS.experiments) for n in counts]
                cells = " | ".join(f"{share:.1%} ({width:.2f})" for share, width in row)
                print(f"| {kind} | {scores} | {tasks} | {cells} |", flush=True)


if __name__ == "__main__":
    flags.DEFINE_list("seed_counts", ["3", "5", "10"], "The numbers of seeds on each task.")
    flags.DEFINE_integer("experiments", 4_000, "The experiments that are simulated for each cell.")
    command.run(main, __doc__)
