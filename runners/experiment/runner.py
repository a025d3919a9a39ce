"""Dopamine's way in: a runner is built from the loaded gin config, and then run."""

import contextlib
import dataclasses
import os
import weakref
from collections.abc import Callable
from typing import Any, ClassVar

import gin

from agents.errors import InputError, suggest
from agents.settings import annotations, checked, gin_internals, normalise
from runners.experiment import across_hosts, memory_checks, opening, trainer
from runners.experiment.building.build import build
from runners.experiment.experiment import Experiment
from runners.experiment.run_settings import BY_SCHEDULE, Location
from runners.formats import minari_files
from runners.run_spec.spec import RunSchedule, RunSpec
from runners.storage import folder
from runners.support import machine


class Runner:
    """Trains an agent, and evaluates it after each iteration. Building one writes nothing.

    Its arguments outrank gin's bindings of `Runner`, which docs/reference.md lists. Those settings
    read as its attributes, and so do the `agent`, `driver` and `spec` of its experiment.
    """

    schedule: ClassVar[RunSchedule] = "continuous_train_and_eval"

    def __init__(
        self,
        base_dir: Location | None = None,
        create_agent_fn: Callable[..., Any] | None = None,
        create_environment_fn: Callable[..., Any] | None = None,
        **settings: Any,
    ) -> None:
        known = annotations(BY_SCHEDULE[self.schedule])
        if unknown := min(settings.keys() - known.keys(), default=None):
            raise InputError(f"A runner has no setting {unknown!r}. {suggest(unknown, known)}")
        functions = {
            "create_agent_fn": create_agent_fn,
            "create_environment_fn": create_environment_fn,
        }
        settings |= {name: own for name, own in functions.items() if own is not None}
        if "dataset" in settings:
            settings["dataset"] = minari_files.as_sources(settings["dataset"])
        self._asked = RunSpec.from_gin(self.schedule, **settings)
        self._build(base_dir)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._built if hasattr(self._built, name) else self._built.settings, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name != "base_dir" and name in annotations(BY_SCHEDULE[self.schedule]):
            raise InputError(
                f"A runner's {name} is fixed once it is built. Pass it as an argument."
            )
        super().__setattr__(name, value)

    def dry_run(self) -> str:
        """Makes every check that precedes training. Returns the config and the memory needed."""
        experiment = self.open()
        across_hosts.check(experiment, is_dry_run=True)
        opening.check(experiment)
        text = f"{experiment.spec.as_gin()}\n# {memory_checks.describe_memory(self.driver.loop)}"
        if data := experiment.dataset:
            size = machine.size_of(data.rows) / 1e6
            text += f" The dataset's {data.num_steps:,} steps take {size:,.1f} MB."
        return text

    def run_experiment(self) -> None:
        """Trains, from where the run in `base_dir` stopped if there is one, and then closes."""
        with contextlib.closing(self):
            trainer.train([self.open()])

    def open(self) -> Experiment:
        """Returns its experiment, which is built again if it has been closed."""
        if not self._closing.alive:
            self._build(self.base_dir)
        return dataclasses.replace(self._built, folder=folder.local(os.fspath(self.base_dir)))

    def close(self) -> None:
        self._closing()

    def _build(self, base_dir: Location | None) -> None:
        self._built = build(self._asked, base_dir)
        self._closing = weakref.finalize(self, self._built.close)
        self.base_dir: Location = str(self._built.folder)


class TrainRunner(Runner):
    """Trains without evaluating, so it opens no second environment."""

    schedule = "continuous_train"


class OfflineRunner(Runner):
    """Only learns, from a dataset."""

    schedule = "offline"


_RUNNERS = {cls.schedule: cls for cls in (Runner, TrainRunner, OfflineRunner)}
for _schedule, _front in _RUNNERS.items():
    gin_internals.let_stand_for(_front, BY_SCHEDULE[_schedule])


@gin.configurable(allowlist=["schedule"])
@checked
def create_runner(
    base_dir: Any = None,
    create_agent_fn: Callable[..., Any] | None = None,
    schedule: RunSchedule = "continuous_train_and_eval",
) -> Runner:
    """Creates a `Runner`, a `TrainRunner` for 'continuous_train', or an `OfflineRunner`."""
    return _RUNNERS[schedule](base_dir, create_agent_fn)


def bound_schedule() -> RunSchedule:
    """Returns the schedule that `create_runner` would choose."""
    bound = gin.get_bindings(create_runner).get("schedule", Runner.schedule)
    schedule: RunSchedule = normalise("create_runner.schedule", RunSchedule, bound)
    return schedule
