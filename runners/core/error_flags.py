"""Notices NaNs, infinities and empty action masks inside compiled code, and reports the first.

A fault is three words: the position of its name plus one, or zero, and the step's two halves.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from agents import spaces
from agents.agent import Agent
from agents.policy import tensor_file
from replay_memory.records import Tree
from runners.core.clock import Tick
from runners.core.time_step import TimeStep
from runners.support.errors import RunError

_KEPT = "The last good checkpoint stays."


def none() -> jax.Array:
    return jnp.zeros(3, jnp.uint32)


def input_names(agent: Agent) -> list[str]:
    observation = spaces.map_leaves(lambda _: 0, agent.observation_space)
    return [*tensor_file.flatten({"observation": observation}), "reward", spaces.MASK]


def input_flags(agent: Agent, timestep: TimeStep) -> jax.Array:
    """Returns whether each of `input_names` is at fault."""
    observations = jax.tree.map(_not_finite, timestep.next_observation, timestep.observation)
    stuck = agent.is_stuck(timestep.observation).any()
    return jnp.stack([*jax.tree.leaves(observations), _not_finite(timestep.reward), stuck])


def note(fault: jax.Array, flags: jax.Array, tick: Tick, offset: int = 0) -> jax.Array:
    """Records the first of `flags` that is set, unless there is a fault already."""
    found = (flags * np.arange(flags.size, 0, -1, dtype=np.uint32)).max(initial=0)
    new = jnp.stack([offset + 1 + flags.size - found, tick[0], tick[1]])
    return jnp.where((fault[0] == 0) & (found > 0), new, fault)


def report(fault: jax.Array, names: Sequence[str], phase: str) -> None:
    position, high, low = np.array(fault).tolist()
    if not position:
        return
    name, when = names[position - 1], f"at {phase} step {high << 32 | low}"
    if name == spaces.MASK:
        raise RunError(
            f"The action_mask is all false {when}, though the episode goes on. Keep one action "
            f"legal, or end the episode. {_KEPT}"
        )
    if position <= names.index(spaces.MASK):
        raise RunError(f"The environment's {name} is NaN or infinite {when}. {_KEPT}")
    raise RunError(
        f"The agent's {name} is NaN or infinite {when}: learning has diverged. Try a lower "
        f"learning_rate, a max_gradient_norm or smaller rewards. {_KEPT}"
    )


def check_params(params: Tree, step: int) -> None:
    flags = np.array(_flag_leaves(params))
    if flags.any():
        name = list(tensor_file.flatten(params))[flags.argmax()]
        raise RunError(f"The parameter {name} is NaN or infinite by training step {step}. {_KEPT}")


@jax.jit
def _flag_leaves(tree: Tree) -> jax.Array:
    return jnp.array([_not_finite(leaf) for leaf in jax.tree.leaves(tree)], bool)


def _not_finite(*arrays: jax.Array) -> jax.Array:
    if not jnp.issubdtype(arrays[0].dtype, jnp.floating):
        return jnp.zeros((), bool)
    return ~jnp.isfinite(jnp.stack(arrays)).all()
