"""Gymnax's tasks (Lange 2022), which keep their own interface."""

import dataclasses
import inspect
from typing import Any

import gymnasium

from agents.errors import InputError, suggest
from runners.environments.compiled.adapter import NO_TIME_LIMIT
from runners.environments.suites.arguments import check_options, fields_of
from runners.support import extras


def make(name: str, kwargs: dict[str, Any]) -> tuple[Any, Any]:
    """Returns the environment and its parameters."""
    # These take longer to import than JAX, and gymnax uses them only to draw.
    plotting = ["seaborn", "matplotlib.pyplot"]
    gymnax = extras.require("gymnax", "gymnax", "The compiled loop on gymnax", plotting)
    if name not in gymnax.registered_envs:
        cure = suggest(name, gymnax.registered_envs)
        if name in gymnasium.registry:
            cure = "It runs with create_gym_environment.backend = 'gymnasium'."
        raise InputError(f"gymnax has no environment {name!r}. {cure}")
    if name.startswith("MNIST"):
        raise InputError(
            f"{name} downloads its data, which a name alone must not cause. To allow that, return "
            f"gymnax.make({name!r}) from Runner.create_environment_fn."
        )
    if (limit := kwargs.pop("max_episode_steps", None)) is not None:
        kwargs["max_steps_in_episode"] = limit if 0 < limit < NO_TIME_LIMIT else NO_TIME_LIMIT
    env, params = gymnax.make(name)
    fields = fields_of(params)
    check_options(name, kwargs, [*fields, *inspect.signature(type(env)).parameters])
    if arguments := {key: kwargs.pop(key) for key in list(kwargs) if key not in fields}:
        env, params = gymnax.make(name, **arguments)
    return env, dataclasses.replace(params, **kwargs)
