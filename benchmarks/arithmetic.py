"""Counts a workload's products and convolutions, and times the machine's limit for them."""

import functools
import math
import timeit
from typing import Any

import jax
import numpy as np
from jax.extend import core
from jax.interpreters.partial_eval import dce_jaxpr

from agents import spaces
from benchmarks.workloads import gin_file
from runners import run_experiment

_SIDE = 2048


@functools.cache
def limit() -> float:
    """Returns the operations a second of the fastest of ten large float32 products on the CPU."""
    matrix = jax.device_put(np.ones((_SIDE, _SIDE), np.float32), jax.devices("cpu")[0])
    seconds = timeit.repeat(lambda: (matrix @ matrix).block_until_ready(), number=1, repeat=10)
    return 2 * _SIDE**3 / min(seconds)


def flops(workload: str, env_steps: int, updates: int) -> float:
    of_step, of_update = _flops_each(workload)
    return env_steps * of_step + updates * of_update


@functools.cache
def _flops_each(workload: str) -> tuple[int, int]:
    run_experiment.load_gin_configs([gin_file(workload)])
    loop = run_experiment.create_runner().driver.loop
    agent, key, step = loop.agent, jax.random.key(0), np.float32(0)

    def act(params: Any) -> Any:
        seen = spaces.zeros(agent.observation_space, 1, agent.stack_size)
        return agent.act(params, agent.init_carry(1), seen, np.ones(1, bool), key, step)

    def learn(agent_state: Any, ring_state: Any) -> Any:
        return agent.memory.learn(agent, agent_state, loop.buffer, ring_state, key, step)

    agent_state, state = loop.shapes
    acting = jax.make_jaxpr(act)(agent_state.params).jaxpr
    learning = jax.make_jaxpr(learn)(agent_state, state.buffer_state).jaxpr
    return count(acting), count(learning)


def count(jaxpr: core.Jaxpr, whole_scans: bool = False) -> int:
    """By default a loop's body counts once, so that a rollout's learner step is one update."""
    total = 0
    for equation in dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))[0].eqns:
        if equation.primitive.name == "dot_general":
            (summed, _), _ = equation.params["dimension_numbers"]
            terms = math.prod(equation.invars[0].aval.shape[axis] for axis in summed)
        elif equation.primitive.name == "conv_general_dilated":
            terms = math.prod(equation.invars[1].aval.shape[:-1])
        else:
            turns = equation.params.get("length", 1) if whole_scans else 1
            inner = core.jaxprs_in_params(equation.params)
            total += turns * sum(count(own, whole_scans) for own in inner)
            continue
        total += 2 * terms * equation.outvars[0].aval.size
    return total
