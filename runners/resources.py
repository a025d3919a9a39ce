"""Works out the memory that a run needs, before anything is allocated."""

import contextlib
import math
import os
from pathlib import Path

import jax

from agents import spaces
from agents.errors import InputError
from agents.off_policy import OffPolicyAgent
from replay_memory import Ring
from replay_memory.records import Tree
from runners.loop import Loop

_DEVICE_SHARE = 0.75
_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")


def describe_memory(loop: Loop) -> str:
    agent_state, state = loop.shapes
    parameters = sum(math.prod(leaf.shape) for leaf in jax.tree.leaves(agent_state.params))
    apart = f" Another {_size(size_on_host(loop))} of observations lie on the host."
    return (
        f"Memory: {_size(size_of(loop.shapes))} in all, {_size(size_of(state.ring))} of it replay, "
        f"of {_size(available())} on this machine.{apart * bool(size_on_host(loop))} "
        f"The agent has {parameters:,} parameters."
    )


def crowds_device(loop: Loop) -> bool:
    """Returns whether a replay would leave an accelerator too little room for the updates."""
    is_movable = jax.default_backend() != "cpu" and isinstance(loop.ring, Ring)
    return is_movable and size_of(loop.shapes) > _DEVICE_SHARE * available()


def size_on_host(loop: Loop) -> int:
    ring_state = loop.shapes[1].ring
    is_apart = isinstance(loop.ring, Ring) and loop.ring.host_store
    return size_of(ring_state.observations.shapes) if is_apart and ring_state else 0


def check_memory(loop: Loop) -> None:
    if size_of(loop.shapes) > available() or size_on_host(loop) > host_memory():
        raise InputError(
            f"This run does not fit in memory. {describe_memory(loop)}\n"
            "Lower ReplayBuffer.replay_capacity or Runner.num_envs, or use a smaller network."
        )
    agent = loop.agent.unwrapped
    if isinstance(agent, OffPolicyAgent):
        inputs = sum(math.prod(leaf.shape) for leaf in spaces.leaves(agent.observation_space))
        # Networks read an example's two observations as float32.
        batch = agent.replay.batch_size * 2 * 4 * inputs * agent.stack_size
        if batch > available():
            raise InputError(
                f"One batch takes {_size(batch)}, which does not fit in this machine's "
                f"{_size(available())} of memory. Lower ReplayBuffer.batch_size."
            )


def size_of(shapes: Tree) -> int:
    return sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in jax.tree.leaves(shapes))


def available() -> float:
    if statistics := jax.devices()[0].memory_stats():
        return int(statistics["bytes_limit"])
    return host_memory()


def host_memory() -> float:
    limits = [math.inf]
    if hasattr(os, "sysconf"):
        limits.append(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"))
    # The file is missing outside Linux, and holds "max" in a container without a limit.
    with contextlib.suppress(OSError, ValueError):
        limits.append(int(_CONTAINER_LIMIT.read_text()))
    return min(limits)


def _size(count: float) -> str:
    return f"{count / 1e9:,.2f} GB" if count >= 1e9 else f"{count / 1e6:,.1f} MB"
