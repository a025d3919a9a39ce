"""Accepts what an environment factory returns, and reads what the runner needs from it."""

from collections.abc import Callable
from typing import Any

import gin
import gymnasium

from agents.errors import InputError
from runners.environments import petting_zoo
from runners.environments.atari import create_atari_environment
from runners.environments.compiled.adapter import CompiledEnvironment
from runners.environments.compiled.gymnax_style import GymnaxEnvironment
from runners.environments.compiled.protocol import JaxEnvironment
from runners.environments.games import create_game
from runners.environments.gym import create_gym_environment
from runners.environments.host import adapter, inspection
from runners.environments.host.vector import Vector
from runners.environments.host.workers import Worker
from runners.environments.spec import EnvironmentSpec
from runners.environments.suites import envpool

Environment = adapter.Env | CompiledEnvironment | Worker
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
    """Accepts a Gymnasium, vector, PettingZoo or JAX environment, or gymnax's with parameters."""
    env = petting_zoo.adapt(env)
    if isinstance(env, JaxEnvironment):
        return CompiledEnvironment(env)
    if isinstance(env, tuple) and len(env) == 2:
        return GymnaxEnvironment(*env)
    if isinstance(env, gymnasium.vector.VectorEnv):
        return Vector(envpool.EnvPool(env) if envpool.is_pool(env) else env)
    if callable(getattr(env, "observation_space", None)) and not isinstance(env, type):
        return GymnaxEnvironment(env)
    if not (isinstance(env, CompiledEnvironment | Worker) or inspection.is_environment(env)):
        raise InputError(
            f"{env!r} is not an environment. Runner.create_environment_fn must return a "
            "gymnasium.Env with an observation_space and an action_space, or a JaxEnvironment."
        )
    adapted: Environment = env
    return adapted


def read_spec(env: Environment) -> EnvironmentSpec:
    return env.spec if isinstance(env, CompiledEnvironment | Worker) else inspection.read_spec(env)
