"""Wrappers that clip or normalise rewards. The agent learns from them, and logs look beneath."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium import vector, wrappers

from agents.policy import tensor_file
from agents.policy.tensor_file import Arrays
from runners.environments.host import statistics
from runners.environments.host.vector_view import Vector
from runners.environments.host.wrappers import layers

# The keys of `info` for the reward from beneath an environment's aids, and beneath a vector's.
TRUE_REWARD, TRUE_REWARDS = "levodopa_true_reward", "levodopa_true_rewards"
_CLIPPING = (wrappers.ClipReward, wrappers.vector.ClipReward)
_NOTHING = np.zeros(1)
_SCALING = "_levodopa_scaling"


def scaling(env: Any) -> tuple[Any, ...]:
    """Returns the wrappers that have running statistics of the rewards."""
    if (known := getattr(env, "__dict__", {}).get(_SCALING)) is not None:
        return tuple(known)
    return tuple(own for own in layers(env)[:-1] if statistics.scales_rewards(own))


def report_true_rewards(env: Any, pays_them: bool = False) -> None:
    """Makes `env.step` put the reward from beneath the innermost aid into its `info`, or pay it.

    It replaces methods, since one more layer would hide a layer's attributes from the next.
    """
    *outer, _ = layers(env)
    if not outer or _SCALING in vars(env):
        return
    found = vars(env)[_SCALING] = scaling(env)
    if not (aids := [own for own in outer if own in found or isinstance(own, _CLIPPING)]):
        return
    beneath, paid = aids[-1].env, list[Any]()
    # Unlike a closure, a partial follows an environment into a copy, such as a planner makes.
    beneath.step = functools.partial(_step_beneath, beneath.step, paid)
    is_vector = isinstance(env, vector.VectorEnv)
    env.step = functools.partial(_step, env.step, paid, is_vector, pays_them)


def bypass(env: Any) -> None:
    """Makes a new environment pay the rewards from beneath its aids, as a dataset needs them."""
    if isinstance(env, Vector):
        env.ask(bypass)
    report_true_rewards(env.vector if isinstance(env, Vector) else env, pays_them=True)


def _step_beneath(step: Callable[[Any], Any], paid: list[Any], action: Any) -> Any:
    result = step(action)
    # A vector's ClipReward writes to the array.
    paid.append(np.array(result[1], float).ravel())
    return result


def _step(
    step: Callable[[Any], Any], paid: list[Any], is_vector: bool, pays: bool, action: Any
) -> Any:
    # A wrapper outside may take several steps, or some in `reset`.
    paid.clear()
    observation, reward, *flags, info = step(action)
    total = sum(paid, _NOTHING)
    key, true = (TRUE_REWARDS, total) if is_vector else (TRUE_REWARD, total.item())
    return observation, true if pays else reward, *flags, {**info, key: true}


def snapshot(env: Any) -> Arrays:
    return tensor_file.flatten([statistics.snapshot(own) for own in scaling(env)])


def restore(env: Any, saved: Arrays) -> None:
    for index, own in enumerate(scaling(env)):
        statistics.restore(own, tensor_file.section(saved, str(index)))
