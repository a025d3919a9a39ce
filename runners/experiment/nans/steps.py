"""A driver's next vector step, or its start, as one traced program with named arrays."""

import copy
import sys
import traceback
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend import core

from agents import spaces
from agents.policy import tensor_file
from replay_memory.devices import ONE_DEVICE
from replay_memory.records import Tree
from runners.core.clock import Stream
from runners.core.layout import Layout
from runners.core.loop import Loop
from runners.drivers.compiled import CompiledDriver, OfflineDriver, learn_chunk
from runners.drivers.driver import Driver
from runners.drivers.host import HostDriver
from runners.environments.compiled.vector import JaxEnvironments
from runners.experiment.nans.locations import Frame, Operation
from runners.experiment.nans.origins import not_finite

# What environments on the host give to a step, and what any environments have given.
TIMESTEP, DATASET = "timestep", "dataset"


class TracedStep(NamedTuple):
    """`in_numpy` is the last operation of which NumPy warned, while the host took the step."""

    program: core.ClosedJaxpr
    inputs: dict[str, Any]
    result_names: list[str]
    in_numpy: Operation | None = None


def states_of(driver: Driver) -> dict[str, Tree]:
    return {"agent": driver.agent_state, "loop": driver.state, "world": driver.world}


def next_step(driver: Driver) -> TracedStep:
    """Environments on the host take that step, so the driver must be restored after it."""
    loop, counter = _with_lines(driver.loop), driver.loop.step_counters(driver.step, 1)[0]
    inputs, took_step, warned = states_of(driver), None, list[Operation]()
    if isinstance(driver, OfflineDriver):
        inputs[DATASET] = driver.shared_by([driver])
    elif isinstance(driver, HostDriver):
        frame = spaces.zeros(loop.agent.observation_space, loop.num_envs)
        _, inputs[TIMESTEP] = Layout(jax.eval_shape(loop.first_timestep, frame)).allocate()
        with np.errstate(all="call", under="ignore", call=lambda *_: warned.append(_in_numpy())):
            driver.step_into(inputs[TIMESTEP], driver.action, counter)
        if clock := driver._clock:
            (_, counter), took_step = clock.advance(driver.step), clock.took_step

    def step(given: dict[str, Tree]) -> dict[str, Tree]:
        agent, state, world = given["agent"], given["loop"], given["world"]
        timestep: Tree = given.get(TIMESTEP)
        now, simulator = jax.numpy.asarray(counter), None
        if isinstance(driver, OfflineDriver):
            own: Any = loop, given[DATASET], agent, state, world, now[None], 1, None
            return dict(zip(("agent", "loop"), learn_chunk(*own), strict=False))
        if isinstance(driver, CompiledDriver):
            action = loop.action(state)
            world, timestep, _ = _on_one_device(driver)._step(state.keys, world, action, now)
            simulator = driver.environments.simulator(world)
        agent, state = loop.step(agent, state, timestep, now, None, took_step, simulator)
        return {"agent": agent, "loop": state, "world": world, TIMESTEP: timestep}

    return _traced(step, inputs)._replace(in_numpy=warned[-1] if warned else None)


def start(driver: Driver) -> TracedStep:
    """Call it with the driver at step 0."""
    loop, keys, inputs = driver.loop, driver.state.keys, {"agent": driver.agent_state}
    is_agent_flawed = any(not_finite(leaf).any() for leaf in jax.tree.leaves(inputs))
    if isinstance(driver, HostDriver):
        inputs[TIMESTEP] = driver._frame

    def begin(given: dict[str, Tree]) -> dict[str, Tree]:
        agent, world, simulator = given["agent"], None, None
        frame = given.get(TIMESTEP, spaces.zeros(loop.agent.observation_space, loop.num_envs))
        if is_agent_flawed:
            agent = loop.agent.init(jax.random.wrap_key_data(keys[Stream.PARAMETERS]))
        if isinstance(driver, CompiledDriver):
            world, frame = _on_one_device(driver).reset(keys)
            simulator = driver.environments.simulator(world)
        state, _ = loop.begin(agent.params, keys, frame, simulator)
        return {"agent": agent, "loop": state, "world": world, TIMESTEP: frame}

    return _traced(begin, inputs)


def _traced(function: Callable[[Tree], Tree], inputs: Tree) -> TracedStep:
    jit = jax.jit

    def never_inlined(*arguments: Any, inline: bool = False, **options: Any) -> Any:
        return jit(*arguments, **options)

    # JAX forgets the source lines of a function that it inlines.
    jax.jit = never_inlined
    try:
        program, shapes = jax.make_jaxpr(function, return_shape=True)(inputs)
    finally:
        jax.jit = jit
    return TracedStep(program, tensor_file.flatten(inputs), list(tensor_file.flatten(shapes)))


def _with_lines(loop: Loop) -> Loop:
    """The trace that the loop keeps has had its functions inlined."""
    twin = copy.copy(loop)
    twin._learner_step = loop.jit(type(loop).learner_step)
    return twin


def _on_one_device(driver: CompiledDriver) -> JaxEnvironments:
    """All that runs under `shard_map` would count as one operation."""
    twin = copy.copy(driver.environments)
    twin._devices = ONE_DEVICE
    return twin


def _in_numpy() -> Operation:
    frames = traceback.walk_stack(sys._getframe(2))
    located = (Frame(own.f_code.co_filename, line, own.f_code.co_name) for own, line in frames)
    return Operation.at("a NumPy operation", located)
