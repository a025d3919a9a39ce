"""Refuses to vary a setting that has no effect, since equal runs would be ranked."""

import dataclasses
import itertools
from collections.abc import Iterable, Mapping

from agents.errors import InputError, notices_to, shorten
from agents.policy import description
from agents.settings import gin_internals
from runners.experiment.building import effects
from runners.run_spec import settings
from runners.run_spec.spec import RunSpec
from runners.sweeps.grid import Point
from runners.sweeps.jobs import CheckedPoint


def check(points: Mapping[Point, CheckedPoint]) -> None:
    """Each setting that varies must tell apart two points that differ in nothing else."""
    alike: dict[str, dict[frozenset[str], list[RunSpec]]] = {}
    for point, checked in points.items():
        for binding in point.bindings:
            others = frozenset(point.bindings) - {binding}
            lines = alike.setdefault(binding.partition(" = ")[0], {})
            lines.setdefault(others, []).append(checked.spec)
    for name, lines in alike.items():
        varied = [specs for specs in lines.values() if len(specs) > 1]
        # The first and the last differ most in the other settings, so they come first.
        if varied and not any(map(differ, [varied[0], *varied[:0:-1]])):
            raise InputError(
                f"The sweep varies {shorten(name)}, but that has no effect on any of its runs, "
                "which would be equal. Leave it out. See which settings a run uses with "
                "runners.train --dry_run."
            )


def differ(specs: Iterable[RunSpec]) -> bool:
    """Returns whether some two of these runs could come out differently."""
    return any(_differ(*pair) for pair in itertools.pairwise(specs))


def _differ(first: RunSpec, second: RunSpec) -> bool:
    # That setting counts by what it has made of the agent's schedules.
    first, second = (spec.with_settings(schedule_steps=None) for spec in (first, second))
    if first.agent == second.agent:
        # A hook's own settings are in no other field.
        is_watched = first.runner["hooks"] or first.runner["callbacks"]
        return first != second or bool(is_watched and first.as_gin() != second.as_gin())
    if dataclasses.replace(first, agent=second.agent) != second or _beside(first) != _beside(
        second
    ):
        return True
    try:
        return _behaviour(first) != _behaviour(second)
    except InputError:
        # Its description alone does not make this agent, which has a credential, say.
        return True


def _beside(spec: RunSpec) -> object:
    """Returns what is cheaper to compare than programs, and what no program shows."""
    parts = list(description.objects_in(spec.agent))
    of_runner = [own for own in parts if own["class"] in ("Demonstrations", "Hindsight")]
    return spec.agent["class"], settings.contents(spec), of_runner


def _behaviour(spec: RunSpec) -> str:
    with gin_internals.using(), notices_to(lambda message: None):
        spec.config.bind()
        agent = description.rebuild(spec.agent)
        return effects.behaviour(agent, spec.runner["num_envs"], spec.schedule == "offline")
