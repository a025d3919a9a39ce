"""Checks every run of a sweep, and decides which of them share a program."""

import contextlib
import dataclasses
import io
import sys
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import gin
import numpy as np

from agents.errors import InputError, notice
from runners.drivers.vmapped import VmappedRuns
from runners.experiment import memory_checks, opening
from runners.experiment.runner import Runner, TrainRunner
from runners.support import machine
from runners.support.errors import RunError, failing_on_exit
from runners.sweeps import programs
from runners.sweeps.grid import Point
from runners.sweeps.jobs import Job, Run, SweepConfig

# Each run keeps three files open. Below the least, another program costs more than it saves.
_LARGEST_BATCH, _SMALLEST_BATCH = 256, 4
# Runs are opened apart before they move into their batch, and updates need room too.
_COPIES = 2.5
_TEMPORARIES: dict[str | None, int] = {}


class Needs(NamedTuple):
    """What one run of a point takes. Runs of the same `program` can share a batch."""

    iterations: int
    iteration_steps: int
    size: int  # In the device's memory.
    processes: int
    program: str | None
    host_size: int = 0  # Of the observations that lie apart from that, in the host's.
    temporaries: int = 0  # Of an update, on an accelerator.

    def in_host_memory(self, is_on_cpu: bool) -> int:
        return self.host_size + (self.size if is_on_cpu else 0)

    def largest_batch(self, memory: float) -> int:
        return int(
            np.clip(int(memory / (_COPIES * self.size + self.temporaries)), 1, _LARGEST_BATCH)
        )


_UNKNOWN = Needs(iterations=0, iteration_steps=0, size=1, processes=1, program=None)


@dataclasses.dataclass
class Plan:
    config: SweepConfig
    needs: dict[Point, Needs]
    runs: list[Run]
    # Why a point could not be checked. Its runs are tried all the same, and fail one by one.
    unchecked: dict[Point, str] = dataclasses.field(default_factory=dict)
    said: set[str] = dataclasses.field(default_factory=set)

    def jobs(self, stored: Sequence[Sequence[str]], workers: int, memory: float) -> list[Job]:
        """`stored` are the batches of earlier commands. Runs stay in them, and so round alike."""
        left, batches = {run.name: run for run in self.runs}, list[list[Run]]()
        for names in stored:
            batches += self._by_program([left.pop(name) for name in names if name in left])
        groups = self._by_program(list(left.values()))
        for group in groups:
            for_memory = -(-len(group) // self.needs[group[0].point].largest_batch(memory))
            count = max(for_memory, min(workers // len(groups), len(group) // _SMALLEST_BATCH))
            batches += [[group[i] for i in own] for own in np.array_split(range(len(group)), count)]
        return [Job(self.config, tuple(batch)) for batch in batches]

    def _by_program(self, runs: list[Run]) -> list[list[Run]]:
        groups: dict[str, list[Run]] = {}
        for run in runs:
            groups.setdefault(self.needs[run.point].program or run.name, []).append(run)
        return list(groups.values())


def check(config: SweepConfig, points: Sequence[Point], seeds: int) -> Plan:
    """Builds every point, and looks at every run's folder. Nothing is written."""
    plan, alike = Plan(config, {}, []), dict[str, dict[Point, Any]]()
    said = {point: io.StringIO() for point in points}
    for point in points:
        try:
            with blaming(point), contextlib.redirect_stderr(said[point]), failing_on_exit():
                runner = _check_point(config, point, seeds)
            first_seed, needs = runner.seed, needs_of(runner)
        except RunError as error:
            plan.unchecked[point] = error.message
            first_seed, needs = int(gin.get_bindings(TrainRunner).get("seed", 0)), _UNKNOWN
        plan.runs += [Run(point, first_seed + index) for index in range(seeds)]
        plan.needs[point] = needs
        if needs.program:
            alike.setdefault(needs.program, {})[point] = runner.driver
    plan.said = _say_once(said)
    for drivers in alike.values():
        if len(drivers) > 1 and not VmappedRuns(list(drivers.values())).can_trace():
            plan.needs |= {p: plan.needs[p]._replace(program=p.name) for p in drivers}
    return plan


def _check_point(config: SweepConfig, point: Point, seeds: int) -> Runner:
    with contextlib.closing(config.runner(point)) as runner:
        for seed in range(runner.seed, runner.seed + seeds):
            own = runner.for_seed(seed, config.base_dir / Run(point, seed).name).as_experiment()
            opening.check(own)
            for change in opening.pending_changes(own):
                notice(f"this changes {change}, for what is left of the earlier runs.")
    return runner


def needs_of(runner: Runner) -> Needs:
    if runner.num_devices > 1:
        raise InputError(
            "A sweep or a search gives each run one device, and uses all that there are. Unbind "
            "Runner.num_devices."
        )
    experiment = runner.as_experiment()
    program, host_size = programs.identity(runner), memory_checks.size_on_host(runner.driver.loop)
    size = machine.size_of(runner.driver.loop.shapes)
    processes = -(-runner.num_envs // runner.envs_per_worker) if runner.worker_processes else 1
    return Needs(
        runner.num_iterations,
        experiment.iteration_steps,
        size,
        processes,
        program,
        host_size,
        _temporaries(runner, program),
    )


def _temporaries(runner: Runner, program: str | None) -> int:
    """Finding them takes a compilation, so points of one program share it."""
    if machine.shares_memory():
        return 0
    if program is None or program not in _TEMPORARIES:
        _TEMPORARIES[program] = memory_checks.temporaries(runner.driver.loop)
    return _TEMPORARIES[program]


@contextlib.contextmanager
def blaming(point: Point) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        where = f"With {point.label}: " if point.bindings else ""
        raise InputError(where + error.message) from None


def _say_once(said: dict[Point, io.StringIO]) -> set[str]:
    """A notice that holds for only some points names them."""
    labels: dict[str, list[str]] = {}
    for point, text in said.items():
        for line in dict.fromkeys(text.getvalue().splitlines()):
            labels.setdefault(line, []).append(point.label)
    for line, own in labels.items():
        where = f" (With {'; '.join(own)}.)" if len(own) < len(said) else ""
        print(line + where, file=sys.stderr)
    return set(labels)
