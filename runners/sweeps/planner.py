"""The one planner. It resolves each point of a sweep or a search once, and makes their jobs."""

import contextlib
import dataclasses
import functools
import math
import os
import time
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

import gin
import numpy as np

from agents.errors import InputError, notice, notices_to, shorten
from agents.settings import gin_internals, traced
from runners.drivers.batches import VmappedRuns
from runners.drivers.host import HostDriver
from runners.experiment import opening
from runners.experiment.building.build import build
from runners.experiment.experiment import Experiment
from runners.experiment.run_settings import Location, TrainSettings
from runners.experiment.runner import bound_schedule
from runners.gin_config import frozen, parsing
from runners.gin_config.files import ReadFiles
from runners.run_spec import code
from runners.run_spec.changes import Change
from runners.run_spec.spec import STOPPING, WATCHING, RunSpec
from runners.storage import folder, records
from runners.support import nan_switch
from runners.support.errors import RunError
from runners.support.time_limit import TimeLimit, deadline_after
from runners.sweeps import jobs
from runners.sweeps.grid import Point
from runners.sweeps.jobs import CheckedPoint, Failures, Job, PlannedRun
from runners.sweeps.needs import Needs, check_open_files, needs_of

# For fewer runs, another program costs more than it saves.
_SMALLEST_BATCH = 4


class Planner:
    """It reads each gin file once. Only `rename_tasks` writes anything.

    Attributes:
        checked: The points that could be built.
        causes: Why others could not. Their runs fail, and leave the rest going.
        paths: The traced numbers in which the runs of a batch may differ.
        time_limit: That of the whole command, which is the shortest of any point.
    """

    def __init__(
        self,
        gin_files: Sequence[Location],
        gin_bindings: Sequence[str],
        base_dir: Location | None,
        kind: str,
        may_change: Collection[str],
        allows_code_change: bool = False,
    ) -> None:
        """`may_change` are the runner's fields in which the folder's runs may differ from these."""
        self._began, self.time_limit = time.time(), TimeLimit()
        self._files, self._read_files, self._kind = gin_files, ReadFiles(), kind
        self._bindings = parsing.as_lines(gin_bindings)
        self._may_change = {"seed", *WATCHING, *may_change}
        self._allows_code_change = allows_code_change
        self.checked: dict[Point, CheckedPoint] = {}
        self.causes: dict[Point, str] = {}
        self.paths: tuple[str, ...] = ()
        self._needs: dict[str | Point, Needs] = {}  # By program, if the runs can be vmapped.
        self._traced: dict[str, Experiment] = {}  # One of each program, closed.
        self._untold: dict[str, dict[str, None]] = {}  # The labels of each notice's points.
        self._told: set[str] = set()
        self._renamed: dict[Path, records.Record] = {}  # The runs whose `task_name` is to change.
        with notices_to(lambda message: None), self._loaded(()):
            bound = gin.get_bindings(TrainSettings)
        self.first_seed = int(bound.get("seed", 0))
        location = base_dir or bound.get("base_dir") or folder.new_folder(kind)
        self.base_dir, self._working_directory = folder.local(str(location)), os.getcwd()

    @property
    def needs(self) -> Collection[Needs]:
        return self._needs.values() or [Needs()]

    @property
    def is_vmapped(self) -> bool:
        return bool(self._traced)

    def check(self, point: Point, num_seeds: int = 0, traces: bool = True) -> CheckedPoint:
        """Builds a point, and compares it with the runs in its folder.

        Each program is traced once. Other numbers in it need only the checks of their ranges.
        """
        if point not in self.checked:
            with self._on_behalf_of(point):
                with self._loaded(point.bindings):
                    asked = RunSpec.from_gin(bound_schedule())
                _refuse_credentials(point, asked.config.without_credentials())
                with contextlib.closing(self._build(asked, point, traces)) as built:
                    self._check_folders(point, built, num_seeds)
            deadline = deadline_after(built.settings.max_wall_seconds, self._began)
            self.time_limit.deadline = min(self.time_limit.deadline, deadline)
            program, numbers = self._program_of(built), traced.numbers(built.agent)
            own = built.spec, built.modules, built.iteration_steps, program, numbers
            self.checked[point] = CheckedPoint(asked, *own, isinstance(built.driver, HostDriver))
        return self.checked[point]

    def try_to_check(
        self, point: Point, failure: Any = RunError, num_seeds: int = 0, traces: bool = True
    ) -> CheckedPoint | None:
        """Notes an error of the kind `failure` as the cause for which the point's runs fail."""
        self.causes.pop(point, None)
        try:
            return self.check(point, num_seeds, traces)
        except failure as error:
            self.causes[point] = error.message
            return None

    def share_programs(self, among: Sequence[CheckedPoint]) -> None:
        """Chooses `paths`: the numbers that differ within a program, if its code takes arrays."""
        seen: dict[tuple[str, str], set[float]] = {}
        for own in among:
            for path, number in own.numbers.items() if own.program else ():
                seen.setdefault((str(own.program), path), set()).add(number)
        self.paths = tuple(sorted({path for (_, path), own in seen.items() if len(own) > 1}))
        for experiment in self._traced.values() if self.paths else ():
            with experiment.own_gin_config():
                if not VmappedRuns([experiment.driver], self.paths).can_trace():
                    self.paths = ()

    def rename_tasks(self) -> None:
        """Gives stored runs a new `task_name`, including those that no job will open."""
        while self._renamed:
            path, record = self._renamed.popitem()
            with folder.claim(path) as claim:
                records.write(claim, record)

    def tell(self, message: str, where: str = "") -> None:
        """Gives each notice once, however many runs have it."""
        if message not in self._told:
            self._told.add(message)
            notice(message + where)

    def tell_notices(self, num_points: int = 0) -> None:
        """Gives those of the checks so far. One that holds for fewer points names them."""
        for message, labels in self._untold.items():
            self.tell(message, f" (With {'; '.join(labels)}.)" if len(labels) < num_points else "")

    def failures(self, runs: Sequence[PlannedRun]) -> Failures:
        return {run.name: self.causes[run.point] for run in runs if run.point in self.causes}

    def jobs_by_room(
        self,
        runs: Sequence[PlannedRun],
        stored: Sequence[Sequence[str]],
        workers: int,
        memory: float,
        host_batches: int,
    ) -> list[Job]:
        """`stored` are the batches of earlier commands. Runs stay in them, and so round alike.

        Host environments step in turn, so their batches come to a multiple of `host_batches`.
        """
        left, batches = {run.name: run for run in runs}, list[list[PlannedRun]]()
        for names in stored:
            batches += self._by_program([left.pop(name) for name in names if name in left])
        groups = self._by_program(list(left.values()))
        for group in groups:
            needs = self._needs[self.checked[group[0].point].program or group[0].point]
            for_memory = -(-len(group) // needs.largest_batch(memory))
            count = max(for_memory, min(workers // len(groups), len(group) // _SMALLEST_BATCH))
            if needs.is_on_host:
                unit = host_batches // math.gcd(host_batches, len(groups))
                count = min(-(-for_memory // unit) * unit, len(group))
            batches += [[group[i] for i in own] for own in np.array_split(range(len(group)), count)]
        return [self._job(batch) for batch in batches]

    def jobs_of_one_size(self, runs: Sequence[PlannedRun], size: int, iterations: int) -> list[Job]:
        """These pause after `iterations`. Processes keep their programs for later ones."""
        return [
            self._job(group[start : start + size], iterations, size)
            for group in self._by_program(runs)
            for start in range(0, len(group), size)
        ]

    def jobs_apart(self, runs: Sequence[PlannedRun]) -> list[Job]:
        return [self._job([run]) for run in runs]

    def _program_of(self, built: Experiment) -> str | None:
        """A search's batches have one size, which need not suit environments on the host."""
        return jobs.program_of(built, with_hosts=self._kind == "sweep")

    def _by_program(self, runs: Sequence[PlannedRun]) -> list[list[PlannedRun]]:
        groups: dict[str, list[PlannedRun]] = {}
        for run in runs:
            if own := self.checked.get(run.point):
                groups.setdefault(own.program_for(self.paths) or run.name, []).append(run)
        return list(groups.values())

    def _job(
        self, runs: Sequence[PlannedRun], pauses_after: int | None = None, size: int = 0
    ) -> Job:
        """With a `size`, the process keeps the program of a batch of that many runs."""
        check_open_files(len(runs))
        points = {run.point: self.checked[run.point] for run in runs}
        program = points[runs[0].point].program_for(self.paths)
        signature = jobs.Signature(program, size, self.paths) if size and program else None
        place = self._working_directory, self.base_dir
        return Job(
            *place, tuple(runs), points, pauses_after, signature, debugs_nans=nan_switch.is_on()
        )

    @contextlib.contextmanager
    def _loaded(self, bindings: Sequence[str]) -> Iterator[None]:
        with gin_internals.using():
            parsing.load(self._files, [*self._bindings, *bindings], read_files=self._read_files)
            yield

    @contextlib.contextmanager
    def _on_behalf_of(self, point: Point) -> Iterator[None]:
        def note(message: str) -> None:
            self._untold.setdefault(message, {})[point.label] = None

        try:
            with notices_to(note):
                yield
        except InputError as error:
            where = f"With {point.label}: " if point.bindings else ""
            raise InputError(where + error.message) from None

    def _build(self, asked: RunSpec, point: Point, traces: bool) -> Experiment:
        built = build(asked, self.base_dir / point.name, traces and not self._traced)
        if traces and self._program_of(built) not in self._traced:
            if self._traced:
                built.close()
                built = build(asked, self.base_dir / point.name)
            with contextlib.ExitStack() as unless_it_fits:
                unless_it_fits.callback(built.close)
                program = self._program_of(built)
                self._needs[program or point] = needs_of(built, bool(program))
                unless_it_fits.pop_all()
            self._traced |= {program: built} if program else {}
        return built

    def _check_folders(self, point: Point, built: Experiment, num_seeds: int) -> None:
        """A point's seeds are pooled, so they share its settings. All points share the code."""
        if built.modules and not self._allows_code_change:
            self._compare_code(built.modules)
        seeds = range(built.settings.seed, built.settings.seed + num_seeds)
        paths = {seed: self.base_dir / PlannedRun(point, seed).name for seed in seeds}
        new = [seed for seed, path in paths.items() if not (path / folder.RECORD).exists()]
        for file in sorted((self.base_dir / point.name).glob(f"seed_*/{folder.RECORD}")):
            if stored := records.read(file.parent):
                # A new seed would start from the file that is there now.
                spec = built.spec if new else opening.with_first_weights_of(stored, built.spec)
                found = opening.changes_from(stored, spec, built)
                if built.settings.schedule_steps:
                    found = [own for own in found if not own.setting.endswith("Schedule.steps")]
                self._compare(file.parent, found)
                if stored.spec.runner["task_name"] != spec.runner["task_name"]:
                    kept = {name: stored.spec.runner[name] for name in ("seed", *STOPPING)}
                    renamed = dataclasses.replace(stored, spec=spec.with_settings(**kept))
                    self._renamed[file.parent] = renamed
        for seed, path in paths.items():
            if seed in new[:1] or path.exists():
                own = built.for_seed(seed, path)
                opening.check(dataclasses.replace(own, allows_code_change=True))

    def _compare(self, path: Path, changes: list[Change]) -> None:
        for change in changes:
            if not change.is_among(self._may_change):
                raise InputError(
                    f"The {self._kind} in {self.base_dir} cannot go on with a change of {change}, "
                    f"as {path} would not compare with its other runs. Undo that, or use a new "
                    "--base_dir."
                )
            if not change.is_among({"seed", "task_name"}):
                notice(f"this changes {change}, for what is left of the earlier runs.")

    def _compare_code(self, modules: code.Modules) -> None:
        for path, stored in self._stored_code.items():
            if edited := code.changed(stored, modules):
                raise InputError(
                    f"The {self._kind} in {self.base_dir} cannot go on with a change of the code "
                    f"of {', '.join(edited)}, since {path} was trained. Use a new --base_dir. If "
                    "the change leaves the results as they are, add --allow_code_change."
                )

    @functools.cached_property
    def _stored_code(self) -> dict[Path, code.Modules]:
        """Each version of the code in the folder, by one run that has it."""
        paths = (file.parent for file in self.base_dir.rglob(f"seed_*/{folder.RECORD}"))
        found = ((path, record.modules) for path in paths if (record := records.read(path)))
        return dict({str(modules): (path, modules) for path, modules in found}.values())


def _refuse_credentials(point: Point, config: frozen.FrozenConfig) -> None:
    """Values that vary are written into folders' names and tables."""
    for key, _, text in (binding.partition(" = ") for binding in point.bindings if config.secrets):
        value = repr(frozen.parse(text))
        if value in "\n".join(config.secrets.values()) and value not in config.as_file():
            raise InputError(f"{shorten(key)} holds a credential, so it cannot vary. Bind it.")
