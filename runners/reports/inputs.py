"""Finds the runs, and reads Dopamine's published Atari curves, under the user's paths."""

import contextlib
import json
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from agents.errors import InputError, notice
from runners.reports import atari
from runners.reports.runs import LogColumns, LoggedRun, finite, read_run
from runners.storage.folder import RECORD
from runners.support.files import naming_the_file

_ITERATION_STEPS = 250_000


def find_runs(paths: Iterable[Path]) -> list[LoggedRun]:
    """Returns each run once, however many of the paths lead to it."""
    found: dict[Path, list[LoggedRun]] = {}
    for path in paths:
        for source, runs in _read(path).items():
            found.setdefault(source.resolve(), runs)
    if not found:
        raise InputError("Give at least one folder of runs, such as runs/first. See --help.")
    return [run for runs in found.values() for run in runs]


def _read(path: Path) -> dict[Path, list[LoggedRun]]:
    if not path.exists():
        raise InputError(f"{path} does not exist. Give the folder of a run or a sweep.")
    if not path.is_dir():
        return {path: read_baselines(path)}
    if found := _read_folders(_run_folders(path)) or _read_baseline_folder(path):
        return found
    raise InputError(
        f"{path} holds no run: there is no {RECORD} at any depth. Give the --base_dir of a run or "
        "a sweep that has started."
    )


def _run_folders(top: Path) -> list[Path]:
    folders, visited = [], set[str]()
    for folder, children, files in os.walk(top, followlinks=True):
        if (real := os.path.realpath(folder)) in visited:
            children.clear()
        elif RECORD in files:
            folders.append(Path(folder))
        visited.add(real)
    return sorted(folders, key=_natural_order)


def _natural_order(path: Path) -> str:
    return re.sub(r"\d+", lambda digits: digits[0].zfill(12), str(path))


def _read_folders(folders: list[Path]) -> dict[Path, list[LoggedRun]]:
    """One damaged run does not cost a sweep its report."""
    found, errors = {}, []
    for folder in folders:
        try:
            found[folder] = [read_run(folder)]
        except InputError as error:
            errors.append(error)
    if errors and not found:
        raise errors[0]
    for skipped in errors:
        notice(f"a run is left out. {skipped.message}")
    return found


def _read_baseline_folder(folder: Path) -> dict[Path, list[LoggedRun]]:
    found = {}
    for file in sorted(folder.glob("*.json")):
        with contextlib.suppress(InputError):
            found[file] = read_baselines(file)
    return found


def read_baselines(path: Path) -> list[LoggedRun]:
    with naming_the_file("read", path, "Check its permissions."):
        data = path.read_bytes()
    try:
        curves = _curves(json.loads(data))
    except (ValueError, KeyError, TypeError):
        curves = {}
    if not curves:
        raise InputError(
            f"{path} is not one of Dopamine's baseline files, a JSON list of rows with Agent, "
            "Iteration and Value. Give such a file, or a folder that holds runs."
        )
    task = atari.game_name(path.stem)
    return [
        LoggedRun(
            f"{path}: {agent} #{number}",
            task,
            f"Dopamine {agent}",
            LogColumns.of(metrics),
            game=task,
        )
        for agent, seeds in curves.items()
        for number, metrics in enumerate(seeds, 1)
    ]


def _curves(rows: Any) -> dict[str, list[list[dict[str, Any]]]]:
    """The rows name no seed, but an agent's next one begins where the iterations start over."""
    curves: dict[str, list[list[dict[str, Any]]]] = {}
    for row in rows:
        seeds, iteration = curves.setdefault(row["Agent"], []), int(row["Iteration"])
        if not seeds or iteration <= seeds[-1][-1]["iteration"]:
            seeds.append([])
        steps, value = (iteration + 1) * _ITERATION_STEPS, finite(row["Value"])
        seeds[-1].append({"iteration": iteration, "env_steps": steps, "train_return": value})
    return curves
