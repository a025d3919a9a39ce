"""Takes an experiment to its folder: checks that it may start there, and then opens it."""

import contextlib
from collections.abc import Iterator
from typing import Any

from agents.errors import InputError, notice
from agents.policy import tensor_file, upgrade
from agents.policy.loading import params_from
from agents.policy.policy import POLICY_FILE, policy_path
from replay_memory.records import Tree
from runners.experiment import memory_checks
from runners.experiment.parts import Experiment
from runners.experiment.training import Training
from runners.storage import changes, conditions, folder
from runners.storage.logs import METRICS
from runners.support import output
from runners.support.errors import failing_on_exit
from runners.support.process_settings import cache_programs
from runners.support.signals import Signals


@contextlib.contextmanager
def opened(
    experiment: Experiment, signals: Signals | None = None, batch_size: int = 1
) -> Iterator[Training | None]:
    """Claims the folder, and starts or resumes its run. With no iterations it only records.

    `batch_size` counts the runs that share this one's vmapped program.
    """
    path, settings, initial_params = experiment.folder, experiment.settings, check(experiment)
    with output.forgiving(), failing_on_exit(), folder.claim(path) as claim:
        cache_programs()
        training = Training(experiment, signals, claim)
        record, changed = folder.read_record(path), pending_changes(experiment)
        is_resumed = bool(training.checkpoints.files())
        if settings.num_iterations:
            print(training.introduction(), flush=True)
        if is_resumed:
            training.resume()
            print(f"Resuming {path} at step {training.step:,}.", flush=True)
        factory, description = settings.create_environment_fn, experiment.description
        packages = list(conditions.packages_of(factory, description["environment"]))
        present = conditions.describe(packages, batch_size)
        if record and is_resumed and training.reason_to_stop():
            # Nothing trains, so the record goes on describing what made the checkpoint.
            present = {key: record[key] for key in present if key in record}
        elif record and is_resumed:
            conditions.announce_changes(record, present, packages, settings.worker_processes)
        if changed:
            notice(f"this run now changes {', '.join(map(str, changed))}.")
        config, preset = experiment.config, experiment.preset or (record or {}).get("preset")
        if preset:
            config, present = (
                f"# It began from the preset {preset}\n{config}",
                {**present, "preset": preset},
            )
        folder.write_record(claim, record, description, config, changed, training.step, present)
        if settings.num_iterations and not is_resumed:
            training.start(initial_params)
        yield training if is_resumed or settings.num_iterations else None


def check(experiment: Experiment) -> Tree:
    """Refuses a run that cannot start. Returns the initial policy's weights, if it is to."""
    path, settings = experiment.folder, experiment.settings
    pending_changes(experiment)
    if settings.num_iterations:
        memory_checks.check_memory(experiment.driver.loop)
    if Training(experiment).checkpoints.files():
        return None
    if any(f.exists() and f.stat().st_size for f in (path / METRICS, path / POLICY_FILE)):
        raise InputError(
            f"{path} holds results but no checkpoint to resume from. Train in a new "
            "--base_dir, with Runner.initial_policy to start from this run's weights."
        )
    if settings.initial_policy is None:
        return None
    file = policy_path(settings.initial_policy)
    source = f"The layers of Runner.initial_policy, {file},"
    contents, agent = tensor_file.read(file, "policy"), experiment.agent.unwrapped
    scale = contents.header["agent"]["fields"].get("reward_scale")
    if scale not in (None, getattr(agent, "reward_scale", scale)):
        notice(
            f"the critics of {file} have learnt rewards times {scale!r}. To keep their values "
            f"right, bind {type(agent).__name__}.reward_scale to that."
        )
    return params_from(contents, agent, source)


def pending_changes(experiment: Experiment) -> list[changes.Change]:
    """Returns how the experiment's settings differ from those of the run in its folder."""
    if (record := folder.read_record(experiment.folder)) is None:
        return []
    old, new = record["settings"], experiment.description
    if record["format_version"] == 1:
        old = {**old, "agent": upgrade.described(old["agent"])}
    # A run from before these were recorded has nothing to compare.
    made_before, made_now = (_labelled(own.get("made_by_factory", {})) for own in (old, new))
    found = [
        *(changes.in_bindings(made_before, made_now, is_allowed=False) if made_before else ()),
        *changes.in_bindings(_of_dataset(old), _of_dataset(new), is_allowed=False),
        *changes.in_bindings(old["environment"], new["environment"], is_allowed=False),
        *changes.in_object("Runner", old["runner"], new["runner"], experiment.settings),
        *changes.in_object("create_agent.agent_name", old["agent"], new["agent"], experiment.agent),
        *changes.in_bindings(old["evaluation"], new["evaluation"], is_allowed=True),
    ]
    if refused := [str(change) for change in found if not change.is_allowed]:
        problem = f"The run in {experiment.settings.base_dir} cannot resume with a change of"
        cure = "\nUndo that, or train in a new --base_dir."
        raise InputError("\n  ".join([problem, *refused[:8]]) + cure)
    return found


def _labelled(made_by_factory: dict[str, str]) -> dict[str, str]:
    return {f"the environment's {key}": text for key, text in made_by_factory.items()}


def _of_dataset(description: dict[str, Any]) -> dict[str, str]:
    return {f"the dataset's {key}": str(own) for key, own in description.get("dataset", {}).items()}
