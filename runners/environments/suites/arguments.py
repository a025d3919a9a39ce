"""Checks a task's name and options against its suite, before the suite sees them."""

import dataclasses
import inspect
from collections.abc import Callable, Collection, Iterable
from typing import Any

from agents.errors import InputError, suggest

_OWN_PARAMETERS = (
    "environment_name",
    "version",
    "backend",
    "wrappers",
    "max_episode_steps",
    "reset_options",
    "seed_range",
    "reset_pool_period",
)


def check_name(suite: str, name: str, known: Collection[str], cure: str | None = None) -> None:
    if name not in known:
        raise InputError(f"{suite} has no environment {name!r}. {cure or suggest(name, known)}")


def check_options(owner: str, given: dict[str, Any], accepted: Iterable[str]) -> None:
    accepted = [*accepted, *_OWN_PARAMETERS]
    # A video asks every environment for pictures, and has other ways to get them.
    if "render_mode" not in accepted and given.get("render_mode") == "rgb_array":
        del given["render_mode"]
    for name in given:
        if name not in accepted:
            raise InputError(
                f"create_gym_environment.{name} is bound, but {owner} has no such argument. "
                f"{suggest(name, accepted)}"
            )


def fields_of(params: Any) -> list[str]:
    return [field.name for field in dataclasses.fields(params)]


def parameters_of(function: Callable[..., Any]) -> list[str]:
    named = inspect.signature(function).parameters.values()
    return [own.name for own in named if own.kind not in (own.VAR_KEYWORD, own.VAR_POSITIONAL)]
