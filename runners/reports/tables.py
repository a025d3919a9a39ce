"""A study's numbers as flat rows."""

import math
from collections.abc import Iterator, Sequence

from runners.reports.comparisons import Comparison, human_scale
from runners.reports.groups import differing_settings
from runners.reports.statistics import Estimate
from runners.reports.study import Row, Study


def run_rows(study: Study) -> Iterator[Row]:
    for cell in study.cells():
        scoring = cell.scoring
        scale = human_scale(scoring)
        for run in cell.runs:
            score, steps = scoring.score(run), scoring.scored_steps(run)
            yield {
                **cell.names,
                "seed": run.seed,
                "score": score,
                "human_normalised": scale.normalise(score) if scale and score is not None else None,
                "scored_by": None if score is None else scoring.key,
                "scored_from": steps[0] if steps else None,
                "scored_to": steps[-1] if steps else None,
                "env_steps": run.env_steps,
                "iterations": run.log.length,
                "planned_iterations": run.planned_iterations or None,
                "status": scoring.status(run),
                "run": run.name,
            }


def metric_rows(study: Study) -> Iterator[Row]:
    for cell in study.cells():
        for run in cell.runs:
            for line in run.metrics:
                yield {**cell.names, "seed": run.seed, "run": run.name, **line}


def curve_rows(study: Study) -> Iterator[Row]:
    for cell in study.cells():
        for metric, axis, x, band, seeds, total in cell.mean_curves():
            key = cell.scoring.key if metric == study.metric else metric
            for position, count, *point in zip(x.tolist(), seeds.tolist(), *band, strict=True):
                where = {"metric": metric, "key": key, "axis": axis, "x": position}
                yield {**cell.names, **where, **_point("mean", point), "seeds": count, "of": total}


def score_rows(study: Study) -> Iterator[Row]:
    for comparison in study.comparisons:
        scope = _scope(comparison)
        for label, (rank, estimate, mean, runs) in comparison.ranking.items():
            numbers = {
                **_point("iqm", estimate),
                "mean": mean,
                "runs": runs.scored,
                "of": runs.total,
            }
            yield {**scope, "group": label, "rank": rank, **numbers}


def improvement_rows(study: Study) -> Iterator[Row]:
    for comparison in study.comparisons:
        for label, rival, estimate in comparison.improvements():
            reverse = Estimate(1 - estimate.value)
            if estimate.low is not None and estimate.high is not None:
                reverse = reverse._replace(low=1 - estimate.high, high=1 - estimate.low)
            for own, other, chance in ((label, rival, estimate), (rival, label, reverse)):
                pair = {"group": own, "over": other}
                yield {**_scope(comparison), **pair, **_point("probability", chance)}


def profile_rows(study: Study) -> Iterator[Row]:
    for comparison in study.comparisons:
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
    steps = {own.basis and own.basis.step for own in comparison.scorings}
    return {
        "tasks": ", ".join(comparison.tasks),
        "unit": comparison.unit,
        "scored_by": comparison.scorings[0].key,
        "step": steps.pop() if len(steps) == 1 else None,
        "basis": comparison.basis,
    }


def _point(name: str, numbers: Sequence[float | None]) -> Row:
    plain = (None if number is None or math.isnan(number) else float(number) for number in numbers)
    return dict(zip((name, "low", "high"), plain, strict=True))
