"""The numbers that learning reports. Each knows how to merge over updates, and what to log."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from agents.errors import InputError
from replay_memory.records import Tree

# A histogram's bins are each a tenth wider than the last, from 1e-6 to 1e6 on both sides of zero.
_BINS_A_DECADE, _DECADES_FROM_ONE = 24, 6
_BINS_A_SIDE = 2 * _DECADES_FROM_ONE * _BINS_A_DECADE
_SIDE = np.logspace(-_DECADES_FROM_ONE, _DECADES_FROM_ONE, _BINS_A_SIDE + 1)
_EDGES = np.concatenate([-_SIDE[::-1], _SIDE])


class _Fields(NamedTuple):
    value: Any
    num_updates: Any = 1


class Metric(_Fields):
    """A value over some updates. With none, the value means nothing, so all zeros is empty."""

    size = 1  # The length of the reduced value.

    def reduced(self) -> Self:
        """Returns one update's array in the form that merges."""
        return self

    def merge(self, other: Self) -> Self:
        return type(self)(self.value + other.value, self.num_updates + other.num_updates)

    def result(self) -> Any:
        """Returns what to log, once the value is a list on the host."""
        (value,) = self.value
        return value if self.num_updates and math.isfinite(value) else None


class Mean(Metric):
    def result(self) -> float | None:
        total = super().result()
        return None if total is None else total / self.num_updates


class Sum(Metric):
    """A count of events."""

    def result(self) -> int:
        (total,) = self.value
        return int(total)


class Extreme(Metric):
    pick: Callable[..., jax.Array]

    def reduced(self) -> Self:
        return self._replace(value=type(self).pick(self.value))

    def merge(self, other: Self) -> Self:
        both = type(self).pick(jnp.stack([self.value, other.value]))
        value = jnp.where(other.num_updates == 0, self.value, both)
        value = jnp.where(self.num_updates == 0, other.value, value)
        return type(self)(value, self.num_updates + other.num_updates)


class Max(Extreme):
    """Logs the largest element of an array, over all of an iteration's updates."""

    pick = jnp.max


class Min(Extreme):
    """Logs the smallest element of an array, over all of an iteration's updates."""

    pick = jnp.min


class Histogram(Metric):
    """Logs how an array's finite elements are spread, over all of an iteration's updates."""

    size = len(_EDGES) - 1

    def reduced(self) -> Self:
        values = self.value.ravel()
        place = jnp.floor((jnp.log10(jnp.abs(values)) + _DECADES_FROM_ONE) * _BINS_A_DECADE)
        from_zero = jnp.clip(place + 1, 0, _BINS_A_SIDE)
        bins = (_BINS_A_SIDE + jnp.sign(values) * from_zero).astype(jnp.int32)
        counts = (jnp.isfinite(values) & (self.num_updates > 0)).astype(jnp.float32)
        return self._replace(value=jnp.zeros(self.size, jnp.float32).at[bins].add(counts))

    def result(self) -> dict[str, list[float]] | None:
        """Returns the bins' `edges` and `counts`. Empty neighbours are one bin."""
        counts = np.array(self.value)
        if not len(filled := np.flatnonzero(counts)):
            return None
        kept = np.union1d(filled, filled + 1)
        edges = [float(f"{edge:.6g}") for edge in _EDGES[kept]]
        return {"edges": edges, "counts": counts[kept[:-1]].astype(int).tolist()}


def is_metric(node: Tree) -> bool:
    return isinstance(node, Metric)


def collect(reported: Mapping[str, Any]) -> dict[str, Metric]:
    """Takes what one update returns. A plain number is averaged."""
    return {name: _as_metric(name, value) for name, value in reported.items()}


def _as_metric(name: str, value: Any) -> Metric:
    metric = value if is_metric(value) else Mean(value)
    is_array = isinstance(metric.value, jax.Array | np.ndarray | np.generic | int | float)
    if not (isinstance(name, str) and is_array and np.size(metric.value)):
        raise InputError(
            f"The agent's metric {name!r} must be a number, under a name that is text. Return one "
            "flat dict of them."
        )
    array = jnp.asarray(metric.value, jnp.float32)
    if not is_metric(value):
        if array.size > 1:
            raise InputError(
                f"The agent's metric {name!r} is an array of shape {array.shape}. Take its mean, "
                "or wrap it in agents.Max, agents.Min or agents.Histogram."
            )
        array = array.reshape(())
    reduced: Metric = type(metric)(array, jnp.asarray(metric.num_updates, jnp.int32)).reduced()
    return reduced


def merge(first: Tree, second: Tree) -> Tree:
    """Merges two trees of metrics."""
    return jax.tree.map(lambda a, b: a.merge(b), first, second, is_leaf=is_metric)


def repeat(
    function: Callable[[Tree, jax.Array], Tree], count: jax.Array, carry: Tree, key: jax.Array
) -> tuple[Tree, Tree]:
    """Calls a function `count` times. Returns the last carry, and all its metrics merged."""
    traced_once = jax.jit(function, inline=True)

    def once(index: jax.Array, before: tuple[Tree, Tree]) -> tuple[Tree, Tree]:
        carry, merged = before
        carry, metrics = traced_once(carry, jax.random.fold_in(key, index))
        return carry, merge(merged, metrics)

    _, shapes = traced_once.eval_shape(carry, key)
    return jax.lax.fori_loop(0, count, once, (carry, jax.tree.map(jnp.zeros_like, shapes)))
