"""Ranks a search's finalists on their fresh seeds, as a report ranks its groups."""

import dataclasses
from collections.abc import Iterator
from pathlib import Path

from runners.reports import groups
from runners.reports.comparisons import Comparison
from runners.reports.inputs import Inputs, find_runs
from runners.reports.logged_run import LoggedRun
from runners.reports.study import Study
from runners.storage.searches import FRESH, Finalist, Search


def judge(base_dir: Path, search: Search) -> Study:
    """Gives the finalists their standings, and sorts them. Returns the study of their runs.

    It leaves out the finalists and the seeds that only an earlier command had.
    """
    found = find_runs(sorted(base_dir / FRESH / own.name for own in search.finalists))
    runs = _on_the_grids_tasks(
        [run for run in found.runs if run.seed in search.fresh_seeds], search
    )
    # The search has refused any change of code that the user did not allow.
    study = Study.of(Inputs(runs, found.flaws), allow_code_change=True)
    if (deciding := _deciding(study)) is None:
        return study
    for finalist in search.finalists:
        _fill_in(finalist, deciding, study)
    places = {name: place for place, name in enumerate(deciding.ranking)}
    search.finalists.sort(key=lambda own: (not own.scores, places.get(own.name, len(places))))
    search.scored_by = deciding.scorings[0].key
    pooled = f" The tasks are pooled by their {deciding.unit}." if len(deciding.tasks) > 1 else ""
    search.basis = deciding.basis + pooled
    return study


def verdict(search: Search) -> str:
    """Names the winner, and those that tie with it."""
    if (winner := search.winner) is None:
        return ""
    tied = [own.name for own in search.finalists if own.rank == "=1" and own is not winner]
    tie = f", in a tie with {' and '.join(tied)}" if tied else ""
    return f"{winner.name} wins on fresh seeds{tie}."


def _on_the_grids_tasks(runs: list[LoggedRun], search: Search) -> list[LoggedRun]:
    """A space may vary the environment, and a grid the method. The grid's points stay the tasks."""
    labels = [run.task for run in groups.with_labels(runs)]
    points = [Path(run.name).parent.name if len(search.tasks) > 1 else run.task for run in runs]
    agree = len(set(labels)) == len(set(zip(labels, points, strict=True))) == len(search.tasks)
    tasks = labels if agree else points if len(search.tasks) > 1 else points[:1] * len(runs)
    return [
        dataclasses.replace(run, task=task, task_arguments={})
        for run, task in zip(runs, tasks, strict=True)
    ]


def _deciding(study: Study) -> Comparison | None:
    """A task on which all runs tie is not pooled. If that leaves just one task, it decides."""
    on_each_task = sorted(study.on_each_task(), key=lambda own: len(set(_scores(own))) == 1)
    return study.across_tasks() or next(iter(on_each_task), None)


def _scores(comparison: Comparison) -> Iterator[float]:
    return (score for by_task in comparison.scores.values() for own in by_task for score in own)


def _fill_in(finalist: Finalist, deciding: Comparison, study: Study) -> None:
    name, scorings = finalist.name, study.scorings.values()
    if (standing := deciding.ranking.get(name)) is None:
        finalist.scores = []
        return
    has_scores = all(own.count(name).scored for own in scorings)
    finalist.scores = [own.scores[name] for own in scorings] if has_scores else []
    finalist.rank, finalist.runs = standing.rank, str(standing.runs)
    finalist.estimate = list(standing.estimate)
    finalist.on_tasks = {
        own.tasks[0]: own.ranking[name].estimate.texts()[0]
        for own in study.on_each_task()
        if len(study.tasks) > 1 and name in own.ranking
    }
