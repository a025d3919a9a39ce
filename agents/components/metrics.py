"""The numbers that learning reports. Each adds up over updates, and knows how to reduce its sum."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from replay_memory.records import Tree


class Metric(NamedTuple):
    """A total, and how many values went into it. Two merge by adding both fields."""

    total: Any
    num_values: Any

    def result(self) -> float | None:
        """Returns the number to log, once both fields are on the host."""
        raise NotImplementedError


class Mean(Metric):
    def result(self) -> float | None:
        return self.total / self.num_values if self.num_values else None


class Sum(Metric):
    """A count of events."""

    def result(self) -> int:
        return int(self.total)


def means(totals: Mapping[str, jax.Array], num_values: jax.Array) -> dict[str, Metric]:
    return {name: Mean(total, num_values) for name, total in totals.items()}


def repeat(
    function: Callable[[Tree, jax.Array], Tree], count: jax.Array, carry: Tree, key: jax.Array
) -> tuple[Tree, Tree]:
    """Calls a function `count` times. Returns the last carry, and the sums of its other output."""
    traced_once = jax.jit(function, inline=True)

    def once(index: jax.Array, before: tuple[Tree, Tree]) -> tuple[Tree, Tree]:
        carry, sums = before
        carry, numbers = traced_once(carry, jax.random.fold_in(key, index))
        return carry, jax.tree.map(jnp.add, sums, numbers)

    _, shapes = traced_once.eval_shape(carry, key)
    zeros = jax.tree.map(jnp.zeros_like, shapes)
    return jax.lax.fori_loop(0, count, once, (carry, zeros))
