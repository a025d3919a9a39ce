"""Tells a search's runs by their folders, which are [fresh/]TRIAL/[TASK/]seed_N."""

import collections
import dataclasses
import os
import re
from pathlib import Path
from typing import NamedTuple

from runners.reports.logged_run import TRIAL, UNRECORDED, LoggedRun
from runners.run_spec.settings import Place, Setting
from runners.storage import searches
from runners.storage.searches import FRESH, START


class _Place(NamedTuple):
    search: Path
    is_fresh: bool
    trial: str
    task: str


class _Task(NamedTuple):
    name: str
    arguments: dict[str, str]
    game: str | None


def named(runs: list[LoggedRun]) -> list[LoggedRun]:
    """Labels runs by their trials. One drawn number would tell them apart, and hide the others.

    Trials were chosen by their scores, so only their fresh seeds are scored.
    """
    places = {run: place for run in runs if (place := _place(run))}
    if not places:
        return runs
    top = os.path.commonpath([place.search for place in places.values()])
    points = collections.defaultdict[tuple[Path, str], list[LoggedRun]](list)
    for run, place in places.items():
        points[place.search, place.task].append(run)
    tasks = {point: _shared_task(own) for point, own in points.items()}
    # A search's grid may hold one environment twice, with two settings of the agent.
    uses = collections.Counter((search, str(task)) for (search, _), task in tasks.items())

    def renamed(run: LoggedRun, place: _Place) -> LoggedRun:
        task = tasks[place.search, place.task]
        grid = {"grid": place.task} if uses[place.search, str(task)] > 1 else {}
        return dataclasses.replace(
            run,
            task=task.name,
            game=task.game,
            label=(place.search.relative_to(top) / place.trial).as_posix(),
            left_out=run.left_out if place.is_fresh else TRIAL,
            task_arguments=task.arguments | grid,
            bindings=run.bindings | _searched_arguments(run, task),
            code={},  # A search refuses any change of it that its user did not allow.
        )

    return [renamed(run, places[run]) if run in places else run for run in runs]


def _shared_task(runs: list[LoggedRun]) -> _Task:
    """A space may vary the environment. Its trials are still rivals, and the name says so."""
    name = " or ".join(sorted({run.task for run in runs}))
    arguments = [run.task_arguments or {} for run in runs]
    keys = dict.fromkeys(key for own in arguments for key in own)
    varied = [key for key in keys if len({own.get(key) for own in arguments}) > 1]
    searched = [key for key in varied if key != UNRECORDED]
    return _Task(
        f"{name} ({', '.join(searched)} searched)" if searched else name,
        {key: text for key, text in arguments[0].items() if key not in varied},
        runs[0].game if len({run.game for run in runs}) == 1 else None,
    )


def _searched_arguments(run: LoggedRun, task: _Task) -> dict[Place, Setting]:
    own = (run.task_arguments or {}).items()
    known = {*task.arguments, UNRECORDED}
    return {("task", key): Setting(key, text) for key, text in own if key not in known}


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
