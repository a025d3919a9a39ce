"""Puts a group's seeds on one axis, and averages each metric over them."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from runners.reports import statistics
from runners.reports.runs import Run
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


def columns(run: Run) -> dict[str, Floats]:
    """Returns each metric that has a value on some line, with NaN on the other lines."""
    keys = dict.fromkeys(key for line in run.metrics for key in line if key != "iteration")
    found = {key: np.array([line.get(key) for line in run.metrics], float) for key in keys}
    if run.score_key in found:
        found = {RETURN: found[run.score_key], **found}
    if run.is_offline:
        del found["env_steps"]
    return {key: values for key, values in found.items() if not np.isnan(values).all()}


def mean_curves(runs: Sequence[Run]) -> Iterator[Curve]:
    seeds = [columns(run) for run in runs]
    axes = OFFLINE_AXES if any(run.is_offline for run in runs) else AXES
    for metric in dict.fromkeys(key for seed in seeds for key in seed if key not in axes):
        for axis in axes:
            lines = [_line(s[axis], s[metric]) for s in seeds if axis in s and metric in s]
            if lines := [line for line in lines if line.size]:
                x = thin(np.unique(np.concatenate([line[0] for line in lines])))
                # A seed counts only between its first and last points: nothing is extrapolated.
                values = np.array([np.interp(x, xs, ys, np.nan, np.nan) for xs, ys in lines])
                counts = (~np.isnan(values)).sum(0)
                yield Curve(metric, axis, x, statistics.mean_curve(values), counts)


def thin(values: Floats) -> Floats:
    """Keeps evenly spaced values, with the first and the last."""
    count = min(len(values), MAX_POINTS)
    return values[np.linspace(0, len(values) - 1, count).round().astype(int)]


def _line(x: Floats, y: Floats) -> Floats:
    return np.stack([x, y])[:, ~np.isnan(x + y)]
