"""Works out the memory that a run needs, before anything is allocated."""

import math
import os

import jax

from agents.errors import InputError
from replay_memory.records import Tree
from runners.loop import Loop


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


def _bytes(shapes: Tree) -> int:
    return sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in jax.tree.leaves(shapes))


def _available() -> float:
    if statistics := jax.devices()[0].memory_stats():
        return int(statistics["bytes_limit"])
    if hasattr(os, "sysconf"):
        return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return math.inf


def _size(count: float) -> str:
    return f"{count / 1e9:,.2f} GB" if count >= 1e9 else f"{count / 1e6:,.1f} MB"
