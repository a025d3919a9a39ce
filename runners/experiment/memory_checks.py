"""Works out the memory that a run needs, before anything is allocated."""

import math

import jax

from agents.errors import InputError
from agents.off_policy import OffPolicyAgent
from replay_memory.track import shapes_on_host
from runners.core.loop import Loop
from runners.core.offline import OfflineLoop
from runners.drivers import Driver
from runners.drivers.compiled import CompiledDriver
from runners.support import machine

# The rest is for evaluation, checkpoints' blocks and the gaps between allocations.
_DEVICE_SHARE = 0.95


def describe_memory(loop: Loop) -> str:
    agent_state, state = loop.shapes
    parameters = sum(math.prod(leaf.shape) for leaf in jax.tree.leaves(agent_state.params))
    total, replay, apart = machine.size_of(loop.shapes), machine.size_of(state.buffer_state), ""
    if machine.shares_memory():
        total, replay = total + size_on_host(loop), replay + size_on_host(loop)
    elif size_on_host(loop):
        apart = (
            f" Another {format_size(size_on_host(loop))} of observations lie on the host, which "
            f"has {format_size(machine.host_memory())}."
        )
    return (
        f"Memory: {format_size(total)} in all, {format_size(replay)} of it replay, of "
        f"{format_size(machine.available())} on this machine.{apart} The agent has {parameters:,} "
        "parameters."
    )


def crowds_device(loop: Loop) -> bool:
    """Returns whether a replay would leave an accelerator too little room for the updates."""
    is_movable = loop.buffer is not None and loop.buffer.can_use_host_memory
    if machine.shares_memory() or not is_movable or loop.devices.count > 1:
        return False
    size, room = machine.size_of(loop.shapes), _DEVICE_SHARE * machine.available()
    # Compiling takes time, so it is left out where it is unlikely to matter.
    return size > room or (size > room / 2 and size + temporaries(loop) > room)


def temporaries(loop: Loop) -> int:
    """Returns the bytes that a learner step needs beside the state. It compiles that step."""
    learn = jax.jit(loop.learner_step, donate_argnums=(0, 1))
    analysis = learn.lower(*loop.learner_step_shapes()).compile().memory_analysis()
    return int(getattr(analysis, "temp_size_in_bytes", 0))


def host_replay_notice(loop: Loop) -> str:
    return (
        f"this run's {format_size(machine.size_of(loop.shapes))} and its updates do not fit in the "
        f"{format_size(machine.available())} that JAX takes of the device, so the replay's "
        "observations lie on the host, which is slower. To keep them on the device, lower "
        "ReplayBuffer.replay_capacity, or set XLA_PYTHON_CLIENT_MEM_FRACTION=0.95."
    )


def size_on_host(loop: Loop) -> int:
    return machine.size_of(shapes_on_host(loop.shapes))


def size_of_dataset(loop: Loop) -> int:
    return machine.size_of(loop.rows) if isinstance(loop, OfflineLoop) else 0


def size_of_environments(driver: Driver) -> int:
    """Only those written in JAX tell their size."""
    if not isinstance(driver, CompiledDriver):
        return 0
    _, state = driver.loop.shapes
    return machine.size_of(jax.eval_shape(driver.environments.reset, state.keys)[0])


def check_memory(loop: Loop) -> None:
    if size_on_host(loop):
        cure = "Or keep the replay on the device, with a lower ReplayBuffer.replay_capacity."
        machine.check_callbacks("A replay whose observations lie on the host", cure)
    size = machine.size_of(loop.shapes) + (dataset := size_of_dataset(loop))
    on_host = size_on_host(loop) + (size * loop.devices.own_part if machine.shares_memory() else 0)
    if size / loop.devices.count > machine.available() or on_host > machine.host_memory():
        cure = "Lower ReplayBuffer.replay_capacity or Runner.num_envs"
        cure = f"The dataset takes another {format_size(dataset)}. Use less" if dataset else cure
        raise InputError(
            f"This run does not fit in memory. {describe_memory(loop)}\n"
            f"{cure}, or use a smaller network."
        ) from MemoryError()
    agent = loop.agent.unwrapped
    if isinstance(agent, OffPolicyAgent) and agent.batch_bytes > machine.available():
        raise InputError(
            f"One batch takes {format_size(agent.batch_bytes)}, which does not fit in this "
            f"machine's {format_size(machine.available())} of memory. Lower {agent.batch_settings}."
        ) from MemoryError()


def format_size(count: float) -> str:
    return f"{count / 1e9:,.2f} GB" if count >= 1e9 else f"{count / 1e6:,.1f} MB"
