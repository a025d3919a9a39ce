"""Accepts what an environment factory returns, and reads what the runner needs from it."""

from collections.abc import Callable
from typing import Any

import gin
import gymnasium

from agents.errors import InputError
from runners.environments import petting_zoo
from runners.environments.atari import create_atari_environment
from runners.environments.compiled.adapter import JaxEnvironment
from runners.environments.gym import create_gym_environment
from runners.environments.host import adapter, inspection
from runners.environments.host.workers import Worker
from runners.environments.spec import EnvironmentSpec
from runners.environments.tasks.games import create_game

Environment = adapter.Env | JaxEnvironment | Worker
Factory = Callable[..., Any]


_CHOOSERS: list[tuple[Factory, str]] = [
    (create_atari_environment, "game_name"),
    (create_game, "game_name"),
    (petting_zoo.create_pettingzoo_environment, "environment_name"),
]


def default_factory() -> Factory:
    """Returns the first factory that has a name bound, and otherwise Gymnasium's."""
    return _chosen() or create_gym_environment


def is_chosen() -> bool:
    of_gymnasium = gin.get_bindings(create_gym_environment, resolve_references=False)
    return bool(_chosen() or of_gymnasium.get("environment_name"))


def _chosen() -> Factory | None:
    return next((own for own, name in _CHOOSERS if gin.get_bindings(own).get(name)), None)


def adapt(env: Any) -> Environment:
    """Accepts a Gymnasium or PettingZoo environment, or a gymnax one, alone or with parameters."""
    env = petting_zoo.adapt(env)
    if isinstance(env, tuple) and len(env) == 2:
        return JaxEnvironment(*env)
    if isinstance(env, gymnasium.vector.VectorEnv):
        raise InputError(
            "Runner.create_environment_fn returned a vector of environments. Return a single one, "
            "and bind Runner.num_envs."
        )
    if callable(getattr(env, "observation_space", None)) and not isinstance(env, type):
        return JaxEnvironment(env)
    if not (isinstance(env, JaxEnvironment | Worker) or inspection.is_environment(env)):
        raise InputError(
            f"{env!r} is not an environment. Runner.create_environment_fn must return a "
            "gymnasium.Env with an observation_space and an action_space, or a gymnax environment."
        )
    adapted: Environment = env
    return adapted


def read_spec(env: Environment) -> EnvironmentSpec:
    return env.spec if isinstance(env, JaxEnvironment | Worker) else inspection.read_spec(env)
