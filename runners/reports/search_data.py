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
        "name": str(folder),
        "unit": "return" if len(search.tasks) == 1 else "min-max normalised return",
        "space": list(search.space.items()),
        "rungs": search.rungs,
        "failures": len(search.having("failed")),
        "trials": [
            {
                "name": trial.name,
                "values": [trial.values[name] for name in search.space],
                "iterations": search.rungs[len(trial.results) - 1],
                "score": scale.score(trial.results[-1].scores),
            }
            for trial in search.trials
            if trial.results and trial.state != "failed"
        ],
        "progress": list(best_so_far(search)),
        "finalists": list(_finalists(search)),
    }


def best_so_far(search: Search) -> Iterator[tuple[int, float]]:
    """Yields, after each round, the steps of all runs and the best score of any trial at any rung.

    A trial that failed later counts for its steps, and not for its scores.
    """
    steps, scores, scale = collections.Counter[int](), dict[int, list[float]](), search.scale()
    for trial in search.trials:
        before = 0
        for result in trial.results:
            steps[result.round] += result.steps - before
            before = result.steps
            if trial.state != "failed":
                scores.setdefault(result.round, []).append(scale.score(result.scores))
    total, seen = 0, list[float]()
    for number in sorted(steps):
        total += steps[number]
        seen += scores.get(number, [])
        if seen:
            yield total, max(seen)


def _finalists(search: Search) -> Iterator[Row]:
    scale = search.scale()
    for own in search.finalists:
        trial = None if own.number is None else search.trials[own.number]
        fresh = statistics.interquartile_mean(scale.normalised(own.scores)) if own.scores else None
        yield {
            "name": trial.name if trial else "start",
            "texts": fresh.texts() if fresh else [],
            "values": [trial.values[name] if trial else "as given" for name in search.space],
        }
