"""Control flow for compiled code."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from replay_memory.records import Tree


def update_if(condition: jax.Array, update: Callable[[Tree], Tree], tree: Tree) -> Tree:
    """A loop of one turn or none updates in place, where `lax.cond` would copy the whole tree."""
    return jax.lax.fori_loop(0, condition.astype(jnp.int32), lambda _, own: update(own), tree)
