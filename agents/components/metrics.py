"""Sums the numbers that updates report."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from replay_memory.records import Tree


def repeat(
    function: Callable[[Tree, jax.Array], Tree], count: jax.Array, carry: Tree, key: jax.Array
) -> tuple[Tree, Tree]:
    """Calls a function `count` times. Returns the last carry, and the sums of its other output."""
    traced_once = jax.jit(function, inline=True)

    def once(index: jax.Array, state: tuple[Tree, Tree]) -> tuple[Tree, Tree]:
        carry, numbers = traced_once(state[0], jax.random.fold_in(key, index))
        return carry, jax.tree.map(jnp.add, state[1], numbers)

    zeros = jax.tree.map(jnp.zeros_like, traced_once.eval_shape(carry, key)[1])
    return jax.lax.fori_loop(0, count, once, (carry, zeros))
