"""Takes an experiment to its folder: checks that it may start or go on there, and opens it."""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any

from agents.errors import InputError, notice, notices_to
from agents.policy.policy import POLICY_FILE
from agents.policy.tensor_file import Arrays
from runners.experiment import initial_policy, memory_checks
from runners.experiment.building import devices, run_length
from runners.experiment.experiment import Experiment
from runners.experiment.open_run import OpenRun
from runners.run_spec import changes, code
from runners.run_spec.changes import Change
from runners.run_spec.spec import STOPPING, WATCHING, RunSpec
from runners.storage import folder, records, upgrade
from runners.storage.logs import METRICS
from runners.storage.records import Record
from runners.support.program_cache import cache_programs

_INITIAL_POLICY = "Runner.initial_policy"


@contextlib.contextmanager
def opened(
    experiment: Experiment, checkout: dict[str, Any], batch_size: int = 1
) -> Iterator[OpenRun | None]:
    """Claims the folder, and starts or resumes its run. With no iterations it only records.

    `checkout` is that of the code. `batch_size` counts the runs that share this one's program.
    """
    initial_arrays, settings = check(experiment), experiment.settings
    modules = experiment.running_modules()
    with folder.claim(experiment.folder) as claim:
        cache_programs()
        run, stored = OpenRun(experiment, claim), records.read(experiment.folder)
        spec, changed = _changes_to_apply(experiment, stored)
        is_resumed = bool(run.checkpoints.files())
        if settings.num_iterations:
            print(run.introduction(), flush=True)
        if is_resumed:
            run.resume()
            print(f"Resuming {experiment.folder} at step {run.step:,}.", flush=True)
        present = records.present_conditions(experiment.packages, batch_size)
        present["conditions"] |= devices.order_of_sums(settings.num_devices, experiment.hosts)
        record = dataclasses.replace(stored or Record(spec), spec=spec)
        if not (is_resumed and run.reason_to_stop()):
            if is_resumed:
                has_workers = settings.worker_processes
                records.announce_changes(
                    record.conditions, present, experiment.packages, has_workers
                )
            if changed:
                notice(f"this run now changes {', '.join(map(str, changed))}.")
            record = record.going_on(run.step, changed, {**checkout, "modules": modules})
            records.write(claim, dataclasses.replace(record, conditions=present))
        else:
            # Nothing trains, so the record goes on describing what made the checkpoint.
            ends_here = (
                {"num_iterations"} if run.progress.iteration == settings.num_iterations else ()
            )
            if any(change.is_among({"task_name", *ends_here}) for change in changed):
                records.write(claim, record.going_on(run.step, changed, record.code[-1]))
            claim.marker = folder.RECORD
        if settings.num_iterations and not is_resumed:
            run.start(initial_arrays)
        yield run if is_resumed or settings.num_iterations else None


def check(experiment: Experiment) -> Arrays | None:
    """Refuses a run that cannot start. Returns the initial policy's weights, if it is to."""
    path, settings = experiment.folder, experiment.settings
    _changes_to_apply(experiment, records.read(path))
    with experiment.own_gin_config():
        if settings.num_iterations:
            memory_checks.check_memory(experiment.driver.loop)
        _check_rates(run := OpenRun(experiment))
        if run.checkpoints.files():
            return None
        if any(f.exists() and f.stat().st_size for f in (path / METRICS, path / POLICY_FILE)):
            raise InputError(
                f"{path} holds results but no checkpoint to resume from. Train in a new "
                "--base_dir, with Runner.initial_policy to start from this run's weights."
            )
        return initial_weights(experiment)


def initial_weights(experiment: Experiment) -> Arrays | None:
    settings, agent = experiment.settings, experiment.agent.unwrapped
    if settings.initial_policy is None:
        return None
    return initial_policy.read(settings.initial_policy, settings.initial_parts, agent)


def _check_rates(run: OpenRun) -> None:
    if run.checkpoints.files():
        with notices_to(lambda message: None):
            run.read_progress()
    if not run.reason_to_stop():
        experiment, steps_left = run.experiment, range(run.progress.iteration_start, run.last_step)
        rounding = experiment.settings.num_iterations * experiment.driver.loop.iteration_unit
        rounding = min(rounding, experiment.iteration_steps)
        run_length.check_rates(experiment.agent, steps_left, rounding, experiment.spec.schedule_end)


def changes_from(stored: Record, spec: RunSpec, experiment: Experiment) -> list[Change]:
    """Returns how `spec`, which is the experiment's or nearly so, differs from a stored run's."""
    old = upgrade.completed(stored.spec, stored.format_version, spec)
    return changes.between(old, spec, experiment.settings, experiment.agent)


def with_first_weights_of(stored: Record, spec: RunSpec) -> RunSpec:
    """Once a run has begun, it does not matter what lies at the path of its initial policy."""
    first = {key: own for key, own in stored.spec.checksums.items() if key == _INITIAL_POLICY}
    others = {key: own for key, own in spec.checksums.items() if key != _INITIAL_POLICY}
    return dataclasses.replace(spec, checksums=first | others)


def _changes_to_apply(
    experiment: Experiment, stored: Record | None
) -> tuple[RunSpec, list[Change]]:
    """Returns the spec to record and how it differs from the stored one, or refuses."""
    if stored is None:
        return experiment.spec, []
    run, spec = OpenRun(experiment), experiment.spec
    has_begun = bool(run.checkpoints.files())
    spec = with_first_weights_of(stored, spec) if has_begun else spec
    if has_begun and not spec.evaluation:
        # The run's score still comes from that environment.
        spec = dataclasses.replace(spec, evaluation=stored.spec.evaluation)
    found = changes_from(stored, spec, experiment)
    if has_begun and not experiment.allows_code_change:
        old, new = stored.modules, experiment.running_modules()
        # A script is also edited to add seeds or steps, so only its definitions count.
        edited = (name for name in code.changed(old, new) if name != code.SCRIPT)
        found += [Change(f"the code of {name}", old[name], new[name]) for name in edited]
    problem = "cannot resume with a change of"
    cure = "Undo that, or train in a new --base_dir."
    refused = [change for change in found if not change.is_allowed]
    of_results = [change for change in found if not change.is_among(WATCHING | STOPPING)]
    if of_results and has_begun and not refused:
        with notices_to(lambda message: None):
            run.read_progress()
        if run.reason_to_stop():
            refused, problem = of_results, "has finished, so it would take no step with a change of"
            cure += (
                " To go on from its end with that change, also raise Runner.num_iterations, or the "
                "target_return or patience that stopped it."
            )
    if refused:
        listed = "\n  ".join(map(str, refused[:8]))
        raise InputError(f"The run in {experiment.folder} {problem}\n  {listed}\n{cure}")
    return dataclasses.replace(spec, preset=spec.preset or stored.spec.preset), found
