"""Puts a group's seeds on one axis, and averages each metric over them."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from runners.reports import statistics
from runners.reports.logged_run import DIVERGED, REPEAT, TRIAL, LoggedRun
from runners.reports.scoring import RETURN, Scoring, direction
from runners.reports.statistics import Band, Floats

AXES = ("env_steps", "wall_seconds")
OFFLINE_AXES = ("updates", "wall_seconds")
MAX_POINTS = 250


class Curve(NamedTuple):
    """`seeds` counts the runs that have a value at each point, of the `total` that should."""

    metric: str
    axis: str
    x: Floats
    band: Band
    seeds: NDArray[np.int64]
    total: int


@dataclass(frozen=True)
class Cell:
    """The runs of one group on one task."""

    group: str
    scoring: Scoring

    @property
    def names(self) -> dict[str, Any]:
        return {"group": self.group, "task": self.scoring.task}

    @property
    def runs(self) -> list[LoggedRun]:
        return list(self.scoring.runs[self.group])

    @functools.cached_property
    def drawn(self) -> list[LoggedRun]:
        """A search's finalist is drawn by its fresh seeds, as it is scored."""
        runs = [run for run in self.runs if run.left_out != REPEAT]
        return [run for run in runs if run.left_out != TRIAL] or runs

    @property
    def axes(self) -> tuple[str, str]:
        return OFFLINE_AXES if any(run.is_offline for run in self.drawn) else AXES

    def columns(self, run: LoggedRun) -> dict[str, Floats]:
        """Returns each metric that has a value on some line, with NaN on the other lines."""
        found = {
            RETURN: run.values(self.scoring.key),
            **{k: run.values(k) for k in run.log.columns},
        }
        unwanted = ("iteration", "env_steps") if run.is_offline else ("iteration",)
        return {k: v for k, v in found.items() if k not in unwanted and not np.isnan(v).all()}

    def mean_curves(self, points: int = MAX_POINTS) -> Iterator[Curve]:
        logged = dict.fromkeys(key for run in self.drawn for key in self.columns(run))
        for metric in (key for key in logged if key not in self.axes):
            for axis in self.axes:
                if curve := self.mean_curve(metric, axis, points):
                    yield curve

    def mean_curve(self, metric: str, axis: str, points: int = MAX_POINTS) -> Curve | None:
        """Returns None if no run has the metric on that axis."""
        key = self.scoring.key if metric == RETURN else metric
        lines = [_line(run.log.column(axis), run.values(key)) for run in self.drawn]
        if not (x := thin(np.unique(np.concatenate([xs for xs, _ in lines])), points)).size:
            return None
        values, seeds = np.full((len(lines), len(x)), np.nan), np.zeros(len(x), np.int64)
        for row, run, (xs, ys) in zip(values, self.drawn, lines, strict=True):
            # Without those that stopped at their best or diverged, a mean of returns would mislead.
            keeps_its_last = xs.size and run.has_stopped_early and direction(key) > 0
            if xs.size:
                row[:] = np.interp(x, xs, ys, np.nan, ys[-1] if keeps_its_last else np.nan)
            seeds += ~np.isnan(row)
            if run.ending == DIVERGED and direction(key) > 0:
                row[x > xs.max(initial=-np.inf)] = self.scoring.worst(key)
        return Curve(metric, axis, x, statistics.mean_curve(values), seeds, len(lines))


def thin(values: NDArray[Any], points: int) -> NDArray[Any]:
    """Keeps evenly spaced values, with the first and the last."""
    return values[np.linspace(0, len(values) - 1, min(len(values), points)).round().astype(int)]


def _line(x: Floats, y: Floats) -> Floats:
    return np.stack([x, y])[:, ~np.isnan(x + y)]
