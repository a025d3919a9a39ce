"""Accepts what an environment factory returns, and reads what the runner needs from it."""

import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple

import gin
import gymnasium

from agents import spaces
from agents.errors import InputError
from runners.environments import host
from runners.environments.atari import create_atari_environment
from runners.environments.compiled import JaxEnvironment
from runners.environments.gym import create_gym_environment

Environment = host.Env | JaxEnvironment
Factory = Callable[..., Any]


class Traits(NamedTuple):
    """What an agent and the runner need to know about an environment."""

    observation_space: gymnasium.Space[Any]
    action_space: gymnasium.Space[Any]
    stack_size: int
    time_limit: int | None


def default_factory() -> Factory:
    """Returns Atari's factory if a game is bound, and otherwise Gymnasium's."""
    is_atari = gin.get_bindings(create_atari_environment).get("game_name") is not None
    return create_atari_environment if is_atari else create_gym_environment  # type: ignore[no-any-return]


def adapt(env: Any) -> Environment:
    """Accepts a Gymnasium environment, or a gymnax-style one with or without its parameters."""
    if isinstance(env, tuple) and len(env) == 2:
        return JaxEnvironment(*env)
    if callable(getattr(env, "observation_space", None)):
        return JaxEnvironment(env)
    if not all(hasattr(env, name) for name in ("observation_space", "action_space", "step")):
        raise InputError(
            f"{env!r} is not an environment. Runner.create_environment_fn must return a "
            "gymnasium.Env with an observation_space and an action_space, or a gymnax environment."
        )
    adapted: Environment = env
    return adapted


def traits(env: Environment) -> Traits:
    if isinstance(env, JaxEnvironment):
        return Traits(env.observation_space, env.action_space, 1, env.time_limit)
    limit = _attribute(env, "_max_episode_steps") or _attribute(env, "max_episode_steps")
    stack_size = _attribute(env, "default_stack_size") or 1
    return Traits(host.agent_observation_space(env), env.action_space, stack_size, limit)


def check_fit(env: Traits, agent: Any, name: str) -> None:
    """Refuses an environment whose values differ in shape from those that the agent knows."""

    def layout(leaf: Any) -> Any:
        return leaf.shape, *(str(getattr(leaf, size, "")) for size in ("n", "nvec"))

    for role in ("observation_space", "action_space"):
        given, wanted = getattr(env, role), getattr(agent, role)
        if spaces.map_leaves(layout, given) != spaces.map_leaves(layout, wanted):
            raise InputError(
                f"The {name}'s {role} is {given}, but the agent's is {wanted}. Bind an "
                "environment with the same spaces."
            )


def close(env: Environment) -> None:
    if not isinstance(env, JaxEnvironment):
        env.close()


def _attribute(env: host.Env, name: str) -> Any:
    with contextlib.suppress(AttributeError):
        return env.get_wrapper_attr(name)
    return None
