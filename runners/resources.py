"""Works out the memory that a run needs, before anything is allocated."""

import contextlib
import math
import os
from pathlib import Path

import jax

from agents import spaces
from agents.errors import InputError
from agents.off_policy import OffPolicyAgent
from replay_memory.records import Tree
from runners.loop import Loop

_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")


def describe_memory(loop: Loop) -> str:
    agent_state, state = loop.shapes
    parameters = sum(math.prod(leaf.shape) for leaf in jax.tree.leaves(agent_state.params))
    return (
        f"Memory: {_size(_bytes(loop.shapes))} in all, {_size(_bytes(state.ring))} of it replay, "
        f"of {_size(_available())} on this machine. The agent has {parameters:,} parameters."
    )


def check_memory(loop: Loop) -> None:
    if _bytes(loop.shapes) > _available():
        raise InputError(
            f"This run does not fit in memory. {describe_memory(loop)}\n"
            "Lower ReplayBuffer.replay_capacity or Runner.num_envs, or use a smaller network."
        )
    agent = loop.agent.unwrapped
    if isinstance(agent, OffPolicyAgent):
        inputs = sum(math.prod(leaf.shape) for leaf in spaces.leaves(agent.observation_space))
        # Networks read an example's two observations as float32.
        batch = agent.replay.batch_size * 2 * 4 * inputs * agent.stack_size
        if batch > _available():
            raise InputError(
                f"One batch takes {_size(batch)}, which does not fit in this machine's "
                f"{_size(_available())} of memory. Lower ReplayBuffer.batch_size."
            )


def _bytes(shapes: Tree) -> int:
    return sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in jax.tree.leaves(shapes))


def _available() -> float:
    if statistics := jax.devices()[0].memory_stats():
        return int(statistics["bytes_limit"])
    limits = [math.inf]
    if hasattr(os, "sysconf"):
        limits.append(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"))
    # The file is missing outside Linux, and holds "max" in a container without a limit.
    with contextlib.suppress(OSError, ValueError):
        limits.append(int(_CONTAINER_LIMIT.read_text()))
    return min(limits)


def _size(count: float) -> str:
    return f"{count / 1e9:,.2f} GB" if count >= 1e9 else f"{count / 1e6:,.1f} MB"
