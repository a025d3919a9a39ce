"""Carries out a sweep, with one progress display and a closing table."""

import contextlib
import dataclasses
import time
from collections.abc import Sequence
from pathlib import Path

from agents.errors import InputError
from runners.experiment.display import Display
from runners.experiment.hooks.live_run import has_unfinished_hooks
from runners.reports import summary
from runners.reports.inputs import Inputs
from runners.reports.logged_run import LogColumns, LoggedRun
from runners.reports.runs import read_run
from runners.reports.study import Study
from runners.storage import folder, sweeps
from runners.storage.failures import FAILURE, record
from runners.storage.logs import METRICS
from runners.support.errors import OutOfTime, RunError, interruption
from runners.support.signals import Signals
from runners.support.time_limit import TimeLimit
from runners.sweeps import axes
from runners.sweeps.grid import Point
from runners.sweeps.jobs import LOGS, BatchFailure, Failures, Job, PlannedRun, Postponed
from runners.sweeps.places import Place
from runners.sweeps.planner import Planner

_SECONDS_BETWEEN_COUNTS = 1


def check(planner: Planner, points: Sequence[Point], seeds: int) -> list[PlannedRun]:
    """Builds every point, and looks at every run's folder."""
    runs = []
    for point in points:
        checked = planner.try_to_check(point, num_seeds=seeds)
        first = checked.spec.runner["seed"] if checked else planner.first_seed
        runs += [PlannedRun(point, first + index) for index in range(seeds)]
    axes.check(planner.checked)
    planner.share_programs(list(planner.checked.values()))
    planner.tell_notices(len(points))
    return runs


def carry_out(planner: Planner, runs: Sequence[PlannedRun], place: Place, dry_run: bool) -> None:
    stored = sweeps.read_batches(planner.base_dir)
    jobs = planner.jobs_by_room(runs, stored, place.workers, place.memory, place.batches_at_once)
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
        sweeps.write_batches(claim, stored + new)
        failures = planner.failures(runs) | train(planner, place, jobs, share, claim)
        if apart := [run for run in runs if isinstance(failures.get(run.name), BatchFailure)]:
            causes = dict.fromkeys(failures.pop(run.name) for run in apart)
            print(f"{len(apart)} runs get a process each.", *causes, flush=True)
            names, singles = [run.name for run in apart], planner.jobs_apart(apart)
            kept = [[name for name in batch if name not in names] for batch in stored + new]
            sweeps.write_batches(claim, [*filter(None, kept), *([name] for name in names)])
            place.close()
            failures |= train(planner, place, singles, min(place.workers, len(singles)), claim)
            jobs = [job for job in jobs if job.runs[0] not in apart] + singles
        _record_lost_runs(jobs, failures)
    print_table(planner.base_dir, runs)
    if failures:
        raise RunError(describe_failures(runs, jobs, failures))


def train(
    planner: Planner,
    place: Place,
    jobs: Sequence[Job],
    share: int,
    claim: folder.Claim,
    is_quiet: bool = False,
    is_kept: bool = True,
) -> Failures:
    """Runs those of the jobs that are not done yet. Unless `is_quiet`, it tells of failures.

    Work that is not kept is no progress, so the time limit leaves it alone.
    """
    limit = planner.time_limit if is_kept else TimeLimit()
    planner.rename_tasks()
    with claim.writing(LOGS):
        (claim.path / LOGS).mkdir(exist_ok=True)
    runs = [(job, run, job.points[run.point].iteration_steps) for job in jobs for run in job.runs]

    def steps() -> int:
        return sum(_iterations_done(job, run) * length for job, run, length in runs)

    def tell(job: Job, message: str) -> None:
        planner.tell(message, f" (First in {job.log}.)")

    def is_time_up_with_work_left() -> bool:
        """Short jobs may all end before they look at the clock."""
        if time.time() >= limit.deadline and steps() > first:
            limit.note_progress()
        going = (job for job in left if any(run.name not in failures for run in job.runs))
        return limit.is_over and not all(map(_is_done, going))

    left = [
        job._replace(claim=claim.for_another_process(), deadline=limit.deadline)
        for job in jobs
        if not _is_done(job)
    ]
    first, last = steps(), sum(_iterations(job, run) * length for job, run, length in runs)
    signals, failures, is_counting, next_count = Signals(), Failures(), False, 0.0
    if is_time_up_with_work_left():
        raise OutOfTime(None)
    is_time_up = False
    with (
        signals.deferred(),
        Display(first, last) as display,
        contextlib.closing(place.run(left, share, tell)) as reports,
    ):
        for failed in reports:
            claim.check()
            is_time_up = any(isinstance(cause, Postponed) for cause in failed.values())
            if signals.received or is_time_up:
                break
            for name, cause in () if is_quiet else failed.items():
                if not isinstance(cause, BatchFailure):
                    display.say(f"{name} failed: {cause}")
            failures |= failed
            if is_time_up := is_time_up_with_work_left():
                break
            if time.monotonic() < next_count:
                continue
            next_count = time.monotonic() + _SECONDS_BETWEEN_COUNTS
            if (done := steps()) > first and is_counting:
                display.update(done)
            elif done > first:
                # Until now, processes were starting and compiling.
                first, is_counting = done, True
                limit.note_progress()
                display.count_from(done)
    claim.check()
    if signals.received or is_time_up:
        raise interruption(signals.received, steps())
    return failures


def _record_lost_runs(jobs: Sequence[Job], failures: Failures) -> None:
    """A killed process cannot say that its runs failed, so they would seem to be training."""
    for job in jobs:
        for run in (run for run in job.runs if run.name in failures):
            path, done = job.base_dir / run.name, _iterations_done(job, run)
            if 0 < done < _iterations(job, run) and not (path / FAILURE).exists():
                with contextlib.suppress(InputError), folder.claim(path) as claim:
                    record(claim, ChildProcessError(), done)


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


def print_table(base_dir: Path, runs: Sequence[PlannedRun]) -> None:
    """Ranks the points as a report would. It leaves out the folder's runs from other commands."""
    found, flaws = dict[PlannedRun, LoggedRun](), list[str]()
    for planned in runs:
        try:
            found[planned] = read_run(base_dir / planned.name)
        except InputError as error:
            flaws += [error.message] if (base_dir / planned.name / folder.RECORD).exists() else []
    siblings = {planned.point: run for planned, run in found.items()}
    unknown = LoggedRun("", "-", "", LogColumns.of([]))

    def labelled(planned: PlannedRun) -> LoggedRun:
        sibling = siblings.get(planned.point, unknown)
        run = found.get(planned) or sibling.missing_sibling(planned.name, seed=planned.seed)
        return dataclasses.replace(run, label=planned.point.label)

    # The planner has refused any change of code that the user did not allow.
    study = Study.of(Inputs(list(map(labelled, runs)), flaws), allow_code_change=True)
    summary.print_ranking(study, "Point")


def describe_failures(runs: Sequence[PlannedRun], jobs: Sequence[Job], failures: Failures) -> str:
    logs = {run.name: f" See {job.log}" for job in jobs for run in job.runs}
    lines = []
    for run in (run for run in runs if run.name in failures):
        cause, newline, details = failures[run.name].partition("\n")
        lines.append(f"{run.name}: {cause}{logs.get(run.name, '')}{newline}{details}")
    heading = f"{len(failures)} of {len(runs)} runs failed. The same command tries them again."
    return "\n  ".join([heading, *lines])
