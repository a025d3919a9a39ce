"""Reads a run's folder, at any stage of its training."""

import contextlib
import dataclasses
import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from agents.errors import InputError, notices_to, shorten
from agents.policy import tensor_file
from runners.reports import atari, logged_run
from runners.reports.logged_run import (
    EVALUATION,
    LAST_VALUES,
    TRAINING,
    LogColumns,
    LoggedRun,
    finite,
)
from runners.run_spec import settings, tasks
from runners.run_spec.spec import RunSpec
from runners.storage import failures, records
from runners.storage.checkpoints import CHECKPOINTS, Checkpoints
from runners.storage.folder import RECORD
from runners.storage.logs import METRICS, read_lines

Line = dict[str, Any]
# A report's own columns. Hooks of earlier releases could log under these names.
_RESERVED = ("return", "seed", "task", "group", "run")
_DAMAGE = (ValueError, KeyError, TypeError, AttributeError, OverflowError, SyntaxError)


def read_run(folder: Path) -> LoggedRun:
    path = folder / RECORD
    if not os.path.lexists(path):
        raise InputError(f"{folder} has no {RECORD}. It has not begun, or has lost that file.")
    try:
        data = json.loads(path.read_bytes())
        tensor_file.check_version(path, data["format_version"])
        record = records.parse(data, folder)
        run = _described(folder, record)
        lines = _read_log(path := folder / METRICS)
        run = dataclasses.replace(run, log=_without_zero_sums(LogColumns.of(lines)))
        path = folder / failures.FAILURE
        return dataclasses.replace(run, ending=_ending(run, lines, folder, record.spec.runner))
    except InputError:
        raise
    except OSError as error:
        raise InputError(
            f"Cannot read {error.filename}: {error.strerror}. Restore it, or move its folder away."
        ) from None
    except _DAMAGE:
        raise InputError(
            f"{path} is damaged or was not written by Levodopa. Restore it, or move it away."
        ) from None


def _described(folder: Path, record: records.Record) -> LoggedRun:
    spec = record.spec
    name, arguments = tasks.environment_name(spec), tasks.arguments(spec)
    game = atari.game_name(name) if tasks.ATARI_GAME in tasks.chosen_by(spec) else None
    if spec.factory_arguments is None:
        arguments[logged_run.UNRECORDED] = repr(str(folder))
    own_name = spec.runner["task_name"]
    return LoggedRun(
        name=str(folder),
        task=own_name or game or name,
        agent=settings.agent_name(spec.agent),
        log=LogColumns.of([]),
        bindings=settings.of_method(spec),
        as_bound=frozenset(settings.of_method(dataclasses.replace(spec, unused={})).items()),
        incidental=settings.incidental(spec),
        seed=spec.runner["seed"],
        planned_iterations=spec.runner["num_iterations"],
        task_arguments={} if own_name else arguments,
        game=game,
        changes=tuple(record.changes_of_method),
        paths=dict(settings.contents(spec).values()),
        evaluated_since=record.evaluated_since,
        trains_on_task=_trains_on_task(spec),
        code=record.modules,
    )


def _trains_on_task(spec: RunSpec) -> bool:
    both = spec, dataclasses.replace(spec, evaluation={})
    scored, trained = ((tasks.environment_name(own), tasks.arguments(own)) for own in both)
    return scored == trained


def _read_log(path: Path) -> list[Line]:
    lines = [line for line in read_lines(path) if isinstance(line, dict)]
    for line in lines:
        for key in ("env_steps", EVALUATION, TRAINING):
            if type(value := line.get(key)) not in (int, float, type(None)):
                raise InputError(
                    f"{path} has {shorten(json.dumps(value))} as its {key}, which is no number. "
                    "Restore the file, or write numbers without quotes."
                )
        for key in _RESERVED:
            if key in line:
                line[f"hook/{key}"] = line.pop(key)
    lines = [line for line in lines if finite(line.get("env_steps")) is not None]
    if any(type(line.get("iteration")) is not int for line in lines):
        return lines
    by_iteration = dict(sorted({line["iteration"]: line for line in lines}.items()))
    gaps = np.diff(list(by_iteration))
    # Earlier values would stand in for the lost ones, and widen every other run's window too.
    if gaps.size and gaps[1 - LAST_VALUES :].max() > gaps.min():
        raise InputError(
            f"{path} has lost lines just before iteration {max(by_iteration)}, which its score "
            "needs. Restore the file, or move its folder away."
        )
    return list(by_iteration.values())


def _without_zero_sums(log: LogColumns) -> LogColumns:
    """Earlier releases logged the mean over a zero-sum game's players, which is always 0."""
    players = [own for key, own in log.columns.items() if key.startswith(f"{TRAINING}/")]
    players += [own for key, own in log.columns.items() if key.startswith(f"{EVALUATION}/")]
    if not (stake := np.nan_to_num(np.abs(players)).max(initial=0)):
        return log
    cancelled = {
        key: np.full(log.length, np.nan)
        for key in (TRAINING, EVALUATION)
        if log.has(key) and np.nanmax(np.abs(log.column(key))) <= 1e-6 * stake
    }
    return log._replace(columns=log.columns | cancelled)


def _ending(
    run: LoggedRun, lines: Sequence[Line], folder: Path, runner: Mapping[str, Any]
) -> str | None:
    if lines and _has_lost_its_return(run, lines[-1]):
        return logged_run.DIVERGED
    if lines and len(lines) >= run.planned_iterations:
        return None
    failure = failures.read(folder)
    # An earlier release would train past a failure, and leave its file.
    if failure and failure.kind == "diverged" and failure.iteration >= len(lines):
        return logged_run.DIVERGED
    if (scores := run.values(run.score_key)[~np.isnan(run.values(run.score_key))]).size:
        target, patience = runner.get("target_return"), runner.get("patience")
        if target is not None and scores[-1] >= target:
            return logged_run.AT_TARGET
        if patience is not None and len(scores) - 1 - scores.argmax() >= patience:
            return logged_run.STOPPED
    if runner.get("hooks") and _stopped_by_a_hook(folder, run.planned_iterations):
        return logged_run.STOPPED
    return logged_run.FAILED if failure else None


def _has_lost_its_return(run: LoggedRun, last: Line) -> bool:
    """A null is no loss where no episode ended, or in a game whose players have their returns."""
    key = run.score_key
    if any(last.get(own) is not None and finite(last[own]) is None for own in (EVALUATION, key)):
        return True
    phase = key.removesuffix("return")
    if last.get(key) is not None or not run.log.has(key):
        return False
    if any(name.startswith(f"{key}/") and value is not None for name, value in last.items()):
        return False
    episodes = last.get(f"{phase}episodes", key == EVALUATION)
    return bool(episodes or last.get(f"{phase}length"))


def _stopped_by_a_hook(folder: Path, planned_iterations: int) -> bool:
    with contextlib.suppress(InputError), notices_to(lambda message: None):
        progress = Checkpoints(folder / CHECKPOINTS).resume(lambda saved: saved.header["progress"])
        return bool(progress.get("stopped_under") == planned_iterations)
    return False
