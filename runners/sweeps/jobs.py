"""The work that a sweep hands to one process: a single run, or a batch of them."""

import contextlib
import itertools
import os
import sys
import time
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import jax

from agents.errors import InputError
from runners.experiment.runner import Runner
from runners.experiment.schedules import create_runner
from runners.gin_config.parsing import load_gin_configs
from runners.storage import folder
from runners.support import output
from runners.support.errors import Aborted, Interrupted, RunError, exit_as_failure
from runners.sweeps.grid import Point
from runners.sweeps.lockstep import Lockstep

LOGS = "logs"
_SECONDS_FOR_A_LOCK = 30

Failures = dict[str, str]  # The cause, by the run's name.


class Run(NamedTuple):
    point: Point
    seed: int

    @property
    def name(self) -> str:
        return f"{self.point.name}/seed_{self.seed}"


class SweepConfig(NamedTuple):
    """What all runs share. Paths are as the user gave them, in `working_directory`."""

    working_directory: str
    base_dir: Path
    gin_files: tuple[str, ...]
    gin_bindings: tuple[str, ...]

    def runner(self, point: Point) -> Runner:
        load_gin_configs(self.gin_files, [*self.gin_bindings, *point.bindings])
        return create_runner(self.base_dir / point.name)


class Job(NamedTuple):
    config: SweepConfig
    runs: tuple[Run, ...]
    claim: folder.Claim | None = None  # The sweep's. It means nothing on another machine.

    @property
    def log(self) -> Path:
        return self.config.base_dir / LOGS / f"{self.runs[0].name.replace('/', ',')}.txt"

    def check_claim(self) -> None:
        """Keeps the job out of a folder that is no longer its sweep's."""
        if self.claim is not None:
            self.claim.check()

    def failed(self, cause: str) -> Failures:
        return {run.name: cause for run in self.runs}


def run_job(job: Job) -> Failures:
    """Trains the job's runs, from their checkpoints if they have any. Output goes to its log."""
    os.chdir(job.config.working_directory)
    if job.config.working_directory not in sys.path:
        sys.path.insert(0, job.config.working_directory)
    try:
        job.check_claim()
        file = job.log.open("a", buffering=1, encoding="utf-8")
    except RunError as error:
        return job.failed(error.message)
    except OSError as error:
        return job.failed(f"Cannot write to {job.log}: {error.strerror}.")
    log = output.Forgiving(file)
    with file, contextlib.redirect_stdout(log), contextlib.redirect_stderr(log):
        try:
            failures = _train(job)
        except Aborted:
            raise
        except Interrupted as stop:
            failures = job.failed(str(stop))
        except BaseException as error:
            traceback.print_exc()
            failures = job.failed(_cause(error))
        finally:
            log.flush()
            # The process goes on to other jobs, and compiled programs would pile up.
            jax.clear_caches()
    if log.error:
        return job.failed(f"Cannot write to {job.log}: {log.error.strerror}.") | failures
    return failures


def _train(job: Job) -> Failures:
    deadline = time.monotonic() + _SECONDS_FOR_A_LOCK
    for run in job.runs:
        seconds = max(deadline - time.monotonic(), 0)
        folder.wait_until_free(job.config.base_dir / run.name, seconds)
    with contextlib.ExitStack() as built:
        runners = list(_runners(job, built))
        if len(runners) == 1:
            job.check_claim()
            runners[0].run_experiment()
            return {}
        failures = Lockstep([runner.as_experiment() for runner in runners], job.check_claim).run()
    return {job.runs[index].name: _cause(error) for index, error in failures.items()}


def _runners(job: Job, built: contextlib.ExitStack) -> Iterator[Runner]:
    for point, runs in itertools.groupby(job.runs, lambda run: run.point):
        runner = job.config.runner(point)
        built.callback(lambda own=runner: own.close())  # type: ignore[misc]
        yield from (runner.for_seed(run.seed, job.config.base_dir / run.name) for run in runs)


def _cause(error: BaseException) -> str:
    if isinstance(error, SystemExit):
        error = exit_as_failure(error)
    if isinstance(error, InputError | RunError):
        return error.message
    return f"{type(error).__name__}: {error}".partition("\n")[0]
