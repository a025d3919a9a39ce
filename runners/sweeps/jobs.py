"""The work that a sweep hands to one process: a single run, or a batch of them."""

import contextlib
import dataclasses
import functools
import itertools
import os
import sys
import time
import traceback
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import gin
import jax

from agents.errors import InputError
from runners.drivers.vmapped import VmappedRuns
from runners.experiment import opening
from runners.experiment.hooks import mlflow, video, wandb  # noqa: F401 (Gin must know them.)
from runners.experiment.parts import Location
from runners.experiment.runner import Runner, TrainRunner
from runners.experiment.schedules import create_runner
from runners.gin_config.parsing import load_gin_configs
from runners.storage import folder
from runners.support import output
from runners.support.errors import Aborted, Interrupted, RunError, exit_as_failure
from runners.sweeps import programs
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

    @classmethod
    def of(
        cls,
        gin_files: Sequence[Location],
        gin_bindings: Sequence[str],
        base_dir: Location | None,
        label: str,
    ) -> "SweepConfig":
        """Loads the config. Without a `base_dir` here or there, `label` names a new folder."""
        load_gin_configs(gin_files, gin_bindings)
        bound = gin.get_bindings(TrainRunner).get("base_dir")
        path = folder.local(str(base_dir or bound or folder.new_folder(label)))
        files = [gin_files] if isinstance(gin_files, str | os.PathLike) else gin_files
        bindings = [gin_bindings] if isinstance(gin_bindings, str) else gin_bindings
        return cls(os.getcwd(), path, tuple(map(str, files)), tuple(bindings))

    def runner(self, point: Point) -> Runner:
        load_gin_configs(self.gin_files, [*self.gin_bindings, *point.bindings])
        return create_runner(self.base_dir / point.name)


class Job(NamedTuple):
    config: SweepConfig
    runs: tuple[Run, ...]
    claim: folder.Claim | None = None  # The sweep's. It means nothing on another machine.
    pauses_after: int | None = None  # In iterations.
    signature: programs.Signature | None = None  # With one, the process keeps the job's program.
    program: str | None = None  # Tells a pool which jobs would share a kept program.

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
            if job.signature is None:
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
        runners, batch = _build(job, built)
        experiments = [
            dataclasses.replace(runner.as_experiment(), pauses_after=job.pauses_after)
            for runner in runners
        ]
        if len(experiments) == 1 and batch is None:
            job.check_claim()
            with opening.opened(experiments[0]) as training:
                if training is not None:
                    training.run()
            return {}
        failures = Lockstep(experiments, job.check_claim, batch).run()
    return {job.runs[index].name: _cause(error) for index, error in failures.items()}


def _build(job: Job, built: contextlib.ExitStack) -> tuple[list[Runner], VmappedRuns | None]:
    runners, batch = list[Runner](), None
    for point, runs in itertools.groupby(job.runs, lambda run: run.point):
        build = functools.partial(job.config.runner, point)
        if job.signature is None:
            runner = build()
        else:
            runner, batch = programs.obtain(build, job.signature)
        built.callback(lambda own=runner: own.close())  # type: ignore[misc]
        runners += [runner.for_seed(run.seed, job.config.base_dir / run.name) for run in runs]
    return runners, batch


def _cause(error: BaseException) -> str:
    if isinstance(error, SystemExit):
        error = exit_as_failure(error)
    if isinstance(error, InputError | RunError):
        return error.message
    return f"{type(error).__name__}: {error}".partition("\n")[0]
