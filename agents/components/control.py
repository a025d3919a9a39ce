"""Control flow for compiled code.

An accelerator waits for the host to read each condition, and each turn of a loop of unknown length.
So there it pays to do cheap work every time, and to select the result.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp

from replay_memory.records import Tree


def on_accelerator() -> bool:
    return jax.default_backend() != "cpu"


def update_if(condition: jax.Array, update: Callable[..., Tree], tree: Tree, *inputs: Tree) -> Tree:
    """Returns `update(tree, *inputs)` if the condition holds, and otherwise `tree`.

    A loop of one turn or none works in place, where `lax.cond` would copy the whole tree. It is
    skipped under `vmap` too, unless some run needs it.
    """

    def turn(index: jax.Array, before: Tree) -> Tree:
        # Otherwise XLA would do the work on the inputs outside the loop, and so every time.
        _, own = jax.lax.optimization_barrier((index, inputs))
        return update(before, *own)

    return jax.lax.fori_loop(0, condition.astype(jnp.int32), turn, tree)


def select(condition: jax.Array, chosen: Tree, other: Tree) -> Tree:
    """On a CPU it touches neither tree unless the condition holds."""
    if on_accelerator():
        return jax.tree.map(functools.partial(jnp.where, condition), chosen, other)
    return update_if(condition, lambda _: chosen, other)
