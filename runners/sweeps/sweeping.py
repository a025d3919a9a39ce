"""Carries out a sweep, with one progress display and a closing table."""

import contextlib
import json
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from rich.console import Console
from rich.table import Table
from rich.text import Text

from agents.errors import InputError
from runners.experiment.display import Display
from runners.experiment.hooks.live_run import has_unfinished_hooks
from runners.reports import cautions, groups, statistics
from runners.reports.runs import LoggedRun, read_run
from runners.storage import folder
from runners.storage.logs import METRICS
from runners.support.errors import Interrupted, RunError
from runners.support.signals import Signals
from runners.sweeps.grid import Point
from runners.sweeps.jobs import LOGS, Failures, Job, PlannedRun
from runners.sweeps.places import Place
from runners.sweeps.planner import Planner

_RECORD, _KIND = "sweep.json", "levodopa sweep"
_SECONDS_BETWEEN_COUNTS = 1
Points = dict[str, list[LoggedRun]]  # The seeds of each point, by its label.


def read_batches(base_dir: Path) -> list[list[str]]:
    """Returns the names of the runs that have shared each batch."""
    record = folder.read_marker(base_dir, _RECORD, _KIND, {"batches"})
    return record["batches"] if record else []


def check(planner: Planner, points: Sequence[Point], seeds: int) -> list[PlannedRun]:
    """Builds every point, and looks at every run's folder."""
    runs = []
    for point in points:
        checked = planner.try_to_check(point, num_seeds=seeds)
        first = checked.spec.runner["seed"] if checked else planner.first_seed
        runs += [PlannedRun(point, first + index) for index in range(seeds)]
    planner.share_programs(list(planner.checked.values()))
    planner.tell_notices(len(points))
    return runs


def carry_out(planner: Planner, runs: Sequence[PlannedRun], place: Place, dry_run: bool) -> None:
    stored = read_batches(planner.base_dir)
    jobs = planner.jobs_by_room(runs, stored, place.workers, place.memory)
    share, points = min(place.workers, len(jobs)), dict.fromkeys(run.point for run in runs)
    print(describe_plan(planner.base_dir, runs, jobs, share), flush=True)
    if dry_run:
        print(*(f"  {point.name}: {point.label}" for point in points), sep="\n")
        if planner.causes:
            raise RunError("\n".join(f"{p.name}: {cause}" for p, cause in planner.causes.items()))
        return
    with folder.claim(planner.base_dir) as claim:
        # The stored batches stay, since a later command may name all their runs again.
        known = {name for batch in stored for name in batch}
        new = [[run.name for run in job.runs] for job in jobs if job.runs[0].name not in known]
        record = folder.marked(_KIND, batches=stored + new)
        claim.write_text(_RECORD, json.dumps(record, indent=2))
        claim.marker = _RECORD
        failures = planner.failures(runs) | train(planner, place, jobs, share, claim)
    print_table(planner.base_dir, runs, failures)
    if failures:
        raise RunError(describe_failures(runs, jobs, failures))


def train(
    planner: Planner,
    place: Place,
    jobs: Sequence[Job],
    share: int,
    claim: folder.Claim,
    is_quiet: bool = False,
) -> Failures:
    """Runs those of the jobs that are not done yet. Unless `is_quiet`, it tells of failures."""
    planner.rename_tasks()
    with claim.writing(LOGS):
        (claim.path / LOGS).mkdir(exist_ok=True)
    runs = [(job, run, job.points[run.point].iteration_steps) for job in jobs for run in job.runs]

    def steps() -> int:
        return sum(_iterations_done(job, run) * length for job, run, length in runs)

    def tell(job: Job, message: str) -> None:
        planner.tell(message, f" (First in {job.log}.)")

    left = [job._replace(claim=claim.for_another_process()) for job in jobs if not _is_done(job)]
    first, last = steps(), sum(_iterations(job, run) * length for job, run, length in runs)
    signals, failures, is_counting, next_count = Signals(), Failures(), False, 0.0
    with (
        signals.deferred(),
        Display(first, last) as display,
        contextlib.closing(place.run(left, share, tell)) as reports,
    ):
        for failed in reports:
            claim.check()
            if signals.received:
                break
            for name, cause in () if is_quiet else failed.items():
                display.say(f"{name} failed: {cause}")
            failures |= failed
            if time.monotonic() < next_count:
                continue
            next_count = time.monotonic() + _SECONDS_BETWEEN_COUNTS
            if (done := steps()) > first and is_counting:
                display.update(done)
            elif done > first:
                # Until now, processes were starting and compiling.
                first, is_counting = done, True
                display.count_from(done)
    claim.check()
    if signals.received:
        raise Interrupted(signals.received, steps())
    return failures


def _iterations(job: Job, run: PlannedRun) -> int:
    whole = job.points[run.point].iterations
    return min(whole, job.pauses_after or whole)


def _iterations_done(job: Job, run: PlannedRun) -> int:
    """A line reaches the log only once a checkpoint holds it."""
    try:
        lines = (job.base_dir / run.name / METRICS).read_bytes().count(b"\n")
    except OSError:
        return 0
    return min(lines, _iterations(job, run))


def _is_done(job: Job) -> bool:
    if any(has_unfinished_hooks(job.base_dir / run.name) for run in job.runs):
        return False
    return all(0 < _iterations_done(job, run) == _iterations(job, run) for run in job.runs)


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
    return dict(zip(found, groups.with_labels(list(found.values())), strict=True))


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
