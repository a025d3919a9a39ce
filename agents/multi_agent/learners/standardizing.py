"""Standardises a joint learner's observations, by the statistics of the batches that it draws."""

from agents.components import normalization, statistics
from agents.components.statistics import OBSERVATIONS
from agents.multi_agent.learners.nets import Seen
from agents.multi_agent.learners.parts import Batch
from replay_memory import moments
from replay_memory.records import Tree


def with_moments(params: Tree, widths: dict[str, int]) -> Tree:
    """Returns the parameters with the statistics of no `o` and no `x`."""
    first = {name: moments.no_moments((widths[name],)) for name in "ox"}
    return statistics.put(params, OBSERVATIONS, first)


def measure(params: Tree, batch: Batch) -> Tree:
    if (before := statistics.get(params, OBSERVATIONS)) is None:
        return params
    seen = {"o": batch.o.features, "x": batch.x}
    after = {
        name: moments.merge(before[name], moments.of_rows(rows, batch.weight > 0))
        for name, rows in seen.items()
        if rows is not None
    }
    return statistics.put(params, OBSERVATIONS, before | after)


def of_seen(params: Tree, o: Seen) -> Seen:
    return o._replace(features=_standardized(params, "o", o.features))


def of_batch(params: Tree, batch: Batch) -> Batch:
    return batch._replace(
        o=of_seen(params, batch.o),
        next_o=of_seen(params, batch.next_o),
        x=_standardized(params, "x", batch.x),
        next_x=_standardized(params, "x", batch.next_x),
    )


def _standardized(params: Tree, name: str, rows: Tree) -> Tree:
    if (known := statistics.get(params, OBSERVATIONS)) is None or rows is None:
        return rows
    return normalization.scale(known[name], rows - known[name]["mean"])
