"""Wrappers that clip or normalise rewards. The agent learns from them, and logs look beneath."""

from typing import Any

import numpy as np
from gymnasium import vector, wrappers

from agents.policy import tensor_file
from agents.policy.tensor_file import Arrays
from runners.environments.host import statistics
from runners.environments.host.wrappers import layers

# The keys of `info` for the reward from beneath an environment's aids, and beneath a vector's.
TRUE_REWARD, TRUE_REWARDS = "levodopa_true_reward", "levodopa_true_rewards"
_CLIPPING = (wrappers.ClipReward, wrappers.vector.ClipReward)
_SCALING = "_levodopa_scaling"


def scaling(env: Any) -> tuple[Any, ...]:
    """Returns the wrappers that have running statistics of the rewards."""
    if (known := getattr(env, "__dict__", {}).get(_SCALING)) is not None:
        return tuple(known)
    return tuple(own for own in layers(env)[:-1] if statistics.scales_rewards(own))


def report_true_rewards(env: Any) -> None:
    """Makes `env.step` put the reward from beneath the innermost aid into its `info`.

    It replaces methods, since one more layer would hide a layer's attributes from the next.
    """
    *outer, _ = layers(env)
    if not outer or _SCALING in vars(env):
        return
    found = vars(env)[_SCALING] = scaling(env)
    if not (aids := [own for own in outer if own in found or isinstance(own, _CLIPPING)]):
        return
    beneath, paid = aids[-1].env, list[Any]()
    inner_step, outer_step = beneath.step, env.step
    is_vector = isinstance(env, vector.VectorEnv)

    def step_beneath(action: Any) -> Any:
        result = inner_step(action)
        # A vector's ClipReward writes to the array.
        paid.append(np.array(result[1], float).ravel())
        return result

    def step(action: Any) -> Any:
        # A wrapper outside may take several steps, or some in `reset`.
        paid.clear()
        *results, info = outer_step(action)
        own = {TRUE_REWARDS: sum(paid)} if is_vector else {TRUE_REWARD: float(np.sum(paid))}
        return *results, {**info, **own}

    beneath.step, env.step = step_beneath, step


def snapshot(env: Any) -> Arrays:
    return tensor_file.flatten([statistics.snapshot(own) for own in scaling(env)])


def restore(env: Any, saved: Arrays) -> None:
    for index, own in enumerate(scaling(env)):
        statistics.restore(own, tensor_file.section(saved, str(index)))
