"""Checks a search's settings, and turns the trials of each round into a sweep's jobs."""

import contextlib
import hashlib
import io
import math
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from agents.errors import InputError, shorten
from agents.settings import traced
from runners.drivers.vmapped import VmappedRuns
from runners.experiment import opening, tracing
from runners.experiment.runner import Runner
from runners.searches.spaces import Choice, Space
from runners.storage import folder
from runners.storage.searches import Search
from runners.support.errors import RunError
from runners.sweeps import plan, programs
from runners.sweeps.grid import Point
from runners.sweeps.jobs import Job, Run, SweepConfig
from runners.sweeps.placement import Place
from runners.sweeps.plan import Needs, Plan

Values = Mapping[str, str]
_FEWEST_RUNS_IN_BATCH = 3
_UNBUILT = Needs(iterations=1, iteration_steps=0, size=1, processes=1, program=None)


class Planner:
    """Builds the user's own settings, and each end and item of the space. Nothing is written.

    Attributes:
        checked: What those need, for a pool or a cluster to go by.
    """

    def __init__(self, config: SweepConfig, space: Space, tasks: Sequence[Point]) -> None:
        self.config, self.checked = config, Plan(config, {}, [])
        self._space, self._tasks = space, tasks
        self._drivers: dict[str, Any] = {}  # One for each program that has been traced.
        self._needs: dict[tuple[str, ...], Needs] = {}
        in_grid = {binding.partition(" = ")[0] for binding in tasks[0].bindings}
        if both := sorted(in_grid & space.keys()):
            raise InputError(f"Both --grid and --space name {shorten(both[0])}. Remove one.")
        starts = [self._check(task.bindings) for task in tasks]
        self.first_seed = starts[0].seed
        self.num_iterations = max(runner.num_iterations for runner in starts)
        if not all(runner.num_iterations for runner in starts):
            raise InputError("A search needs runs that train. Raise Runner.num_iterations from 0.")
        examples = {name: self._check_setting(name) for name in space}
        self._paths = tuple(sorted({p for own in examples.values() for p in _varying(own)}))
        batches = (VmappedRuns([driver], self._paths) for driver in self._drivers.values())
        if self._paths and not all(batch.can_trace() for batch in batches):
            self._paths = ()
        self._num_programs = math.prod(
            space[name].size
            for name, own in examples.items()
            if len({programs.identity(runner, self._paths) for runner in own}) > 1
        )

    @property
    def is_vmapped(self) -> bool:
        return bool(self._drivers)

    def jobs_at_a_time(self, place: Place, search: Search, batch_size: int) -> int:
        """Is the same in every round, so that the processes keep their cores and programs."""
        runs = batch_size * len(search.seeds) * len(search.tasks)
        return min(place.workers, -(-runs // search.runs_in_batch) if self.is_vmapped else runs)

    def runs_in_batch(self, place: Place, batch_size: int, seeds: int) -> int:
        """All batches have one size, so that each program is compiled once.

        On a CPU a larger one is no faster for each run, and would leave more places idle.
        """
        alike = max(int(batch_size // self._num_programs), 1)
        for_gpus = max(alike // place.workers, 1)
        trials = for_gpus if place.has_gpus else min(alike, -(-_FEWEST_RUNS_IN_BATCH // seeds))
        fitting = min(needs.largest_batch(place.memory) for needs in self.checked.needs.values())
        parts = -(-trials * seeds // fitting)
        return -(-trials * seeds // parts)

    def points(self, name: str, values: Values) -> list[Point]:
        """Returns a point for each task. `name` is the folder that holds them."""
        return [
            Point(f"{name}/{task.name}" if task.bindings else name, task.bindings + _bind(values))
            for task in self._tasks
        ]

    def jobs(
        self, runs: Sequence[Run], iterations: int, runs_in_batch: int
    ) -> tuple[Plan, list[Job]]:
        """Returns the work of bringing these runs to that many iterations."""
        needs = {point: self._needs_of(point) for point in dict.fromkeys(run.point for run in runs)}
        alike: dict[str, list[Run]] = {}
        jobs = []
        for run in runs:
            if program := needs[run.point].program:
                alike.setdefault(program, []).append(run)
            else:
                jobs.append(Job(self.config, (run,), pauses_after=iterations))
        signature = programs.Signature(runs_in_batch, self._paths)
        for program, own in alike.items():
            for start in range(0, len(own), runs_in_batch):
                batch = tuple(own[start : start + runs_in_batch])
                jobs.append(Job(self.config, batch, None, iterations, signature, program))
        cut = {
            point: own._replace(iterations=min(own.iterations, iterations))
            for point, own in needs.items()
        }
        return Plan(self.config, cut, list(runs), said=self.checked.said), jobs

    def config_text(self, point: Point) -> str:
        with tracing.skipped():
            return self._build(point).config

    def check_unchanged(self, runs: Iterable[Run]) -> None:
        """Compares the first of these runs that has begun with what the settings now give."""
        for run in runs:
            if (path := self.config.base_dir / run.name).joinpath(folder.RECORD).exists():
                with tracing.skipped():
                    experiment = self._build(run.point).for_seed(run.seed, path).as_experiment()
                if changes := opening.pending_changes(experiment):
                    raise InputError(
                        f"The search in {self.config.base_dir} cannot go on with a change of "
                        f"{changes[0]}, as its scores would not compare. Undo that, or search in "
                        "a new --base_dir."
                    )
                return

    def _check(self, bindings: tuple[str, ...]) -> Runner:
        """Traces each program once. Other numbers in it need only the checks of their ranges."""
        point = Point("start", bindings)
        with plan.blaming(point):
            if self._drivers:
                with tracing.skipped():
                    runner = self._build(point)
                if programs.identity(runner) in self._drivers:
                    return runner
            runner = self._build(point)
        self.checked.needs[point] = needs = plan.needs_of(runner)
        if needs.program:
            self._drivers[needs.program] = runner.driver
        return runner

    def _check_setting(self, name: str) -> list[Runner]:
        """Returns a runner for each example of a setting's values, where they make a difference."""
        examples = self._space[name].examples()
        for context in self._contexts(name):
            runners = [self._check(context + _bind({name: text})) for text in examples]
            if len(examples) == 1 or len({runner.config for runner in runners}) > 1:
                return runners
        raise InputError(
            f"--space names {shorten(name)}, but no run would use it, or its values are all the "
            "same. See which settings a run uses with runners.train --dry_run."
        )

    def _contexts(self, name: str) -> Iterator[tuple[str, ...]]:
        """A setting may count only on some tasks, or only with one item of another's list."""
        yield from (task.bindings for task in self._tasks)
        for other, dimension in self._space.items():
            if other != name and isinstance(dimension, Choice):
                for item in dimension.items:
                    yield self._tasks[0].bindings + _bind({other: item})

    def _needs_of(self, point: Point) -> Needs:
        """A trial that cannot be built is tried all the same, and fails alone with the cause."""
        if point.bindings not in self._needs:
            try:
                with tracing.skipped():
                    runner = self._build(point)
            except (InputError, RunError):
                return _UNBUILT
            program = programs.identity(runner, self._paths)
            self._needs[point.bindings] = _UNBUILT._replace(
                iterations=runner.num_iterations,
                iteration_steps=runner.as_experiment().iteration_steps,
                program=program and hashlib.sha256(program.encode()).hexdigest(),
            )
        return self._needs[point.bindings]

    def _build(self, point: Point) -> Runner:
        """Says each notice once, however many trials have it."""
        with contextlib.redirect_stderr(io.StringIO()) as said:
            runner = self.config.runner(point)
            runner.close()
        for line in said.getvalue().splitlines():
            if line not in self.checked.said:
                self.checked.said.add(line)
                print(line, file=sys.stderr)
        return runner


def _bind(values: Values) -> tuple[str, ...]:
    return tuple(f"{name} = {text}" for name, text in values.items())


def _varying(runners: Sequence[Runner]) -> set[str]:
    """Returns the paths of the traced numbers that differ among runs of one program."""
    seen: dict[tuple[str, str], set[float]] = {}
    for runner in runners:
        if program := programs.identity(runner):
            for path, number in traced.numbers(runner.agent).items():
                seen.setdefault((program, path), set()).add(number)
    return {path for (_, path), numbers in seen.items() if len(numbers) > 1}
