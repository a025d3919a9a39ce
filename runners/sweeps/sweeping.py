"""Carries out a checked sweep, with one progress display."""

import contextlib
import json
import time
from collections.abc import Sequence
from pathlib import Path

from agents.policy import tensor_file
from runners.experiment.display import Display
from runners.experiment.hooks.live_run import has_unfinished_hooks
from runners.storage import folder
from runners.storage.logs import METRICS
from runners.support.errors import Interrupted, RunError
from runners.support.signals import Signals
from runners.sweeps import summary
from runners.sweeps.grid import Point
from runners.sweeps.jobs import LOGS, Failures, Job, PlannedRun
from runners.sweeps.placement import Place
from runners.sweeps.planner import Planner

_RECORD, _KIND = "sweep.json", "levodopa sweep"
_SECONDS_BETWEEN_COUNTS = 1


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
    print(summary.describe_plan(planner.base_dir, runs, jobs, share), flush=True)
    if dry_run:
        print(*(f"  {point.name}: {point.label}" for point in points), sep="\n")
        if planner.causes:
            raise RunError("\n".join(f"{p.name}: {cause}" for p, cause in planner.causes.items()))
        return
    with folder.claim(planner.base_dir) as claim:
        # The stored batches stay, since a later command may name all their runs again.
        known = {name for batch in stored for name in batch}
        new = [[run.name for run in job.runs] for job in jobs if job.runs[0].name not in known]
        record = {
            "kind": _KIND,
            "format_version": tensor_file.FORMAT_VERSION,
            "batches": stored + new,
        }
        claim.write_text(_RECORD, json.dumps(record, indent=2))
        claim.marker = _RECORD
        failures = planner.failures(runs) | train(planner, place, jobs, share, claim)
    summary.print_table(planner.base_dir, runs, failures)
    if failures:
        raise RunError(summary.describe_failures(runs, jobs, failures))


def train(
    planner: Planner,
    place: Place,
    jobs: Sequence[Job],
    share: int,
    claim: folder.Claim,
    is_quiet: bool = False,
) -> Failures:
    """Runs those of the jobs that are not done yet. Unless `is_quiet`, it tells of failures."""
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
