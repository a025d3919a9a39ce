"""Ranks a search's finalists on their fresh seeds, as a report ranks its groups."""

from collections.abc import Iterator
from pathlib import Path

from runners.reports.comparisons import Comparison
from runners.reports.inputs import Inputs, find_runs
from runners.reports.study import Study
from runners.storage.searches import FRESH, Finalist, Search


def judge(base_dir: Path, search: Search) -> Study:
    """Gives the finalists their standings, and sorts them. Returns the study of their runs.

    It leaves out the finalists and the seeds that only an earlier command had.
    """
    found = find_runs(sorted(base_dir / FRESH / own.name for own in search.finalists))
    runs = [run for run in found.runs if run.seed in search.fresh_seeds]
    study = Study.of(Inputs(runs, found.flaws))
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
    finalist.estimate = list(standing.estimate) if standing.runs.scored else []
    finalist.on_tasks = {
        own.tasks[0]: own.ranking[name].texts()[0]
        for own in study.on_each_task()
        if len(study.tasks) > 1 and own.count(name).scored
    }
