"""Fits an agent's schedules to its run's length, and refuses steps that could teach nothing."""

import bisect
import functools
from pathlib import Path

import jax
import numpy as np

from agents.agent import Agent
from agents.components.optimizers import Optimizer
from agents.components.schedules import CosineSchedule, LinearSchedule, Ramp, Schedule
from agents.errors import InputError
from agents.imitation.wrapper import Wrapper
from agents.policy import description
from agents.settings.traced import walk, with_numbers
from runners.experiment.run_settings import RunSettings
from runners.storage import upgrade

# The steps at which a rate is looked at, from the first in doubt to the run's last.
_PROBES = 16
_OF_CLONING = "Cloning's"


def fit_schedules(
    agent: Agent, settings: RunSettings, num_envs: int, folder: Path | None
) -> tuple[Agent, int | None]:
    """Gives `steps` to each schedule that has none. Returns the agent, and the step where they end.

    A stored run keeps the end that it began with, so that a longer one changes no earlier step.
    """
    ramps = {path: own for path, own in walk(agent) if isinstance(own, Ramp) and own.steps is None}
    if not ramps:
        return agent, None
    unit = agent.memory.iteration_unit(num_envs)
    end = settings.schedule_steps or _stored_end(list(ramps), folder)
    end = end or min(max(settings.num_iterations, 1) * settings.iteration_steps(unit), 2**62)
    steps = {f"{path}steps": max(end - ramp.delay, 1) for path, ramp in ramps.items()}
    return with_numbers(agent, steps), end


def check_rates(
    agent: Agent, steps_left: range, rounding: int, schedule_end: int | None = None
) -> None:
    """A rate may reach zero `rounding` steps early, since a run's length is rounded up."""
    first_in_doubt, last = max(steps_left.stop - rounding, steps_left.start), steps_left.stop
    probes = np.linspace(float(first_in_doubt), float(last), _PROBES)
    for owner, rate in _policy_rates(agent).items():
        if all(_is_zero(rate, step) for step in probes):
            is_zero = functools.partial(_is_zero, rate)
            first = bisect.bisect_left(range(first_in_doubt), True, key=is_zero)
            raise InputError(
                f"{owner} learning rate is 0 from step {first:,}, so the steps from there to "
                f"{last:,} would not change the policy. {_cure(owner, rate, last, schedule_end)}"
            )


def _stored_end(paths: list[str], folder: Path | None) -> int | None:
    stored = upgrade.agent_it_began_with(folder) if folder else None
    for path in paths:
        fields = (description.part_at(stored, path) or {}).get("fields", {})
        if fields.get("steps"):
            return int(fields.get("delay", 0) + fields["steps"])
    return None


def _policy_rates(agent: Agent) -> dict[str, Schedule]:
    """Returns the schedules of the rates that move what acts, by the words for whose they are."""
    if isinstance(agent, Wrapper) and agent.cloning and not agent.reward_signals:
        steps = agent.cloning.steps
        return {_OF_CLONING: LinearSchedule(start=1, end=0, delay=0, steps=steps)} if steps else {}
    rates = {}
    for player, learner in agent.learners.items():
        optimizer = getattr(learner, "actor_optimizer", None) or getattr(learner, "optimizer", None)
        if isinstance(optimizer, Optimizer) and isinstance(optimizer.learning_rate, Schedule):
            rates[f"{player}'s" if player else "The"] = optimizer.learning_rate
    return rates


def _is_zero(rate: Schedule, step: float) -> bool:
    # Calling a schedule compiles its operations one by one, which most runs can be spared.
    if isinstance(rate, LinearSchedule | CosineSchedule) and rate.start > 0:
        return step >= rate.delay + rate.length and rate.end == 0
    return bool(rate(jax.numpy.float32(step)) <= 0)


def _cure(owner: str, rate: Schedule, last_step: int, schedule_end: int | None) -> str:
    name = type(rate).__name__
    if owner == _OF_CLONING:
        return f"Bind Cloning.steps = {last_step:_}."
    if not (isinstance(rate, Ramp) and rate.start):
        return f"Give its {name} a value above 0 there."
    binding = f"{name}.steps = {last_step - rate.delay:_}"
    if rate.delay + rate.length == schedule_end:
        binding = f"Runner.schedule_steps = {last_step:_}"
    return (
        f"To have it fall until the last step, bind {binding}. To keep it above 0, bind "
        f"{name}.end = {rate.start / 10:g}."
    )
