"""One run on several processes: what they must have in common, and all that the others do.

Process 0 trains as any run does. Whenever it touches the state that the devices divide, it asks
the other processes for the same, under a name that `follow` knows.
"""

import contextlib
import os
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, cast

import jax.numpy as jnp

from agents.errors import InputError
from replay_memory.devices import BY_ROW
from runners.drivers.batches import Alone
from runners.drivers.chunk import ChunkRunner
from runners.drivers.endings import ChunkResult
from runners.drivers.pacing import Pacer
from runners.experiment import opening
from runners.experiment.building.devices import refuse_differences
from runners.experiment.experiment import Experiment
from runners.experiment.open_run import OpenRun
from runners.run_spec import changes, code
from runners.run_spec.spec import RunSpec
from runners.storage import folder, records
from runners.support import machine
from runners.support.program_cache import cache_programs
from runners.support.signals import Signals


class InStep(Alone):
    """The others' chunks are as long as those that process 0 can afford by its own clock."""

    def __init__(self, experiment: Experiment) -> None:
        super().__init__(experiment.driver)
        self._hosts, self._pacer = experiment.hosts, _pacer_of(experiment)

    def run(self, steps: int, rooms: Sequence[float | None]) -> list[ChunkResult]:
        with self._hosts.asking("chunk", steps, self._pacer.affordable):
            return super().run(steps, rooms)


def check(experiment: Experiment, is_dry_run: bool = False) -> None:
    """All call it. It leaves nothing on the disk."""
    if experiment.hosts.count > 1:
        _check_folder(experiment)
        _check_alike(experiment, is_dry_run)
        # Devices connect at their first collective, and would not wait out a long compilation.
        devices = experiment.driver.loop.devices
        devices.gathered(devices.place(jnp.zeros(devices.count), BY_ROW)).block_until_ready()


def follow(experiment: Experiment, signals: Signals) -> None:
    """Returns when the run has finished, or raises what has ended it in process 0."""
    run, driver, hosts = OpenRun(experiment), experiment.driver, experiment.hosts

    def chunk(steps: int, affordable: int) -> None:
        _pacer_of(experiment).affordable = affordable
        driver.run(steps, room=0)

    def sample(seed: int, size: int) -> None:
        driver.loop.sample(driver.state.buffer_state, seed, size)

    requests: dict[str, Any] = {
        "prepare": lambda: run.prepare(opening.initial_weights(experiment)),
        "start": run.start_driver,
        "restore": lambda name: run.restore_driver(run.checkpoints.read(name)),
        "chunk": chunk,
        "clear_metrics": driver.clear_metrics,
        "save_shares": run.save_shares,
        "sample": sample,
        "signal": lambda: signals.received,
    }
    cache_programs()
    driver.chunks.expect_iterations_of(experiment.iteration_steps)
    print(f"Process {hosts.index} of {hosts.count} has joined. Process 0 reports.", flush=True)
    hosts.serve(requests)


def _pacer_of(experiment: Experiment) -> Pacer:
    return cast(ChunkRunner, experiment.driver.chunks).pacer


def _check_alike(experiment: Experiment, is_dry_run: bool) -> None:
    conditions = records.present_conditions(experiment.packages, 1)
    ours = {
        **records.that_matter(conditions, experiment.packages, False, machine.shares_memory()),
        "the code of Levodopa": code.checksum_of_ours(),
        **{f"the code of {name}": own for name, own in experiment.running_modules().items()},
        "create_runner.schedule": experiment.spec.schedule,
        "--dry_run": is_dry_run,
    }

    def check_one(index: int, facts: Any) -> None:
        spec, theirs = RunSpec.from_json(facts[0]), facts[1]
        found = changes.between(spec, experiment.spec, experiment.settings, experiment.agent)
        theirs |= {change.setting: change.old for change in found}
        refuse_differences(index, theirs, ours | {change.setting: change.new for change in found})

    experiment.hosts.check([experiment.spec.as_json(), ours], check_one)


def _check_folder(experiment: Experiment) -> None:
    """The others must find a file that process 0 has made, at their own path for the folder."""
    hosts, path = experiment.hosts, Path(os.path.abspath(experiment.folder))

    def check_one(index: int, facts: Any) -> None:
        if not facts["is_shared"]:
            raise InputError(
                f"The folder {facts['path']} of process {index} is not the folder {path} of "
                "process 0. Give all the same --base_dir, on a file system that they share."
            )

    with contextlib.nullcontext() if hosts.index else _marked(path) as marker:
        name, *missing = hosts.of_first(marker)
        nearest = [path, *path.parents][min(len(missing), len(path.parents))]
        is_shared = nearest.joinpath(*missing) == path and os.path.exists(nearest / name)
        hosts.check({"is_shared": is_shared, "path": str(path)}, check_one)


@contextlib.contextmanager
def _marked(path: Path) -> Iterator[list[str]]:
    """Marks the folder or its nearest parent. Yields the mark's name, and the way from there."""
    nearest = next(own for own in (path, *path.parents) if os.path.isdir(own))
    with contextlib.ExitStack() as made:
        try:
            mark = made.enter_context(tempfile.NamedTemporaryFile(prefix=folder.LOCK, dir=nearest))
        except OSError as error:
            raise folder.unwritable(path, error) from None
        yield [Path(mark.name).name, *path.relative_to(nearest).parts]
