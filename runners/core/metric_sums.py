"""An iteration's metrics so far, in two arrays, as a compiled call costs time for each."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from agents.agent import LearnerOutput


class Saved(NamedTuple):
    """The sums as plain data, by name."""

    totals: Mapping[str, float]
    updates: int
    counts: Mapping[str, int]


NOTHING = Saved({}, 0, {})


class MetricSums(NamedTuple):
    """Both follow the order of the metrics' names. `counts` ends with the number of updates."""

    totals: jax.Array
    counts: jax.Array

    @classmethod
    def from_host(cls, names: Sequence[str], saved: Saved) -> "MetricSums":
        totals = [saved.totals.get(name, 0.0) for name in names]
        counts = [*(saved.counts.get(name, 0) for name in names), saved.updates]
        return cls(jnp.array(np.array(totals, np.float32)), jnp.array(np.array(counts, np.int32)))

    def to_host(self, names: Sequence[str]) -> Saved:
        totals, (*counts, updates) = (np.array(leaf).tolist() for leaf in self)
        return Saved(
            dict(zip(names, totals, strict=True)), updates, dict(zip(names, counts, strict=True))
        )

    def add(self, names: Sequence[str], output: LearnerOutput) -> "MetricSums":
        metrics = [output.metrics[name] for name in names]
        totals = jnp.array([metric.total for metric in metrics], jnp.float32)
        counts = jnp.array([*(metric.num_values for metric in metrics), output.updates], jnp.int32)
        return MetricSums(self.totals + totals, self.counts + counts)
