"""A study's numbers as flat rows."""

import math
from collections.abc import Iterator, Sequence

from runners.reports import curves
from runners.reports.atari import human_scales
from runners.reports.comparisons import Comparison
from runners.reports.groups import differing_settings
from runners.reports.statistics import Estimate
from runners.reports.study import Row, Study


def run_rows(study: Study) -> Iterator[Row]:
    for cell, runs in study.cells():
        scale = human_scales().get(runs[0].game or "")
        for run in runs:
            score = run.score
            yield {
                **cell,
                "seed": run.seed,
                "score": score,
                "human_normalised": scale.normalise(score) if scale and score is not None else None,
                "scored_by": None if score is None else run.score_key,
                "env_steps": run.env_steps,
                "iterations": run.log.length,
                "planned_iterations": run.planned_iterations or None,
                "status": run.status,
                "run": run.name,
            }


def metric_rows(study: Study) -> Iterator[Row]:
    for cell, runs in study.cells():
        for run in runs:
            for line in run.metrics:
                yield {**cell, "seed": run.seed, "run": run.name, **line}


def curve_rows(study: Study) -> Iterator[Row]:
    for cell, runs in study.cells():
        for metric, axis, x, band, seeds in curves.mean_curves(runs):
            for position, count, *point in zip(x.tolist(), seeds.tolist(), *band, strict=True):
                where = {"metric": metric, "axis": axis, "x": position}
                yield {**cell, **where, **_point("mean", point), "seeds": count}


def score_rows(study: Study) -> Iterator[Row]:
    for comparison in study.comparisons():
        for label, estimate in comparison.ranking().items():
            runs = sum(map(len, comparison.scores[label]))
            yield {**_scope(comparison), "group": label, **_point("iqm", estimate), "runs": runs}


def improvement_rows(study: Study) -> Iterator[Row]:
    for comparison in study.comparisons():
        for label, rival, estimate in comparison.improvements():
            reverse = Estimate(1 - estimate.value)
            if estimate.low is not None and estimate.high is not None:
                reverse = reverse._replace(low=1 - estimate.high, high=1 - estimate.low)
            for own, other, chance in ((label, rival, estimate), (rival, label, reverse)):
                pair = {"group": own, "over": other}
                yield {**_scope(comparison), **pair, **_point("probability", chance)}


def profile_rows(study: Study) -> Iterator[Row]:
    for comparison in study.comparisons():
        for label, thresholds, band in comparison.profiles():
            for threshold, *point in zip(thresholds.tolist(), *band, strict=True):
                where = {"group": label, "threshold": threshold}
                yield {**_scope(comparison), **where, **_point("share_above", point)}


def setting_rows(study: Study) -> Iterator[Row]:
    for task in study.tasks:
        for row in differing_settings(study.groups, task):
            for label, value in row["values"].items():
                yield {"group": label, "task": task, "setting": row["setting"], "value": value}


TABLES = {
    "runs": run_rows,
    "metrics": metric_rows,
    "curves": curve_rows,
    "scores": score_rows,
    "improvement": improvement_rows,
    "profiles": profile_rows,
    "settings": setting_rows,
}


def _scope(comparison: Comparison) -> Row:
    return {"tasks": ", ".join(comparison.tasks), "unit": comparison.unit}


def _point(name: str, numbers: Sequence[float | None]) -> Row:
    plain = (None if number is None or math.isnan(number) else float(number) for number in numbers)
    return dict(zip((name, "low", "high"), plain, strict=True))
