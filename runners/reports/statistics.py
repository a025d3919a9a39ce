"""The estimates of Agarwal et al. (2021), with seeded 95% percentile bootstrap intervals.

Resampling is stratified: each task's seeds are drawn again, and the tasks stay as they are.
"""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import scipy.stats
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Scores = Sequence[Sequence[float]]

# The interval of two seeds would only be their range.
MIN_SEEDS = 3
RESAMPLES, BAND_RESAMPLES = 2_000, 1_000
_PERCENTILES = (2.5, 97.5)


class Estimate(NamedTuple):
    """`low` and `high` are None if a task has fewer than `MIN_SEEDS` scores."""

    value: float
    low: float | None = None
    high: float | None = None

    def texts(self) -> list[str]:
        """Writes the value and its interval's ends, if any, to two digits of the interval's width.

        Other resamples would move the ends by a few hundredths of that width. Whole numbers keep
        three digits, so that 497 never reads as 500.
        """
        numbers = [number for number in self if number is not None]
        largest, width = max(map(abs, numbers)), max(numbers) - min(numbers)
        if width <= 1e-9 * largest:
            return [f"{float(f'{number:.4g}'):z.15g}" for number in numbers]
        decimals = max(1 - _exponent(width), min(0, 2 - _exponent(largest)))
        if largest >= 1e15:
            return [f"{round(number, decimals):z.15g}" for number in numbers]
        return [f"{round(number, decimals):z.{max(decimals, 0)}f}" for number in numbers]


class Band(NamedTuple):
    """An estimate at each of several points. NaN stands for too few seeds."""

    value: Floats
    low: Floats
    high: Floats


def interquartile_mean(scores_by_task: Scores) -> Estimate:
    """Returns the mean of all the scores, less the lowest and highest quarter (rounded down)."""
    tasks = [np.sort(scores) for scores in scores_by_task if len(scores)]
    if not tasks:
        raise ValueError("An interquartile mean needs at least one score.")
    value = float(_trimmed_mean(*tasks))
    if not _has_enough_seeds(tasks):
        return Estimate(value)
    low, high = scipy.stats.bootstrap(
        tasks,
        _trimmed_mean,
        n_resamples=RESAMPLES,
        method="percentile",
        rng=np.random.default_rng(0),
    ).confidence_interval
    return Estimate(value, float(low), float(high))


def probability_of_improvement(ours: Scores, theirs: Scores) -> Estimate:
    """Returns the chance that a run of ours beats one of theirs on a random task. A tie is half."""
    wins = [
        (np.sign(np.subtract.outer(sorted(own), sorted(other))) + 1) / 2
        for own, other in zip(ours, theirs, strict=True)
    ]
    value = float(np.mean([task.mean() for task in wins]))
    if min(min(task.shape) for task in wins) < MIN_SEEDS:
        return Estimate(value)
    resampled = [
        (_weights(len(task), 2 * index) @ task * _weights(len(task.T), 2 * index + 1)).sum(1)
        for index, task in enumerate(wins)
    ]
    low, high = np.percentile(np.mean(resampled, 0), _PERCENTILES)
    return Estimate(value, float(low), float(high))


def performance_profile(scores_by_task: Scores, thresholds: Floats) -> Band:
    """Returns the share of a task's runs that score above each threshold, averaged over tasks."""
    return _mean_over_tasks([np.sort(scores)[:, None] > thresholds for scores in scores_by_task])


def mean_curve(curves: Floats) -> Band:
    """Returns the mean of each column, over the rows (seeds) that are not NaN in it."""
    if not np.isnan(curves).any():
        return _mean_over_tasks([curves])
    band = np.full((3, curves.shape[1]), np.nan)
    for rows, columns in alike_columns(~np.isnan(curves)):
        if rows.any():
            band[:, columns] = _mean_over_tasks([curves[rows][:, columns]])
    return Band(*band)


def alike_columns(mask: NDArray[np.bool_]) -> list[tuple[NDArray[np.bool_], list[int]]]:
    """Returns each distinct column of a mask, with the indices of the columns that equal it."""
    found: dict[bytes, list[int]] = {}
    for index, column in enumerate(mask.T):
        found.setdefault(column.tobytes(), []).append(index)
    return [(mask[:, indices[0]], indices) for indices in found.values()]


def _mean_over_tasks(tasks: Sequence[Floats | NDArray[np.bool_]]) -> Band:
    value = np.mean([task.mean(0) for task in tasks], 0)
    if not _has_enough_seeds(tasks):
        return Band(value, value * np.nan, value * np.nan)
    # A report has thousands of bands, so this works in single precision, which suffices for
    # deviations, and sorts in place. `@` would start threads that cost more than they save.
    deviations = np.concatenate([task - task.mean(0) for task in tasks], dtype=np.float32)
    weights = [_weights(len(task), index)[:BAND_RESAMPLES].T for index, task in enumerate(tasks)]
    shares = np.ascontiguousarray(np.concatenate(weights) / len(tasks), np.float32)
    resampled = np.einsum("sp,sr->pr", deviations, shares, order="C")
    resampled.sort()
    low, high = (resampled[:, round(p / 100 * (BAND_RESAMPLES - 1))] for p in _PERCENTILES)
    return Band(value, value + low, value + high)


@functools.lru_cache(maxsize=512)
def _weights(seeds: int, stream: int) -> Floats:
    """Returns each seed's share of each resample, so that resampled means are one product."""
    generator = np.random.default_rng([seeds, stream])
    return generator.multinomial(seeds, np.full(seeds, 1 / seeds), RESAMPLES) / seeds


def _trimmed_mean(*tasks: Floats, axis: int = -1) -> Floats:
    return scipy.stats.trim_mean(np.concatenate(tasks, axis), 0.25, axis=axis)


def _exponent(number: float) -> int:
    return math.floor(math.log10(number))


def _has_enough_seeds(tasks: Sequence[Floats | NDArray[np.bool_]]) -> bool:
    return min(map(len, tasks)) >= MIN_SEEDS
