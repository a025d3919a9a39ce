"""Gives bounds to a policy whose actions had none, such as a converted one.

An agent's -1 and 1 stand for its bounds. Without any, its actions go out unscaled.
"""

import dataclasses
from typing import Any

import numpy as np
from gymnasium.spaces import Box, Space

from agents import spaces
from agents.actor_critic.ppo import PPOAgent
from agents.agent import Agent
from agents.policy.policy import Policy
from replay_memory.records import Tree


def gains_bounds(known: Space[Any], agent: Agent, space: Space[Any]) -> bool:
    """Returns whether weights that act in `known` can be `rescaled` for this agent in `space`."""
    if not (isinstance(agent, PPOAgent) and isinstance(known, Box) and isinstance(space, Box)):
        return False
    is_alike = spaces.form(known) == spaces.form(space)
    is_linear = not (agent.actor.bounds_mean or agent.actor.log_std_range)
    had, has = (spaces.has_bounds(own).any() for own in (known, space))
    return bool(is_alike and is_linear and has and not had and (space.low < space.high).all())


def rescaled(params: Tree, space: Any) -> Tree:
    """Returns weights that take the same actions in a Box, clipped to it."""
    centre, radius = (np.float32(part).ravel() for part in spaces.centre_and_radius(space))
    actor, output = params["actor"], params["actor"]["mlp"]["output"]
    output = {"kernel": output["kernel"] / radius, "bias": (output["bias"] - centre) / radius}
    layers, log_std = {**actor["mlp"], "output": output}, actor["log_std"] - np.log(radius)
    return {**params, "actor": {**actor, "mlp": layers, "log_std": log_std}}


def within(policy: Policy, space: Space[Any]) -> Policy:
    """Returns the policy itself, unless it gains bounds."""
    agent = policy.agent
    if not gains_bounds(agent.action_space, agent, space):
        return policy
    agent = dataclasses.replace(agent, action_space=space)
    return Policy(agent, rescaled(policy.params, space), policy.origin)
