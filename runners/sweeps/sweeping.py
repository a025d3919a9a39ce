"""Carries out a checked sweep, with one progress display."""

import contextlib
import time
from collections.abc import Sequence

from runners.experiment.display import Display
from runners.experiment.hooks.live_run import has_unfinished_hooks
from runners.storage import folder
from runners.storage.logs import METRICS
from runners.support.errors import Interrupted, RunError
from runners.support.signals import Signals
from runners.sweeps import batches, summary
from runners.sweeps.jobs import LOGS, Failures, Job, Run
from runners.sweeps.placement import Place
from runners.sweeps.plan import Plan
from runners.sweeps.relay import Relay

_SECONDS_BETWEEN_COUNTS = 1


def carry_out(plan: Plan, place: Place, dry_run: bool = False) -> None:
    base_dir = plan.config.base_dir
    stored = batches.read_batches(base_dir)
    jobs = plan.jobs(stored, place.workers, place.memory)
    share = min(place.workers, len(jobs))
    print(summary.describe_plan(plan, jobs, share), flush=True)
    if dry_run:
        print(*(f"  {point.name}: {point.label}" for point in plan.needs), sep="\n")
        if plan.unchecked:
            raise RunError("\n".join(f"{p.name}: {cause}" for p, cause in plan.unchecked.items()))
        return
    with folder.claim(base_dir) as claim:
        with claim.writing(batches.RECORD):
            batches.write_batches(claim.path, stored, jobs)
            (claim.path / LOGS).mkdir(exist_ok=True)
        claim.marker = batches.RECORD
        failures = train(plan, place, jobs, share, claim)
    summary.print_table(plan, failures)
    if failures:
        raise RunError(summary.describe_failures(jobs, failures))


def train(
    plan: Plan,
    place: Place,
    jobs: Sequence[Job],
    share: int,
    claim: folder.Claim,
    is_quiet: bool = False,
) -> Failures:
    """Runs those of the jobs that are not done yet. Unless `is_quiet`, it tells of failures."""
    shared = claim.for_another_process()
    jobs = [job._replace(claim=shared) for job in jobs if not _is_done(plan, job)]

    def steps() -> int:
        return sum(_iterations(plan, r) * plan.needs[r.point].iteration_steps for r in plan.runs)

    needs = [plan.needs[run.point] for run in plan.runs]
    first, last = steps(), sum(own.iterations * own.iteration_steps for own in needs)
    signals, failures, is_counting = Signals(), Failures(), False
    relay, next_count = Relay(jobs, plan.said), 0.0
    with (
        signals.deferred(),
        Display(first, last) as display,
        contextlib.closing(place.run(jobs, share)) as reports,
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
            relay.pass_on()
            if (done := steps()) > first and is_counting:
                display.update(done)
            elif done > first:
                # Until now, processes were starting and compiling.
                first, is_counting = done, True
                display.count_from(done)
    claim.check()
    relay.pass_on()
    if signals.received:
        raise Interrupted(signals.received, steps())
    return failures


def _iterations(plan: Plan, run: Run) -> int:
    """A line reaches the log only once a checkpoint holds it."""
    try:
        lines = (plan.config.base_dir / run.name / METRICS).read_bytes().count(b"\n")
    except OSError:
        return 0
    return min(lines, plan.needs[run.point].iterations)


def _is_done(plan: Plan, job: Job) -> bool:
    if any(has_unfinished_hooks(plan.config.base_dir / run.name) for run in job.runs):
        return False
    return all(0 < _iterations(plan, run) == plan.needs[run.point].iterations for run in job.runs)
