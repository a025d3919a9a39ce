"""The estimates of Agarwal et al. (2021), with 95% intervals that hold for few seeds.

Their percentile bootstrap is too narrow there. The chance is in the seeds, and the tasks stay as
they are. docs/intervals.md has each method, and `benchmarks.coverage` measures it.
"""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import optimize, special

Floats = NDArray[np.float64]
Scores = Sequence[Sequence[float]]

# Two seeds would give an interval that is 13 times as wide as their range.
MIN_SEEDS = 3
RESAMPLES = 2_000
_TAIL = 0.025
_Z = float(special.ndtri(1 - _TAIL))
# So many symmetric scores all lie on one side of the true IQM under 1% of the time.
_SCORES_THAT_BRACKET = 8
# However well the seeds agree, a share keeps the variance of about this many that do not.
_UNSEEN_RUNS = 2
# How much the count that was seen adds to a binomial tail. Clopper and Pearson's 1 is needlessly
# wide, and mid-p's half may cover too seldom. With this, neither end misses over 3.4% of the time.
_TIE_WEIGHT = 0.75


class Estimate(NamedTuple):
    """`low` and `high` are None if a task has fewer than `MIN_SEEDS` scores."""

    value: float
    low: float | None = None
    high: float | None = None

    def texts(self) -> list[str]:
        """Writes the value and its interval's ends, if any, to two digits of the interval's width.

        Later digits would only be noise. Whole numbers keep three digits, so that 497 never reads
        as 500.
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
    """Returns the mean of all the scores, less the lowest and highest quarter (rounded down).

    Each task weighs the same. If their numbers of seeds differ, exact quarters of that weight go.
    """
    tasks = [np.sort(np.asarray(scores, float)) for scores in scores_by_task if len(scores)]
    if not tasks:
        raise ValueError("An interquartile mean needs at least one score.")
    pooled = np.sort(np.concatenate(tasks))
    middle = pooled[len(pooled) // 4 : len(pooled) - len(pooled) // 4]
    value = float(middle.mean())
    seeds = np.array([len(task) for task in tasks])
    weights = np.repeat(seeds.mean() / seeds, seeds)
    if np.ptp(seeds):
        value += float(_middle_half_mean(np.concatenate(tasks) - value, weights))
        ranks = np.cumsum(weights[np.argsort(np.concatenate(tasks))]) / len(pooled)
        middle = pooled[np.searchsorted(ranks, (0.25, 0.75))]
    if seeds.min() < MIN_SEEDS:
        return Estimate(value)

    deviations = np.concatenate(tasks) - value
    counts = np.hstack([_resampled_counts(len(task), index) for index, task in enumerate(tasks)])
    resampled = _middle_half_mean(deviations, counts * weights)
    low, median, high = np.quantile(resampled, (_TAIL, 0.5, 1 - _TAIL))
    widening = _widening([task.clip(middle[0], middle[-1]) for task in tasks])
    low, high = (median + widening * (end - median) for end in (low, high))
    # Resamples show the skew, but repeat the sample's bias. So the same width also goes around the
    # sample's own middle half.
    own, reach = _middle_half_mean(deviations, weights), (high - low) / 2
    low, high = value + min(low, own - reach, 0), value + max(high, own + reach, 0)
    if len(pooled) >= _SCORES_THAT_BRACKET:
        low, high = max(low, min(pooled[0], value)), min(high, max(pooled[-1], value))
    return Estimate(value, float(low), float(high))


def probability_of_improvement(ours: Scores, theirs: Scores) -> Estimate:
    """Returns the chance that a run of ours beats one of theirs on a random task. A tie is half."""
    wins = [
        (np.sign(np.subtract.outer(sorted(own), sorted(other))) + 1) / 2
        for own, other in zip(ours, theirs, strict=True)
    ]
    value = float(np.mean([task.mean() for task in wins]))
    seeds = [min(task.shape) for task in wins]
    if min(seeds) < MIN_SEEDS:
        return Estimate(value)
    # DeLong's variance: that of each side's mean, over its own runs' shares of wins.
    variance = sum(_variance_of_mean(task.mean(axis)) for task in wins for axis in (0, 1))
    return Estimate(value, *_share_interval(value, float(variance) / len(wins) ** 2, seeds))


def performance_profile(scores_by_task: Scores, thresholds: Floats) -> Band:
    """Returns the share of a task's runs that score above each threshold, averaged over tasks."""
    tasks = [np.asarray(scores)[:, None] > thresholds for scores in scores_by_task]
    value, seeds = np.mean([task.mean(0) for task in tasks], 0), list(map(len, tasks))
    if min(seeds) < MIN_SEEDS:
        return Band(value, value * np.nan, value * np.nan)
    variance = np.sum([_variance_of_mean(task) for task in tasks], 0) / len(tasks) ** 2
    ends = [_share_interval(*point, seeds) for point in zip(value, variance, strict=True)]
    return Band(value, *np.reshape(ends, (-1, 2)).T)


def mean_curve(curves: Floats) -> Band:
    """Returns the mean of each column, over the rows (seeds) that are not NaN in it."""
    has_value = ~np.isnan(curves)
    seeds = has_value.sum(0)
    with np.errstate(invalid="ignore", divide="ignore"):
        value = np.where(has_value, curves, 0).sum(0) / seeds
        deviations = np.where(has_value, curves - value, 0)
        squares = deviations * deviations
        spread = squares.sum(0)
        # A report has thousands of bands, and a band has few distinct numbers of seeds.
        quantiles = np.array([_student(count - 1) for count in range(len(curves) + 1)])
        quantiles[:MIN_SEEDS] = np.nan
        reach = quantiles[seeds] * np.sqrt(spread / (seeds * (seeds - 1)))
        # Student's interval falls short on the side of a long tail, such as one failed seed makes.
        # For scores of 0 and 1, this is the shift of Wilson's interval.
        skew = np.where(spread > 0, (squares * deviations).sum(0) / spread, 0)
        shift = _Z**2 / 2 * skew / seeds
    return Band(value, value - reach + shift.clip(max=0), value + reach + shift.clip(min=0))


def alike_columns(mask: NDArray[np.bool_]) -> list[tuple[NDArray[np.bool_], list[int]]]:
    """Returns each distinct column of a mask, with the indices of the columns that equal it."""
    found: dict[bytes, list[int]] = {}
    for index, column in enumerate(mask.T):
        found.setdefault(column.tobytes(), []).append(index)
    return [(mask[:, indices[0]], indices) for indices in found.values()]


@functools.lru_cache(maxsize=512)
def _resampled_counts(seeds: int, stream: int) -> Floats:
    """Returns how often each of a task's sorted scores is in each resample.

    The lowest and the highest are drawn half as often again, for the tails that few seeds miss.
    """
    weights = np.ones(seeds)
    weights[[0, -1]] += 0.5
    generator = np.random.default_rng([seeds, stream])
    return generator.multinomial(seeds, weights / weights.sum(), RESAMPLES).astype(float)


def _middle_half_mean(scores: Floats, counts: Floats) -> Floats:
    """Trims exact quarters, as the true IQM does, from each row of counts of the scores."""
    order = np.argsort(scores)
    ranks = np.cumsum(counts[..., order], -1) / len(scores)
    # `@` would start threads that cost more than they save.
    return 2 * np.einsum("...s,s", np.diff(ranks.clip(0.25, 0.75), prepend=0.25), scores[order])


def _widening(winsorized: Sequence[Floats]) -> float:
    """Returns the factor that turns a bootstrap's normal interval into Welch's."""
    seeds = np.array([len(task) for task in winsorized])
    spreads = np.array([_variance_of_mean(task - task[0]) for task in winsorized])
    shares = spreads / spreads.sum() if spreads.any() else np.full(len(seeds), 1 / len(seeds))
    degrees_of_freedom = 1 / (shares**2 / (seeds - 1)).sum()
    return _student(degrees_of_freedom) / _Z / math.sqrt((shares * (seeds - 1) / seeds).sum())


def _share_interval(share: float, variance: float, seeds: Sequence[int]) -> tuple[float, float]:
    """Returns the binomial interval of as many trials as would give a share this variance.

    They are never fewer than the runs, since no runs vary more than tosses of one coin do.
    """
    runs = len(seeds) ** 2 / sum(1 / count for count in seeds)
    gain = (runs * share * (1 - share) + _UNSEEN_RUNS) / (runs**2 * variance + _UNSEEN_RUNS)
    trials = runs * max(gain, 1)
    successes, failures = trials * share, trials * (1 - share)
    return _lowest_chance(successes, failures), 1 - _lowest_chance(failures, successes)


@functools.lru_cache(maxsize=4096)
def _lowest_chance(successes: float, failures: float) -> float:
    """Returns the lower end of a binomial interval."""

    def excess(chance: float) -> float:
        as_many = special.betainc(successes, failures + 1, chance)
        more = special.betainc(successes + 1, failures, chance) if failures else 0
        return more + _TIE_WEIGHT * (as_many - more) - _TAIL

    return optimize.brentq(excess, 0, successes / (successes + failures)) if successes else 0.0


@functools.lru_cache(maxsize=4096)
def _student(degrees_of_freedom: float) -> float:
    return float(special.stdtrit(degrees_of_freedom, 1 - _TAIL))


def _variance_of_mean(rows: Floats | NDArray[np.bool_]) -> Floats:
    return rows.var(0, ddof=1) / len(rows)


def _exponent(number: float) -> int:
    return math.floor(math.log10(number))
