"""Carries out a checked sweep, with one progress display."""

import contextlib
from collections.abc import Sequence

from runners.display import Display
from runners.errors import Interrupted, RunError
from runners.signals import Signals
from runners.storage import folder
from runners.storage.logs import METRICS
from runners.sweeps import record, summary
from runners.sweeps.cluster import Cluster
from runners.sweeps.jobs import LOGS, Failures, Job, Run
from runners.sweeps.plan import Plan
from runners.sweeps.pool import Pool


def carry_out(plan: Plan, place: Pool | Cluster, dry_run: bool = False) -> None:
    base_dir = plan.recipe.base_dir
    stored = record.read_batches(base_dir)
    jobs = plan.jobs(stored, place.workers, place.memory)
    share = min(place.workers, len(jobs))
    print(summary.describe_plan(plan, jobs, share), flush=True)
    if dry_run:
        print(*(f"  {point.name}: {point.label}" for point in plan.needs), sep="\n")
        return
    with folder.claim(base_dir):
        record.write_batches(base_dir, stored, jobs)
        (base_dir / LOGS).mkdir(exist_ok=True)
        failures = _follow(plan, place, [job for job in jobs if not _is_done(plan, job)], share)
    summary.print_table(plan, failures)
    if failures:
        raise RunError(summary.describe_failures(jobs, failures))


def _follow(plan: Plan, place: Pool | Cluster, jobs: Sequence[Job], share: int) -> Failures:
    def steps() -> int:
        return sum(_iterations(plan, r) * plan.needs[r.point].iteration_steps for r in plan.runs)

    needs = [plan.needs[run.point] for run in plan.runs]
    first, last = steps(), sum(own.iterations * own.iteration_steps for own in needs)
    signals, failures, is_counting = Signals(), Failures(), False
    with (
        signals.deferred(),
        Display(first, last) as display,
        contextlib.closing(place.run(jobs, share)) as news,
    ):
        for failed in news:
            if signals.received:
                break
            for name, cause in failed.items():
                display.say(f"{name} failed: {cause}")
            failures |= failed
            if (done := steps()) > first and is_counting:
                display.update(done)
            elif done > first:
                # Until now, processes were starting and compiling.
                first, is_counting = done, True
                display.count_from(done)
    if signals.received:
        raise Interrupted(signals.received, steps())
    return failures


def _iterations(plan: Plan, run: Run) -> int:
    """A line reaches the log only once a checkpoint holds it."""
    try:
        lines = (plan.recipe.base_dir / run.name / METRICS).read_bytes().count(b"\n")
    except FileNotFoundError:
        return 0
    return min(lines, plan.needs[run.point].iterations)


def _is_done(plan: Plan, job: Job) -> bool:
    return all(0 < _iterations(plan, run) == plan.needs[run.point].iterations for run in job.runs)
