"""An iteration's metrics so far, in two arrays, as a compiled call costs time for each."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from agents.agent import LearnerOutput
from agents.components.metrics import Extreme, Metric

Kinds = Mapping[str, type[Metric]]


class Saved(NamedTuple):
    """The sums as JSON, by name. A total is a number, a list, or None if it is not finite."""

    totals: Mapping[str, Any]
    updates: int
    counts: Mapping[str, int]

    def values(self, name: str, size: int) -> list[float]:
        """A metric that was absent, or of another size, starts afresh."""
        values = np.array(self.totals.get(name, 0.0), float).ravel()
        return values.tolist() if len(values) == size else [0.0] * size

    def results(self, kinds: Kinds) -> dict[str, Any]:
        return {
            name: kind(self.values(name, kind.size), self.counts[name]).result()
            for name, kind in kinds.items()
        }


NOTHING = Saved({}, 0, {})


def name_of_each_total(kinds: Kinds) -> list[str]:
    return [name for name, kind in kinds.items() for _ in range(kind.size)]


class MetricSums(NamedTuple):
    """Both follow the order of the metrics' kinds. `counts` ends with the number of updates."""

    totals: jax.Array
    counts: jax.Array

    @classmethod
    def from_host(cls, kinds: Kinds, saved: Saved) -> "MetricSums":
        totals = [value for name, kind in kinds.items() for value in saved.values(name, kind.size)]
        counts = [*(saved.counts.get(name, 0) for name in kinds), saved.updates]
        return cls(jnp.array(np.array(totals, np.float32)), jnp.array(np.array(counts, np.int32)))

    def to_host(self, kinds: Kinds) -> Saved:
        numbers, (*counts, updates) = (np.array(leaf).tolist() for leaf in self)
        unread = (number if math.isfinite(number) else None for number in numbers)
        totals = {
            name: next(unread) if kind.size == 1 else [next(unread) for _ in range(kind.size)]
            for name, kind in kinds.items()
        }
        return Saved(totals, updates, dict(zip(kinds, counts, strict=True)))

    def add(self, kinds: Kinds, output: LearnerOutput) -> "MetricSums":
        metrics = [output.metrics[name] for name in kinds]
        new = jnp.hstack([np.zeros(0), *(metric.value for metric in metrics)], dtype=jnp.float32)
        totals, names = self.totals + new, name_of_each_total(kinds)
        for index, (name, metric) in enumerate(zip(kinds, metrics, strict=True)):
            if isinstance(metric, Extreme):
                place = names.index(name)
                before = type(metric)(self.totals[place], self.counts[index])
                totals = totals.at[place].set(before.merge(metric).value)
        counts = jnp.array([*(metric.num_updates for metric in metrics), output.updates], jnp.int32)
        return MetricSums(totals, self.counts + counts)
