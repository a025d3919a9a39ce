"""Puts a group's seeds on one axis, and averages each metric over them."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from runners.reports import statistics
from runners.reports.runs import LoggedRun
from runners.reports.statistics import Band, Floats

AXES = ("env_steps", "wall_seconds")
OFFLINE_AXES = ("updates", "wall_seconds")
RETURN = "return"  # Whichever of eval_return and train_return gives a run its score.
MAX_POINTS = 250


class Curve(NamedTuple):
    metric: str
    axis: str
    x: Floats
    band: Band
    seeds: NDArray[np.int64]


def columns(run: LoggedRun) -> dict[str, Floats]:
    """Returns each metric that has a value on some line, with NaN on the other lines."""
    found = {RETURN: run.log.column(run.score_key), **run.log.columns}
    unwanted = ("iteration", "env_steps") if run.is_offline else ("iteration",)
    return {k: v for k, v in found.items() if k not in unwanted and not np.isnan(v).all()}


def axes_of(runs: Sequence[LoggedRun]) -> tuple[str, str]:
    return OFFLINE_AXES if any(run.is_offline for run in runs) else AXES


def mean_curves(runs: Sequence[LoggedRun], points: int = MAX_POINTS) -> Iterator[Curve]:
    seeds, axes = [columns(run) for run in runs], axes_of(runs)
    for metric in dict.fromkeys(key for seed in seeds for key in seed if key not in axes):
        for axis in axes:
            if curve := mean_curve(seeds, metric, axis, points):
                yield curve


def mean_curve(
    seeds: Sequence[dict[str, Floats]], metric: str, axis: str, points: int = MAX_POINTS
) -> Curve | None:
    """Takes each seed's `columns`. Returns None if none of them has the metric on that axis."""
    lines = [_line(seed[axis], seed[metric]) for seed in seeds if axis in seed and metric in seed]
    if not (lines := [line for line in lines if line.size]):
        return None
    x = thin(np.unique(np.concatenate([line[0] for line in lines])), points)
    # A seed counts only between its first and last points: nothing is extrapolated.
    values = np.array([np.interp(x, xs, ys, np.nan, np.nan) for xs, ys in lines])
    return Curve(metric, axis, x, statistics.mean_curve(values), (~np.isnan(values)).sum(0))


def thin(values: NDArray[Any], points: int) -> NDArray[Any]:
    """Keeps evenly spaced values, with the first and the last."""
    return values[np.linspace(0, len(values) - 1, min(len(values), points)).round().astype(int)]


def _line(x: Floats, y: Floats) -> Floats:
    return np.stack([x, y])[:, ~np.isnan(x + y)]
