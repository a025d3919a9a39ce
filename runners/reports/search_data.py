"""A search's trials and progress, as the page holds them."""

import collections
from collections.abc import Iterable, Iterator
from pathlib import Path

from agents.errors import InputError, notice
from runners.reports import statistics
from runners.reports.study import Row
from runners.storage import searches
from runners.storage.searches import Search


def find_searches(paths: Iterable[Path]) -> dict[Path, Search]:
    """Returns the searches whose own folders are among the paths."""
    found = {}
    for path in {path.resolve(): path for path in paths}.values():
        try:
            if (path / searches.RECORD).is_file() and (search := searches.read(path)):
                found[path] = search
        except InputError as error:
            notice(f"a search's panels are left out. {error.message}")
    return found


def collect(folder: Path, search: Search) -> Row:
    scale = search.scale()
    return {
        "name": folder.as_posix(),
        "unit": "return" if len(search.tasks) == 1 else "min-max normalised return",
        "space": list(search.space.items()),
        "rungs": search.rungs,
        "rounds": list(_rounds(search)),
        "failures": len(search.having("failed")),
        "trials": [
            {
                "name": trial.name,
                "number": trial.number,
                "values": [trial.values[name] for name in search.space],
                "results": [
                    {"round": own.round, "iterations": rung, "score": scale.score(own.scores)}
                    for rung, own in zip(search.rungs, trial.results, strict=False)
                ],
            }
            for trial in search.trials
            if trial.results and trial.state != "failed"
        ],
        "tasks": [],
        "basis": "",
        "verdict": f"{search.finalists[0].name} wins." if search.finalists else "",
        "finalists": list(_finalists(search)),
    }


def _rounds(search: Search) -> Iterator[Row]:
    """Yields each round with the steps of all runs until its end, those of failed trials too."""
    steps, total = collections.Counter[int](), 0
    for trial in search.trials:
        before = 0
        for result in trial.results:
            steps[result.round] += result.steps - before
            before = result.steps
    for number in sorted(steps):
        total += steps[number]
        yield {"round": number, "steps": total}


def _finalists(search: Search) -> Iterator[Row]:
    scale = search.scale()
    for place, own in enumerate(search.finalists):
        fresh = statistics.interquartile_mean(scale.normalised(own.scores)) if own.scores else None
        yield {
            "name": own.name,
            "rank": str(place + 1),
            "runs": str(sum(map(len, own.scores))),
            "texts": fresh.texts() if fresh else [],
            "onTasks": [],
            "values": list(search.values_of(own).values()),
        }
