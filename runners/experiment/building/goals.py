"""Gives hindsight replay the functions that say what a step earns for another goal."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from agents import spaces
from agents.agent import Agent
from agents.off_policy import OffPolicyAgent
from replay_memory.records import GoalFunctions, Tree
from runners.environments.compiled.adapter import CompiledEnvironment
from runners.environments.factories import Environment
from runners.environments.host.goals import REWARD, TERMINATED, GoalMethods
from runners.environments.host.workers import Worker, WorkerGoalMethods


def functions_for(
    agent: Agent, env: Environment | None, clip_rewards: bool
) -> GoalFunctions | None:
    own = agent.unwrapped
    if not isinstance(own, OffPolicyAgent) or (hindsight := own.replay.hindsight) is None:
        return None
    known = hindsight.functions(_of_environment(env) if asks_environment(agent, env) else None)
    if not clip_rewards:
        return known
    return known._replace(reward=lambda *goals: jnp.clip(known.reward(*goals), -1.0, 1.0))


def asks_environment(agent: Agent, env: Environment | None) -> bool:
    own = agent.unwrapped
    hindsight = own.replay.hindsight if isinstance(own, OffPolicyAgent) else None
    is_on_host = not isinstance(env, CompiledEnvironment | None)
    return hindsight is not None and hindsight.reward_fn is None and is_on_host


def _of_environment(env: Any) -> GoalFunctions | None:
    methods = WorkerGoalMethods(env) if isinstance(env, Worker) else GoalMethods(env)

    def on_host(name: str, dtype: Any) -> Callable[[Tree, Tree], jax.Array]:
        def call(*goals: Tree) -> Any:
            return methods.call(name, *jax.tree.map(np.array, goals)).astype(dtype)

        def traced(achieved: Tree, desired: Tree) -> jax.Array:
            result = jax.ShapeDtypeStruct((spaces.batch_size(achieved),), dtype)
            callback = functools.partial(jax.pure_callback, vmap_method="sequential")
            return jnp.asarray(callback(call, result, achieved, desired))

        return traced

    if REWARD not in methods.names:
        return None
    terminated = on_host(TERMINATED, np.bool_) if TERMINATED in methods.names else None
    return GoalFunctions(on_host(REWARD, np.float32), terminated)
