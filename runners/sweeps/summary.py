"""What a sweep prints: its plan, and the closing table."""

import contextlib
from collections.abc import Iterator, Sequence

from rich.console import Console
from rich.table import Table
from rich.text import Text

from agents.errors import InputError
from runners.reports import cautions, runs, statistics
from runners.sweeps.jobs import Failures, Job
from runners.sweeps.plan import Plan

Points = dict[str, list[runs.Run]]  # The seeds of each point, by its label.


def describe_plan(plan: Plan, jobs: Sequence[Job], workers: int) -> str:
    sizes = [len(job.runs) for job in jobs if len(job.runs) > 1]
    batches = f", with vmapped batches of {', '.join(map(str, sizes))}" if sizes else ""
    counts = f"Points: {len(plan.needs)}. Runs: {len(plan.runs)}. Jobs: {len(jobs)}"
    return f"{counts}, {workers} at a time{batches}. The sweep is in {plan.config.base_dir}"


def print_table(plan: Plan, failures: Failures) -> None:
    """Ranks each task's points by the interquartile mean of where their runs end."""
    by_task = _scored_runs(plan, failures)
    table = Table("Task", "Point", "Seeds", "Score (IQM)", "95% interval", box=None)
    for task, points in by_task.items():
        for row in _ranked_rows(points):
            table.add_row(*map(Text, (task, *row)))
    scored = {label for points in by_task.values() for label in points}
    for point in plan.needs:
        if point.label not in scored:
            table.add_row("-", Text(point.label), "0", "-", "-")
    if len(by_task) < 2:
        del table.columns[0]
    console = Console()
    console.width = console.width if console.is_terminal else 400
    console.print(table)
    for caution in cautions.first_few(_cautions(by_task)):
        console.print(Text(f"Caution: {caution}"))


def _scored_runs(plan: Plan, failures: Failures) -> dict[str, Points]:
    by_task: dict[str, Points] = {}
    for planned in plan.runs:
        with contextlib.suppress(InputError):
            run = runs.read_run(plan.config.base_dir / planned.name)
            if run.score is not None and planned.name not in failures:
                by_task.setdefault(run.task, {}).setdefault(planned.point.label, []).append(run)
    return by_task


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


def describe_failures(jobs: Sequence[Job], failures: Failures) -> str:
    logs = {run.name: job.log for job in jobs for run in job.runs}
    lines = [
        f"{name}: {failures[name]} See {log}" for name, log in logs.items() if name in failures
    ]
    heading = f"{len(failures)} of {len(logs)} runs failed. The same command tries them again."
    return "\n  ".join([heading, *lines])
