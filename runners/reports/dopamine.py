"""Reads Dopamine's published Atari curves: a JSON file a game, with a row a seed and iteration."""

import json
from pathlib import Path
from typing import Any

from agents.errors import InputError
from runners.reports import atari
from runners.reports.runs import Log, LoggedRun, finite

_ITERATION_STEPS = 250_000


def read_baselines(path: Path) -> list[LoggedRun]:
    try:
        curves = _curves(json.loads(path.read_bytes()))
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check its permissions.") from None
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
            f"{path}: {agent} #{number}", task, f"Dopamine {agent}", Log.of(metrics), game=task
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
