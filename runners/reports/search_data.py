"""A search's trials and progress, as the page holds them."""

import collections
import contextlib
from collections.abc import Iterable, Iterator
from pathlib import Path

from agents.errors import InputError, notice
from runners.reports import finalists, scoring
from runners.reports.statistics import Estimate
from runners.reports.study import Row
from runners.storage import searches
from runners.storage.searches import Search


def find_searches(paths: Iterable[Path]) -> dict[Path, Search]:
    """Returns the searches whose own folders are among the paths."""
    found = {}
    for path in {path.resolve(): path for path in paths}.values():
        try:
            if (path / searches.RECORD).is_file() and (search := searches.read(path)):
                found[path] = _judged_anew(path, search)
        except InputError as error:
            notice(f"a search's panels are left out. {error.message}")
    return found


def _judged_anew(folder: Path, search: Search) -> Search:
    """An earlier release stored less, and estimated otherwise."""
    with contextlib.suppress(InputError):  # Without its fresh runs, it keeps what is stored.
        finalists.judge(folder, search)
    return search


def collect(folder: Path, search: Search) -> Row:
    scale, name = search.scale(), scoring.name_of(search.scored_by)
    tasks = list(dict.fromkeys(task for own in search.finalists for task in own.on_tasks))
    return {
        "name": folder.as_posix(),
        "unit": name if len(search.tasks) == 1 else f"Min-max normalised {name.lower()}",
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
        "tasks": tasks,
        "basis": search.basis,
        "verdict": finalists.verdict(search),
        "finalists": [
            {
                "name": own.name,
                "rank": own.rank,
                "runs": own.runs,
                "texts": Estimate(*own.estimate).texts() if own.estimate else [],
                "onTasks": [own.on_tasks.get(task) for task in tasks],
                "values": [own.values[name] for name in search.space],
            }
            for own in search.finalists
        ],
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
