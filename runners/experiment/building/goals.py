"""Gives hindsight replay the functions that say what a step earns for a goal, and tries them."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np

from agents import spaces
from agents.agent import Agent
from agents.off_policy import OffPolicyAgent
from replay_memory import Ring, RingState, views
from replay_memory.devices import ONE_DEVICE, on_device
from replay_memory.records import GoalFunctions, Tree
from runners.core.offline import OfflineLoop
from runners.drivers import Driver, callbacks
from runners.drivers.goal_checks import GoalCheck, GoalSteps
from runners.drivers.host import HostDriver
from runners.environments.checks import RandomPlayer
from runners.environments.compiled.adapter import CompiledEnvironment
from runners.environments.factories import Environment
from runners.environments.host.goals import REWARD, TERMINATED, GoalMethods
from runners.environments.host.workers import Worker, WorkerGoalMethods

_TRIED_STEPS, _ROWS_AT_ONCE = 200, 4_096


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


def try_on_real_steps(driver: Driver, env: Environment | None) -> None:
    """Refuses functions that disagree with a dataset, or with some steps of random play."""
    loop = driver.loop
    if not (functions := getattr(loop.buffer, "goals", None)):
        return
    if isinstance(driver, HostDriver):
        assert driver.goal_check is not None
        driver.goal_check(list(_played_on_host(driver)))
        return
    check = GoalCheck(functions, loop.clip_rewards)
    if isinstance(loop, OfflineLoop):
        for steps in _recorded(loop):
            check([steps])
    elif isinstance(env, CompiledEnvironment):
        played = [timestep for timestep, _ in RandomPlayer(env, env.spec).play(_TRIED_STEPS)]
        pairs = itertools.pairwise(played)
        check([GoalSteps.of(before.observation, own).rows(None) for before, own in pairs])


def _played_on_host(driver: HostDriver) -> Iterator[GoalSteps]:
    environments = driver.environments
    count = -(-_TRIED_STEPS // environments.num_envs)
    for step in itertools.islice(driver.random_steps(0), count):
        own = GoalSteps.of(step.observation, step.result)
        yield own if environments.took_step is None else own.rows(environments.took_step)


def _recorded(loop: OfflineLoop) -> Iterator[GoalSteps]:
    """Each process reads its own devices' shares."""
    ring = dataclasses.replace(cast(Ring, loop.buffer), columns=1, devices=ONE_DEVICE)

    @jax.jit
    def read(rows: RingState, row: jax.Array) -> GoalSteps:
        steps = views.steps(ring, rows, row, jnp.zeros_like(row))
        return GoalSteps.of(steps.observation, steps)

    sizes = np.array(loop.rows.size).tolist()
    for position, device in loop.devices.own.items():
        rows = on_device(loop.devices.place(loop.rows, loop.rows.specs), device)
        for start in range(0, sizes[position], _ROWS_AT_ONCE):
            row = np.minimum(start + np.arange(_ROWS_AT_ONCE), sizes[position] - 1)
            yield jax.device_get(read(rows, row))


def _of_environment(env: Any) -> GoalFunctions | None:
    methods = WorkerGoalMethods(env) if isinstance(env, Worker) else GoalMethods(env)

    def on_host(name: str, dtype: Any) -> Callable[[Tree, Tree], jax.Array]:
        def traced(achieved: Tree, desired: Tree) -> jax.Array:
            result = jax.ShapeDtypeStruct((spaces.batch_size(achieved),), dtype)
            call = functools.partial(methods.call, name)
            return jnp.asarray(callbacks.call_pure(call, result, achieved, desired))

        return traced

    if REWARD not in methods.names:
        return None
    terminated = on_host(TERMINATED, np.bool_) if TERMINATED in methods.names else None
    return GoalFunctions(on_host(REWARD, np.float32), terminated)
