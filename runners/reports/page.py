"""Writes a study into one HTML file, with its data, its scripts and plotly.js inside."""

import html
import json
import math
import string
from importlib import resources

import numpy as np

from runners.reports import curves, statistics, tables
from runners.reports.atari import human_scales
from runners.reports.comparisons import Comparison
from runners.reports.groups import differing_settings
from runners.reports.runs import Run
from runners.reports.statistics import Band, Floats
from runners.reports.study import Row, Study
from runners.support import extras

_SCRIPTS = ("tables.js", "figures.js", "report.js")


def plotly_script() -> str:
    return extras.require("plotly.offline", "report", "A report").get_plotlyjs()


def render(study: Study, title: str, plotly: str) -> str:
    data = json.dumps(_data(study), separators=(",", ":"), allow_nan=False)
    return string.Template(_asset("report.html")).substitute(
        title=html.escape(title),
        style=_asset("report.css"),
        # With no '<' in it, no name can close the element that holds the data.
        data=data.replace("<", "\\u003c"),
        plotly=plotly,
        script="\n".join(map(_asset, _SCRIPTS)),
    )


def _asset(name: str) -> str:
    return resources.files(__package__).joinpath("assets", name).read_text("utf-8")


def _data(study: Study) -> Row:
    return {
        "minSeeds": statistics.MIN_SEEDS,
        "groups": [group.label for group in study.groups],
        "tasks": [_task(study, task) for task in study.tasks],
        "cells": [{**cell, **_seeds_and_means(runs)} for cell, runs in study.cells()],
        "comparisons": [_comparison(comparison) for comparison in study.comparisons()],
        "runs": list(tables.run_rows(study)),
        "cautions": list(study.cautions()),
    }


def _task(study: Study, name: str) -> Row:
    settings = differing_settings(study.groups, name)
    return {"name": name, "human": human_scales().get(name), "settings": settings}


def _seeds_and_means(runs: list[Run]) -> Row:
    means: dict[str, Row] = {}
    for metric, axis, x, band, counts in curves.mean_curves(runs):
        means.setdefault(metric, {})[axis] = {**_line(x, band), "seeds": counts.tolist()}
    seeds = [
        {
            "name": run.name,
            "columns": {key: _short(curves.thin(y)) for key, y in curves.columns(run).items()},
        }
        for run in runs
    ]
    return {"seeds": seeds, "means": means}


def _comparison(comparison: Comparison) -> Row:
    ranking = [
        {"group": label, "estimate": estimate, "runs": sum(map(len, comparison.scores[label]))}
        for label, estimate in comparison.ranking().items()
    ]
    index = {row["group"]: place for place, row in enumerate(ranking)}
    return {
        "tasks": comparison.tasks,
        "unit": comparison.unit,
        "ranking": ranking,
        "improvements": [
            (index[label], index[rival], _short(np.array(estimate, float)))
            for label, rival, estimate in comparison.improvements()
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
