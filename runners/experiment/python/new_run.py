"""Starts a run from Python's arguments."""

import contextlib
import dataclasses
import functools
import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from agents import Agent, InputError
from agents.settings import Count, gin_internals, inheritance, normalise
from runners.environments.factories import Factory
from runners.experiment.building.build import build
from runners.experiment.experiment import Experiment
from runners.experiment.python import arguments
from runners.experiment.python.stored_run import StoredRun, run_until_ctrl_c, until
from runners.experiment.run import Run
from runners.experiment.run_settings import Location
from runners.experiment.runner import bound_schedule
from runners.formats import minari_files
from runners.gin_config import parsing
from runners.gin_config.bindings import selector_of
from runners.gin_config.files import PRESETS
from runners.run_spec.spec import RunSpec
from runners.storage import records

if TYPE_CHECKING:
    from minari import MinariDataset  # type: ignore[import-untyped]

_ITERATIONS = 10
# Iterations are whole rollouts, so a given number of them may take more than `steps`.
_MOST_ROUNDING = 1.25
_LENGTH = ("num_iterations", "training_steps")


def train(
    agent: type[Agent] | str,
    environment: str | Factory | None = None,
    *,
    steps: int,
    dataset: "Location | MinariDataset | Sequence[Location | MinariDataset] | None" = None,
    base_dir: str | os.PathLike[str] | None = None,
    backend: str | None = None,
    environment_options: Mapping[str, Any] | None = None,
    gin_files: Sequence[str | os.PathLike[str]] = (),
    gin_bindings: Sequence[str] = (),
    **settings: Any,
) -> Run:
    """Trains an agent, and returns its run. Whatever gin config is loaded plays no part.

    Args:
        agent: A class such as `PPOAgent`, or a name such as 'ppo'.
        environment: An id such as 'CartPole-v1', or a function that makes a new environment.
        steps: Environment steps in all, rounded up to whole iterations. With `dataset`, updates.
        dataset: Minari ids, folders or `MinariDataset`s to learn from offline. The environment
            then only evaluates, and may be left out.
        base_dir: The run's folder. By default, a new one under runs/. A run there resumes.
        backend: The suite that knows the id, such as 'gymnax' or 'brax'. By default, Gymnasium.
        environment_options: The environment's own arguments.
        gin_files: What to start from. By default, the preset for this agent and kind of task.
        gin_bindings: Bindings over those files.
        **settings: Fields of `Runner` or of the agent, which outrank all bindings.
    """
    cls, steps = arguments.agent_class(agent), normalise("steps", Count, steps)
    if environment is not None or dataset is None:
        arguments.check_environment(environment)
    with gin_internals.using():
        of_runner, of_agent = arguments.split(cls, settings, is_offline=dataset is not None)
        preset = None
        if gin_files:
            parsing.load(gin_files, gin_bindings)
        else:
            name = environment if isinstance(environment, str) else ""
            preset = arguments.choose_preset(cls, name, backend, is_offline=dataset is not None)
            adjust = functools.partial(preset.adjust, has_length="schedule_steps" in settings)
            parsing.load([PRESETS.parent / preset.path], gin_bindings, adjust)
        arguments.bind_agent(cls, of_agent)
        of_runner["create_environment_fn"] = environment and arguments.bind_environment(
            environment, backend, environment_options or {}
        )
        if dataset is not None:
            arguments.bind(selector_of("create_runner"), {"schedule": "offline"})
            of_runner["dataset"] = minari_files.as_sources(dataset)
        spec, given = RunSpec.from_gin(bound_schedule(), **of_runner), _bound_by_user()
    spec = dataclasses.replace(spec, preset=preset.path if preset else None)
    with contextlib.ExitStack() as opened:
        built = opened.enter_context(contextlib.closing(build(spec, base_dir)))
        experiment = _divided(built, steps, given | settings.keys())
        if built.spec.schedule_end and not built.settings.schedule_steps:
            # Its schedules follow a length that is known only now.
            opened.close()
            length = {name: experiment.spec.runner[name] for name in _LENGTH}
            built = build(spec.with_settings(**length), built.folder)
            experiment = opened.enter_context(contextlib.closing(built))
        if preset:
            print(f"Starting from the preset {preset.path}", flush=True)
        run_until_ctrl_c(experiment)
    return StoredRun(experiment.folder, experiment.spec, agent=experiment.agent)


def _bound_by_user() -> set[str]:
    """Returns the runner's settings in `gin_bindings`."""
    found = inheritance.candidates(("", selector_of("TrainRunner")))
    return {
        name for target, name in found if inheritance.origin_of(target, name).is_on_command_line
    }


def _divided(experiment: Experiment, steps: int, given: set[str]) -> Experiment:
    """Returns it with iterations that add up to `steps`. A stored run keeps their length."""
    if "training_steps" not in given:
        if record := records.read(experiment.folder):
            length = record.spec.runner["training_steps"]
        else:
            unit = experiment.driver.loop.iteration_unit
            count = (
                max(experiment.settings.num_iterations, 1) if "num_iterations" in given else None
            )
            length = unit * _units_in_iteration(-(-steps // unit), count)
        experiment = experiment.with_length(training_steps=length)
    divided, asked = until(experiment, steps), experiment.settings.num_iterations
    if "num_iterations" in given and (needed := divided.settings.num_iterations) != asked:
        is_rounding = steps <= asked * divided.iteration_steps <= _MOST_ROUNDING * steps
        if is_rounding and "training_steps" not in given:
            return experiment
        raise InputError(
            f"num_iterations = {asked:,} contradicts steps = {steps:,}, which make {needed:,} "
            f"iterations of {divided.iteration_steps:,} steps. Leave num_iterations out, or give "
            f"steps = {max(asked, 1) * divided.iteration_steps:,}."
        )
    return divided


def _units_in_iteration(units: int, count: int | None) -> int:
    """Without a `count` of iterations, prefers one near ten that leaves no steps over."""
    counts = [count] if count else range(_ITERATIONS // 2, 2 * _ITERATIONS + 1)

    def cost(count: int) -> tuple[int, int]:
        length = -(-units // count)
        return -units % length, abs(-(-units // length) - _ITERATIONS)

    return -(-units // min(counts, key=cost))
