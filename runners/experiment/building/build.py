"""Builds the run that a spec describes. Only here do its settings open or read anything."""

import contextlib
import os
from pathlib import Path

from agents.settings import gin_internals
from agents.settings.traced import with_numbers
from runners.experiment.building import devices, resolving
from runners.experiment.building.parts import OfflineParts, OnlineParts
from runners.experiment.experiment import Experiment, settings_of
from runners.experiment.run_settings import Location
from runners.run_spec import code, settings, tasks
from runners.run_spec.spec import RunSpec
from runners.storage import conditions, folder
from runners.support.errors import failing_on_exit
from runners.support.process_settings import tune_process


def build(spec: RunSpec, base_dir: Location | None = None, traces: bool = True) -> Experiment:
    """Opens the environments and checks all parts, under a gin config of the run's own.

    It writes nothing. Tracing takes most of the time, and may be left out for a run whose program
    has been checked with other numbers.
    """
    with gin_internals.using() as store, failing_on_exit(), contextlib.ExitStack() as opened:
        spec.config.bind()
        own = settings_of(spec)
        location = base_dir or own.base_dir
        path = folder.local(os.fspath(location)) if location else None
        tune_process()
        with devices.explained(own):
            kind = OfflineParts if spec.schedule == "offline" else OnlineParts
            parts = kind(own, path, opened, traces)
        spec = resolving.resolve(spec, parts)
        of_environment = tasks.modules(spec) | resolving.modules_of(own.create_environment_fn)
        stateful = parts.environment_spec.wrappers_with_statistics
        return Experiment(
            spec=spec,
            settings=with_numbers(own, {"num_envs": parts.num_envs}),
            folder=path or _new_folder(spec, parts.agent.unwrapped),
            agent=parts.agent,
            driver=parts.driver,
            evaluation=parts.evaluation,
            dataset=parts.dataset,
            gin_store=store,
            modules=code.own_modules(of_environment | resolving.modules_used(spec)),
            packages=conditions.packages_of(of_environment),
            unsaved_wrappers=[wrapper.name for wrapper in stateful if wrapper.changes_observations],
            close=opened.pop_all().close,
        )


def _new_folder(spec: RunSpec, agent: object) -> Path:
    return folder.new_folder(f"{type(agent).__name__}_{settings.environment_label(spec)}")
