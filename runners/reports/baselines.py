"""Reads the Atari training curves that Dopamine publishes."""

import collections
import dataclasses
import json
import math
import re
from pathlib import Path
from typing import Any, NamedTuple

from agents.errors import InputError, shorten
from runners.reports import atari
from runners.reports.logged_run import MISSING, TRAINING, LogColumns, LoggedRun
from runners.support.files import naming_the_file

_ITERATION_STEPS = 250_000
_KEYS = {"Agent", "Iteration", "Value"}


class Point(NamedTuple):
    iteration: int
    value: Any


class Baselines(NamedTuple):
    """`flaws` say what of the file is left out."""

    runs: list[LoggedRun]
    flaws: list[str]


class OtherFileError(InputError):
    """The file is whole, and is something else."""


def game_and_variant(path: Path) -> tuple[str | None, str]:
    """Reads 'breakout_CNN.json' as Breakout and 'CNN'."""
    words = re.findall(r"[^\W_]+", path.stem)
    for count in range(len(words), 0, -1):
        if (game := atari.game_name("".join(words[:count]))) in atari.games():
            return game, " ".join(words[count:])
    return None, ""


def read_baselines(path: Path) -> Baselines:
    by_agent = _points_by_agent(path)
    game, variant = game_and_variant(path)
    if game is None:
        raise InputError(
            f"{path} is not named after an Atari game, and only Dopamine's Atari files are read. "
            "If it is one, name it as pong.json or pong_CNN.json."
        )
    found = Baselines([], [])
    longest = max(len({point.iteration for point in own}) for own in by_agent.values())
    for agent, points in by_agent.items():
        seeds = _seeds(points, f"{path}: {agent}", found.flaws)
        group = f"Dopamine {agent} ({variant})" if variant else f"Dopamine {agent}"
        for number, seed in enumerate(seeds, 1):
            name, left_out = f"{path}: {agent} #{number}", None
            if odd := [own for own in seed if type(own.value) not in (int, float, type(None))]:
                found.flaws.append(
                    f"{name} has {shorten(json.dumps(odd[0].value))} as the Value of iteration "
                    f"{odd[0].iteration}, which is no number. Write numbers without quotes."
                )
                seed, left_out = [], MISSING
            run = LoggedRun(name, game, group, _log(seed), game=game, left_out=left_out)
            found.runs.append(dataclasses.replace(run, planned_iterations=longest))
    if all(run.left_out for run in found.runs):
        raise InputError(found.flaws[-1])
    return found


def _points_by_agent(path: Path) -> dict[str, list[Point]]:
    with naming_the_file("read", path, "Check its permissions."):
        data = path.read_bytes()
    expected = (
        "one of Dopamine's baseline files, a JSON list of rows with Agent, Iteration and Value"
    )
    try:
        rows = json.loads(data)
    except (ValueError, RecursionError):
        raise InputError(f"{path} is cut off, or is not {expected}. Fetch it again.") from None
    if not isinstance(rows, list) or not any(isinstance(r, dict) and _KEYS & set(r) for r in rows):
        raise OtherFileError(f"{path} is not {expected}. Give such a file, or a folder of runs.")
    found: dict[str, list[Point]] = {}
    for number, row in enumerate(rows, 1):
        if not _is_row(row):
            raise InputError(
                f"Row {number:,} of {path} is {shorten(json.dumps(row))}. It must have just an "
                "Agent's name, a whole Iteration from 0, and a Value. Fetch the file again."
            )
        point = Point(int(row["Iteration"]), row["Value"])
        found.setdefault(row["Agent"].strip(), []).append(point)
    return found


def _is_row(row: Any) -> bool:
    if not isinstance(row, dict) or row.keys() != _KEYS or not isinstance(row["Agent"], str):
        return False
    return type(own := row["Iteration"]) in (int, float) and 0 <= own < 1e9 and own == int(own)


def _seeds(points: list[Point], name: str, flaws: list[str]) -> list[list[Point]]:
    """The rows name no seed. They go by iteration and then by seed, or the other way round."""
    iterations = [point.iteration for point in points]
    if iterations == sorted(iterations):
        return _seeds_side_by_side(points, name, flaws)
    seeds: list[list[Point]] = []
    for point in points:
        if not seeds or point.iteration <= seeds[-1][-1].iteration:
            seeds.append([])
        seeds[-1].append(point)
    if any(seed[0].iteration != min(iterations) for seed in seeds):
        raise InputError(
            f"{name} has rows that go neither by seed nor by iteration, so its seeds cannot be "
            "told apart. Give the file as Dopamine publishes it."
        )
    return seeds


def _seeds_side_by_side(points: list[Point], name: str, flaws: list[str]) -> list[list[Point]]:
    counts = collections.Counter(point.iteration for point in points)
    usual, _ = collections.Counter(counts.values()).most_common(1)[0]
    if uneven := [iteration for iteration, count in counts.items() if count != usual]:
        flaws.append(
            f"{name} has {usual} seeds, but iteration {uneven[0]} has {counts[uneven[0]]}. "
            f"Rows name no seed, so such iterations are left out: {len(uneven)} of {len(counts)}."
        )
    even = [point for point in points if counts[point.iteration] == usual]
    return [even[seed::usual] for seed in range(usual)]


def _log(seed: list[Point]) -> LogColumns:
    """A seed that ended early may be padded with NaN or null."""
    return LogColumns.of(
        [
            {"iteration": number, "env_steps": (number + 1) * _ITERATION_STEPS, TRAINING: value}
            for number, value in seed
            if value is not None and -math.inf < value < math.inf
        ]
    )
