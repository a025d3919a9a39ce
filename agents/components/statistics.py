"""The one part of an agent's parameters that no gradient trains, such as running means.

It lies under the key "statistics". Optimizers skip it, and policy files hold it.
"""

from replay_memory.records import Tree

STATISTICS = "statistics"
OBSERVATIONS, RETURNS = "observations", "returns"
# What Flax modules keep, such as BatchNorm's means. It is laid out as the weights are.
BATCH_STATS = "batch_stats"
# A copy of the target network, in an agent that acts with it.
TARGET = "target"


def weights_of(params: Tree) -> Tree:
    """Returns the parameters without the statistics."""
    if not (isinstance(params, dict) and STATISTICS in params):
        return params
    return {name: part for name, part in params.items() if name != STATISTICS}


def with_weights(params: Tree, weights: Tree) -> Tree:
    """Returns the statistics of `params` with other weights."""
    return weights if weights_of(params) is params else {**params, **weights}


def get(params: Tree, name: str) -> Tree:
    """Returns one of the statistics, or None if there is no such one."""
    return params.get(STATISTICS, {}).get(name) if isinstance(params, dict) else None


def part_of(params: Tree) -> Tree:
    """Returns a dict of the statistics alone, which is empty if there are none."""
    return {STATISTICS: params[STATISTICS]} if STATISTICS in params else {}


def put(params: Tree, name: str, value: Tree) -> Tree:
    return {**params, STATISTICS: {**params.get(STATISTICS, {}), name: value}}


def without(params: Tree, name: str) -> Tree:
    if get(params, name) is None:
        return params
    others = {own: part for own, part in params[STATISTICS].items() if own != name}
    return {**weights_of(params), **({STATISTICS: others} if others else {})}


def add(params: Tree, name: str, network: Tree) -> Tree:
    """Returns the parameters with one more network's, whose batch statistics join the others."""
    params = {**params, name: weights_of(network)}
    if (kept := get(network, BATCH_STATS)) is None:
        return params
    return put(params, BATCH_STATS, {**(get(params, BATCH_STATS) or {}), name: kept})


def gather(networks: dict[str, Tree]) -> Tree:
    params: Tree = {}
    for name, network in networks.items():
        params = add(params, name, network)
    return params


def renamed(params: Tree, **names: str) -> Tree:
    """Returns some networks with the statistics. Each keyword is the new name of one."""

    def pick(tree: Tree) -> Tree:
        return {new: tree[old] for new, old in names.items() if old in tree}

    result = {**pick(params), **part_of(params)}
    kept = get(params, BATCH_STATS)
    return put(result, BATCH_STATS, pick(kept)) if kept else result
