"""A run that is built and checked, and has written nothing yet."""

import contextlib
import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self

from agents.agent import Agent
from agents.errors import InputError
from agents.settings import gin_internals
from agents.settings.traced import with_numbers
from runners.drivers import Driver
from runners.experiment.evaluation import Evaluation
from runners.experiment.run_settings import BY_SCHEDULE, Location, RunSettings
from runners.formats.datasets import Dataset
from runners.run_spec import code
from runners.run_spec.spec import RunSpec
from runners.storage import folder
from runners.support.hosts import Hosts


@dataclasses.dataclass(frozen=True, eq=False)
class Experiment:
    """Whoever gets one from `build` calls its `close`, which closes its environments.

    Attributes:
        gin_store: The run's own gin config, in force while it is built and while it trains.
        modules: The user's own code in it, as its files were when it was built.
        packages: Those that define its environment.
        deadline: When its time is up, on the clock of `time.time`.
        debugs_nans: Whether its own setting or JAX's switch asks for that.
        hosts: The processes whose devices it is divided among.
        allows_code_change: Whether an edit of the user's code counts as no change of the method.
        lifts_stop: Whether it goes on even if a hook has stopped it.
        pauses_after: The number of iterations at which it stops for now, as in a search.
    """

    spec: RunSpec
    settings: RunSettings
    folder: Path
    agent: Agent
    driver: Driver
    evaluation: Evaluation | None
    dataset: Dataset | None
    gin_store: gin_internals.Store
    close: Callable[[], object]
    modules: code.Modules
    packages: list[str]
    deadline: float
    debugs_nans: bool
    hosts: Hosts
    allows_code_change: bool = False
    lifts_stop: bool = False
    pauses_after: int | None = None

    @property
    def iteration_steps(self) -> int:
        return self.settings.iteration_steps(self.driver.loop.iteration_unit)

    def running_modules(self) -> code.Modules:
        """Returns the code that trains it in this process."""
        imported = code.as_imported(self.modules)
        if self.settings.worker_processes and (edited := code.changed(imported, self.modules)):
            raise InputError(
                f"{edited[0]} was edited after it was imported, so worker processes would run "
                "other code than this one. Start Python again."
            )
        return imported

    def policy_origin(self, env_steps: int) -> dict[str, Any]:
        return {"env_steps": env_steps, "environment": self.spec.policy_environment}

    def own_gin_config(self) -> contextlib.AbstractContextManager[object]:
        return gin_internals.using(self.gin_store)

    def with_length(self, **length: int) -> Self:
        """Takes `num_iterations` or `training_steps`, and leaves the schedules as they are."""
        settings = with_numbers(self.settings, length)
        return dataclasses.replace(self, spec=self.spec.with_settings(**length), settings=settings)

    def for_seed(self, seed: int, base_dir: Location) -> Self:
        """Returns another run, with hooks and states of its own, that shares these programs."""
        spec = self.spec.with_settings(seed=seed)
        with self.own_gin_config():
            settings = settings_of(spec)
        own: Any = {"folder": folder.local(str(base_dir)), "driver": self.driver.for_another_run()}
        return dataclasses.replace(self, spec=spec, settings=settings, **own)

    def with_programs_of(self, other: Self) -> Self:
        """For an equal run, which has environments of its own on the host, and has not started."""
        self.driver.loop = other.driver.loop
        if self.evaluation and other.evaluation:
            self.evaluation.driver.loop = other.evaluation.driver.loop
        return dataclasses.replace(self, spec=other.spec, agent=other.agent)


def settings_of(spec: RunSpec) -> RunSettings:
    """Call it under the spec's gin config."""
    return BY_SCHEDULE[spec.schedule](**spec.runner_arguments, **spec.objects)
