"""What a sweep prints: its plan, and the closing table."""

import contextlib
from collections.abc import Sequence

from rich.console import Console
from rich.table import Table
from rich.text import Text

from agents.errors import InputError
from runners.reports import runs, statistics
from runners.sweeps.jobs import Failures, Job
from runners.sweeps.plan import Plan


def describe_plan(plan: Plan, jobs: Sequence[Job], workers: int) -> str:
    sizes = [len(job.runs) for job in jobs if len(job.runs) > 1]
    batches = f", with vmapped batches of {', '.join(map(str, sizes))}" if sizes else ""
    counts = f"Points: {len(plan.needs)}. Runs: {len(plan.runs)}. Jobs: {len(jobs)}"
    return f"{counts}, {workers} at a time{batches}. The sweep is in {plan.config.base_dir}"


def print_table(plan: Plan, failures: Failures) -> None:
    """Ranks the points by the interquartile mean of where their runs end."""
    scores: dict[str, list[float]] = {point.label: [] for point in plan.needs}
    for run in plan.runs:
        with contextlib.suppress(InputError):
            score = runs.read_run(plan.config.base_dir / run.name).score
            if score is not None and run.name not in failures:
                scores[run.point.label].append(score)
    estimates = {label: statistics.interquartile_mean([s]) for label, s in scores.items() if s}
    table = Table("Point", "Seeds", "Score (IQM)", "95% interval", box=None)
    for label, (value, low, high) in sorted(estimates.items(), key=lambda item: -item[1].value):
        interval = "too few seeds" if low is None else f"{low:.5g} to {high:.5g}"
        table.add_row(Text(label), str(len(scores[label])), f"{value:.5g}", interval)
    for label in scores:
        if label not in estimates:
            table.add_row(Text(label), "0", "-", "-")
    console = Console()
    console.width = console.width if console.is_terminal else 400
    console.print(table)


def describe_failures(jobs: Sequence[Job], failures: Failures) -> str:
    logs = {run.name: job.log for job in jobs for run in job.runs}
    lines = [
        f"{name}: {failures[name]} See {log}" for name, log in logs.items() if name in failures
    ]
    heading = f"{len(failures)} of {len(logs)} runs failed. The same command tries them again."
    return "\n  ".join([heading, *lines])
