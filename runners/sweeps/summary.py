"""What a sweep prints: its plan, and the closing table."""

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path

from rich.console import Console
from rich.table import Table
from rich.text import Text

from agents.errors import InputError
from runners.reports import cautions, naming, statistics
from runners.reports.runs import LoggedRun, read_run
from runners.sweeps.jobs import Failures, Job, PlannedRun

Points = dict[str, list[LoggedRun]]  # The seeds of each point, by its label.


def describe_plan(
    base_dir: Path, runs: Sequence[PlannedRun], jobs: Sequence[Job], workers: int
) -> str:
    sizes = [len(job.runs) for job in jobs if len(job.runs) > 1]
    batches = f", with vmapped batches of {', '.join(map(str, sizes))}" if sizes else ""
    counts = f"Points: {len({run.point for run in runs})}. Runs: {len(runs)}. Jobs: {len(jobs)}"
    return f"{counts}, {workers} at a time{batches}. The sweep is in {base_dir}"


def print_table(base_dir: Path, runs: Sequence[PlannedRun], failures: Failures) -> None:
    """Ranks each task's points by the interquartile mean of where their runs end."""
    scored, by_task = _scored_runs(base_dir, runs, failures), dict[str, Points]()
    for planned, run in scored.items():
        label = ", ".join([planned.point.label, *run.changes])
        by_task.setdefault(run.task, {}).setdefault(label, []).append(run)
    table = Table("Task", "Point", "Seeds", "Score (IQM)", "95% interval", box=None)
    for task, points in by_task.items():
        for row in _ranked_rows(points):
            table.add_row(*map(Text, (task, *row)))
    with_scores = {planned.point for planned in scored}
    for point in dict.fromkeys(run.point for run in runs):
        if point not in with_scores:
            table.add_row("-", Text(point.label), "0", "-", "-")
    if len(by_task) < 2:
        del table.columns[0]
    console = Console()
    console.width = console.width if console.is_terminal else 400
    console.print(table)
    for caution in cautions.first_few(_cautions(by_task)):
        console.print(Text(f"Caution: {caution}"))


def _scored_runs(
    base_dir: Path, runs: Sequence[PlannedRun], failures: Failures
) -> dict[PlannedRun, LoggedRun]:
    found = {}
    for planned in runs:
        with contextlib.suppress(InputError):
            run = read_run(base_dir / planned.name)
            if run.score is not None and planned.name not in failures:
                found[planned] = run
    return dict(zip(found, naming.named(list(found.values())), strict=True))


def _ranked_rows(points: Points) -> Iterator[tuple[str, str, str, str]]:
    estimates = {
        label: statistics.interquartile_mean([[run.score for run in own if run.score is not None]])
        for label, own in points.items()
    }
    for label, estimate in sorted(estimates.items(), key=lambda item: -item[1].value):
        value, *ends = estimate.texts()
        yield label, str(len(points[label])), value, " to ".join(ends) or "too few seeds"


def _cautions(by_task: dict[str, Points]) -> Iterator[str]:
    seeds = (len(own) for points in by_task.values() for own in points.values())
    yield from cautions.of_seed_counts(seeds)
    for task, points in by_task.items():
        yield from cautions.of_task(task, (run for own in points.values() for run in own))


def describe_failures(runs: Sequence[PlannedRun], jobs: Sequence[Job], failures: Failures) -> str:
    logs = {run.name: f" See {job.log}" for job in jobs for run in job.runs}
    lines = [
        f"{r.name}: {failures[r.name]}{logs.get(r.name, '')}" for r in runs if r.name in failures
    ]
    heading = f"{len(failures)} of {len(runs)} runs failed. The same command tries them again."
    return "\n  ".join([heading, *lines])
