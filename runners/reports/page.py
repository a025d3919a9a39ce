"""Writes a study into one HTML file. Its scripts draw the numbers, and estimate nothing."""

import base64
import html
import json
import math
import string
import zlib
from importlib import resources

import numpy as np

from runners.reports import curves, notes, scoring, search_data, statistics, tables
from runners.reports.comparisons import Comparison, human_scale
from runners.reports.curves import Cell
from runners.reports.groups import differing_settings
from runners.reports.logged_run import LoggedRun
from runners.reports.statistics import Band, Floats
from runners.reports.study import Row, Study
from runners.support import extras

# A section's script adds to the lists in state.js, and report.js then draws them all.
_SECTIONS = ("search", "curves", "scores", "details")
_SCRIPTS = ("state", "cards", "tables", "figures", *_SECTIONS, "report")
LEADERS = 12
# Pairs grow with the square of the groups, so above this only the leaders meet every rival.
_MOST_GROUPS_FOR_ALL_PAIRS = 40
# A number takes about three bytes of the file.
_MOST_CURVE_NUMBERS = 2_400_000
_FEWEST_POINTS = 25


def plotly_script() -> str:
    return extras.require("plotly.offline", "report", "A report").get_plotlyjs()


def render(study: Study, title: str) -> str:
    data = json.dumps(collect(study), separators=(",", ":"), allow_nan=False)
    return string.Template(_asset("report.html")).substitute(
        title=html.escape(title),
        style=_asset("report.css"),
        data=base64.b64encode(zlib.compress(data.encode())).decode(),
        plotly=plotly_script(),
        script="\n".join(_asset(f"{name}.js") for name in _SCRIPTS),
    )


def _asset(name: str) -> str:
    return resources.files(__package__).joinpath("assets", name).read_text("utf-8")


def collect(study: Study) -> Row:
    points, runs, pooled = _points_per_curve(study), study.runs(), study.across_tasks()
    return {
        "minSeeds": statistics.MIN_SEEDS,
        "points": points if any(run.log.length > points for run in runs) else None,
        "groups": [group.label for group in study.groups],
        "leaders": study.best_first()[:LEADERS],
        "pooled": pooled and _key(pooled),
        "tasks": [_task(study, task) for task in study.tasks],
        "cells": [_cell(cell, points) for cell in study.cells()],
        "comparisons": [_comparison(comparison) for comparison in study.comparisons],
        "runs": list(tables.run_rows(study)),
        "settings": {run.name: sorted({*run.bindings.values(), *run.incidental}) for run in runs},
        "searches": [search_data.collect(*own) for own in study.searches.items()],
        "cautions": list(notes.of_study(study)),
    }


def _points_per_curve(study: Study) -> int:
    """Returns as many as keep the page small. A short log leaves its share to the longer ones."""
    series, lengths = [], []
    for runs in (cell.drawn for cell in study.cells()):
        metrics = max(len(run.log.columns) for run in runs)
        per_mean = 3 if len(runs) >= statistics.MIN_SEEDS else 1
        series.append(metrics * (len(runs) + per_mean * len(curves.AXES)))
        lengths.append(max(run.log.length for run in runs))
    choices = range(curves.MAX_POINTS, _FEWEST_POINTS, -1)
    fitting = (n for n in choices if np.minimum(lengths, n) @ series <= _MOST_CURVE_NUMBERS)
    return next(fitting, _FEWEST_POINTS)


def _task(study: Study, name: str) -> Row:
    settings = differing_settings(study.groups, name)
    return {"name": name, "human": human_scale(study.scorings[name]), "settings": settings}


def _cell(cell: Cell, points: int) -> Row:
    means: dict[str, Row] = {}
    for metric, axis, x, band, counts, total in cell.mean_curves(points):
        line = {**_line(x, band), "seeds": counts.tolist(), "total": total}
        means.setdefault(metric, {})[axis] = line
    told = (note(cell.scoring, cell.group) for note in (notes.shortfall, notes.early_stops))
    return {
        **cell.names,
        "seeds": [
            {"name": run.name, "seed": run.seed, "parts": _parts(cell, run, points)}
            for run in cell.drawn
        ],
        "means": means,
        "returnName": scoring.name_of(cell.scoring.key),
        "note": " ".join(filter(None, told)) or None,
    }


def _parts(cell: Cell, run: LoggedRun, points: int) -> list[Row]:
    """Thins together the metrics that have values on the same lines, so a rare one keeps its."""
    if not (columns := cell.columns(run)):
        return []
    keys, axes = list(columns), [axis for axis in cell.axes if axis in columns]
    parts = []
    for has_value, indices in statistics.alike_columns(~np.isnan(list(columns.values())).T):
        lines = curves.thin(np.flatnonzero(has_value), points)
        own = [*axes, *(keys[index] for index in indices)]
        parts.append({key: _short(columns[key][lines]) for key in own})
    return parts


def _key(comparison: Comparison) -> str:
    return f"{', '.join(comparison.tasks)}: {comparison.unit}"


def _comparison(comparison: Comparison) -> Row:
    ranking = comparison.ranking
    places = {label: place for place, label in enumerate(ranking)}
    leaders = set(list(ranking)[:LEADERS]) if len(ranking) > _MOST_GROUPS_FOR_ALL_PAIRS else None
    return {
        "key": _key(comparison),
        "tasks": comparison.tasks,
        "unit": comparison.unit,
        "basis": comparison.basis,
        "ranking": [
            {
                "group": label,
                "estimate": own.estimate,
                "texts": own.texts(),
                "rank": own.rank,
                "runs": str(own.runs),
            }
            for label, own in ranking.items()
        ],
        "improvements": [
            (places[label], places[rival], [p and round(p, 5) for p in estimate])
            for label, rival, estimate in comparison.improvements(leaders)
        ],
        "profiles": [{"group": label, **_line(x, y)} for label, x, y in comparison.profiles()],
    }


def _line(x: Floats, band: Band) -> Row:
    return {"x": _short(x), **{key: _short(values) for key, values in band._asdict().items()}}


def _short(values: Floats) -> list[float | None]:
    """Five digits are more than a figure shows, and keep the file small. Counts stay exact."""
    digits = np.floor(np.log10(np.abs(values).clip(1e-30))) + 1
    scale = 10 ** (5 - digits).clip(0)
    return [None if math.isnan(x) else x for x in (np.round(values * scale) / scale).tolist()]
