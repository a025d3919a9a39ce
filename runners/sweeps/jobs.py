"""The work that a sweep hands to one process: a single run, or a batch of them."""

import contextlib
import dataclasses
import functools
import hashlib
import itertools
import json
import math
import os
import sys
import time
import traceback
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import NamedTuple

import jax

from agents.errors import InputError, notice, notices_to
from agents.policy import description
from agents.settings import credentials, traced
from runners.drivers import sharing
from runners.drivers.batches import VmappedRuns
from runners.drivers.host import HostDriver
from runners.experiment import memory_checks, runner, trainer  # noqa: F401 (Gin must know runner.)
from runners.experiment.building.build import build
from runners.experiment.experiment import Experiment
from runners.experiment.hooks import mlflow, model_video, video, wandb  # noqa: F401 (And these.)
from runners.experiment.hooks.tracker import Tracker
from runners.run_spec import changes, code
from runners.run_spec.spec import RunSpec
from runners.storage import folder
from runners.support import machine, output
from runners.support.errors import Aborted, Interrupted, OutOfTime, RunError, exit_as_failure
from runners.sweeps import neighbours
from runners.sweeps.grid import Point

_MOST_KEPT = 12
LOGS = "logs"
_SECONDS_FOR_A_LOCK = 30

Failures = dict[str, str]  # The cause, by the run's name.
# The machine's disk, memory, network or device has failed, or another process has.
_OF_THE_MACHINE = (OSError, MemoryError, EOFError, KeyboardInterrupt, jax.errors.JaxRuntimeError)


class CodeFailure(str):
    """A cause that the run's own code raised, with no sign of the machine in it."""


class BatchFailure(str):
    """Why runs with environments on the host could not train in one process. Each may alone."""


class Postponed(str):
    """Is no failure. The run has saved, since the time of its whole sweep is up."""


class Signature(NamedTuple):
    """A kept program, which takes this many runs, and the agent's numbers at these paths."""

    program: str
    num_runs: int
    paths: tuple[str, ...]


class Program(NamedTuple):
    """`first` is the run that needed it. If it `lends`, others start and evaluate by its own."""

    first: Experiment
    batch: VmappedRuns
    lends: bool


_KEPT: dict[Signature, Program] = {}
_JOBS_DONE = itertools.count(1)


def program_of(experiment: Experiment, with_hosts: bool) -> str | None:
    """Is equal for runs that differ only in traced numbers, and None if they cannot be vmapped."""
    is_on_host = isinstance(experiment.driver, HostDriver)
    if (is_on_host and not (with_hosts and neighbours.may_share(experiment))) or _has_rows_on_host(
        experiment
    ):
        return None
    blank = traced.with_numbers(
        experiment.agent, dict.fromkeys(traced.numbers(experiment.agent), 0.0)
    )
    described = {**experiment.spec.as_json(), "agent": description.describe(blank), "gin": None}
    return hashlib.sha256(json.dumps(described, sort_keys=True).encode()).hexdigest()


def _kept_program(signature: Signature, build: Callable[[], Experiment]) -> Program:
    if signature not in _KEPT:
        if len(_KEPT) >= _MOST_KEPT:
            forget_programs()
        first = build()
        batch = VmappedRuns([first.driver] * signature.num_runs, signature.paths)
        with first.own_gin_config():
            _KEPT[signature] = Program(first, batch, not batch.acting_reads_numbers())
    return _KEPT[signature]


def _borrowing(experiment: Experiment, program: Program) -> Experiment:
    if not program.lends:
        return experiment
    driver = program.first.driver.for_another_run()
    numbers = traced.numbers(experiment.agent)
    driver.loop = driver.loop.with_numbers({path: numbers[path] for path in program.batch.paths})
    return dataclasses.replace(experiment, driver=driver, evaluation=program.first.evaluation)


def forget_programs() -> None:
    while _KEPT:
        _, program = _KEPT.popitem()
        program.first.close()
    sharing.forget()


def _has_rows_on_host(experiment: Experiment) -> bool:
    """Traces the loop only where it may have any."""
    may_have = experiment.settings.replay_on_host or not machine.shares_memory()
    with experiment.own_gin_config():
        return bool(may_have and memory_checks.size_on_host(experiment.driver.loop))


class PlannedRun(NamedTuple):
    point: Point
    seed: int

    @property
    def name(self) -> str:
        return f"{self.point.name}/seed_{self.seed}"


class CheckedPoint(NamedTuple):
    """A job builds `asked`, and must find the `spec` and the `modules` that were checked.

    Runs of one `program` differ only in their agents' traced `numbers`.
    """

    asked: RunSpec
    spec: RunSpec
    modules: code.Modules
    iteration_steps: int
    program: str | None
    numbers: Mapping[str, float]
    is_on_host: bool

    @property
    def iterations(self) -> int:
        return int(self.spec.runner["num_iterations"])

    def program_for(self, paths: Collection[str]) -> str | None:
        """Is equal for runs that differ only in the numbers at `paths`."""
        others = {path: number for path, number in self.numbers.items() if path not in paths}
        return self.program and f"{self.program} {others}"


class Job(NamedTuple):
    """Paths are as the user gave them, in `working_directory`."""

    working_directory: str
    base_dir: Path
    runs: tuple[PlannedRun, ...]
    points: Mapping[Point, CheckedPoint]
    pauses_after: int | None = None  # In iterations.
    signature: Signature | None = None  # With one, the process keeps the job's program.
    claim: folder.Claim | None = None  # The sweep's. It means nothing on another machine.
    is_tracked: bool = True
    deadline: float = math.inf  # The sweep's.
    debugs_nans: bool = False  # Whether JAX's switch for that is on in the sweep's process.

    @property
    def log(self) -> Path:
        return self.base_dir / LOGS / f"{self.runs[0].name.replace('/', ',')}.txt"

    @property
    def is_host_batch(self) -> bool:
        return len(self.runs) > 1 and self.points[self.runs[0].point].is_on_host

    def check_claim(self) -> None:
        """Keeps the job out of a folder that is no longer its sweep's."""
        if self.claim is not None:
            self.claim.check()

    def failed(self, cause: str) -> Failures:
        return {run.name: cause for run in self.runs}

    def failed_together(self, cause: str) -> Failures:
        """For a cause that may lie in one run's environments, or in their number."""
        return self.failed(BatchFailure(cause) if self.is_host_batch else cause)


def run_job(job: Job, tell: Callable[[str], object] = lambda message: None) -> Failures:
    """Trains the job's runs, from their checkpoints if they have any.

    Output goes to its log. `tell` gets each notice too.
    """

    def pass_on(message: str) -> None:
        notice(message)
        tell(message)

    os.chdir(job.working_directory)
    if job.working_directory not in sys.path:
        sys.path.insert(0, job.working_directory)
    try:
        job.check_claim()
        file = job.log.open("a", buffering=1, encoding="utf-8")
    except RunError as error:
        return job.failed(error.message)
    except OSError as error:
        return job.failed(f"Cannot write to {job.log}: {error.strerror}.")
    log = output.Forgiving(file)
    with (
        file,
        contextlib.redirect_stdout(log),
        contextlib.redirect_stderr(log),
        notices_to(pass_on),
    ):
        try:
            failures = _train(job)
        except Aborted:
            raise
        except OutOfTime as stop:
            failures = job.failed(Postponed(stop))
        except Interrupted as stop:
            failures = job.failed(str(stop))
        except BaseException as error:
            traceback.print_exc()
            failures = job.failed_together(cause_of(error))
        finally:
            log.flush()
            # The process goes on to other jobs, and compiled programs would pile up.
            if job.signature is None and next(_JOBS_DONE) % _MOST_KEPT == 0:
                sharing.forget()
    if log.error:
        return job.failed(f"Cannot write to {job.log}: {log.error.strerror}.") | failures
    return failures


def _train(job: Job) -> Failures:
    deadline = time.monotonic() + _SECONDS_FOR_A_LOCK
    for run in job.runs:
        seconds = max(deadline - time.monotonic(), 0)
        folder.wait_until_free(job.base_dir / run.name, seconds)
    failures = {}

    def on_failure(index: int, error: BaseException) -> None:
        traceback.print_exception(error)
        failures[job.runs[index].name] = cause_of(error)

    with contextlib.ExitStack() as built:
        experiments, batch = _build(job, built)
        trainer.train(experiments, batch, on_failure, job.check_claim)
    return failures


def _build(job: Job, built: contextlib.ExitStack) -> tuple[list[Experiment], VmappedRuns | None]:
    if job.is_host_batch and not _has_begun(job):
        checked, path = job.points[job.runs[0].point], job.base_dir / job.runs[0].point.name
        neighbours.check(lambda: _build_as_checked(checked, path, traces=False))
    experiments, batch = list[Experiment](), None
    for point, runs in itertools.groupby(job.runs, lambda run: run.point):
        build_point = functools.partial(
            _build_as_checked, job.points[point], job.base_dir / point.name
        )
        own = built.enter_context(contextlib.closing(build_point(traces=job.signature is None)))
        if job.signature:
            program = _kept_program(job.signature, build_point)
            own, batch = _borrowing(own, program), program.batch
        for index, run in enumerate(runs):
            if index and isinstance(own.driver, HostDriver):
                further = built.enter_context(contextlib.closing(build_point(traces=False)))
                own = further.with_programs_of(own)
            experiments.append(_of_job(own.for_seed(run.seed, job.base_dir / run.name), job))
    experiments = experiments if job.is_tracked else list(map(_without_trackers, experiments))
    drivers = [experiment.driver for experiment in experiments]
    if batch or len(drivers) > 1:
        batch = batch or VmappedRuns(drivers)
        built.enter_context(batch.reused_for(drivers))
    return experiments, batch


def _of_job(experiment: Experiment, job: Job) -> Experiment:
    debugs_nans = experiment.debugs_nans or job.debugs_nans
    return dataclasses.replace(
        experiment, pauses_after=job.pauses_after, deadline=job.deadline, debugs_nans=debugs_nans
    )


def _has_begun(job: Job) -> bool:
    """A batch that has trained stays one, so that it rounds as before."""
    return any((job.base_dir / run.name / folder.RECORD).exists() for run in job.runs)


def _without_trackers(experiment: Experiment) -> Experiment:
    hooks = tuple(own for own in experiment.settings.hooks if not isinstance(own, Tracker))
    settings = traced.with_numbers(experiment.settings, {"hooks": hooks})
    return dataclasses.replace(experiment, settings=settings)


def _build_as_checked(checked: CheckedPoint, path: Path, traces: bool = True) -> Experiment:
    """Modules, datasets and policy files may have changed since the check. The bindings cannot.

    The planner has already compared the code with that of the stored runs.
    """
    config = dataclasses.replace(checked.asked.config, imports=checked.spec.config.imports)
    built = build(dataclasses.replace(checked.asked, config=config), path, traces)
    with contextlib.ExitStack() as unless_it_is_alike:
        unless_it_is_alike.callback(built.close)
        found = changes.between(checked.spec, built.spec, built.settings, built.agent)
        if edited := [*code.changed(checked.modules, built.running_modules()), *map(str, found)]:
            raise RunError(f"Since the runs were checked, there has been a change of {edited[0]}.")
        unless_it_is_alike.pop_all()
    return dataclasses.replace(built, modules=checked.modules, allows_code_change=True)


def cause_of(error: BaseException) -> str:
    shown = exit_as_failure(error) if isinstance(error, SystemExit) else error
    if isinstance(shown, InputError | RunError):
        text = shown.message
    else:
        text = f"{type(error).__name__}: {error}".partition("\n")[0]
    text = credentials.removed_from(text)
    return text if _is_of_the_machine(error) else CodeFailure(text)


def _is_of_the_machine(error: BaseException | None) -> bool:
    """Libraries, and this one too, put their own errors around those of the system."""
    if error is None or isinstance(error, _OF_THE_MACHINE):
        return error is not None
    return _is_of_the_machine(error.__cause__ or error.__context__)
