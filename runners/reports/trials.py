"""Tells a search's runs by their folders, which are [fresh/]TRIAL/[TASK/]seed_N."""

import collections
import dataclasses
import os
import re
from pathlib import Path
from typing import NamedTuple

from runners.reports.logged_run import TRIAL, LoggedRun
from runners.storage import searches
from runners.storage.searches import FRESH, START


class _Place(NamedTuple):
    search: Path
    is_fresh: bool
    trial: str
    task: str


def named(runs: list[LoggedRun]) -> list[LoggedRun]:
    """Labels runs by their trials. One drawn number would tell them apart, and hide the others.

    Trials were chosen by their scores, so only their fresh seeds are scored.
    """
    places = {run: place for run in runs if (place := _place(run))}
    if not places:
        return runs
    top = os.path.commonpath([place.search for place in places.values()])
    # A search's grid may hold one environment twice, with two settings of the agent.
    folders = collections.defaultdict[str, set[str]](set)
    for run, place in places.items():
        folders[_task(run, place)].add(place.task)

    def renamed(run: LoggedRun, place: _Place) -> LoggedRun:
        grid = {"grid": place.task} if len(folders[_task(run, place)]) > 1 else {}
        return dataclasses.replace(
            run,
            label=(place.search.relative_to(top) / place.trial).as_posix(),
            left_out=run.left_out if place.is_fresh else TRIAL,
            task_arguments={**(run.task_arguments or {}), **grid},
            code={},  # A search refuses any change of it that its user did not allow.
        )

    return [renamed(run, places[run]) if run in places else run for run in runs]


def _task(run: LoggedRun, place: _Place) -> str:
    return f"{place.search} {run.task} {run.task_arguments}"


def _place(run: LoggedRun) -> _Place | None:
    if run.seed is None:
        return None
    parents = Path(run.name).resolve().parents[:2]
    for trial in (own for own in parents if re.fullmatch(rf"trial_\d{{3,}}|{START}", own.name)):
        task = "" if trial == parents[0] else parents[0].name
        if (trial.parent / searches.RECORD).is_file():
            return _Place(trial.parent, False, trial.name, task)
        if trial.parent.name == FRESH:
            return _Place(trial.parent.parent, True, trial.name, task)
    return None
