"""The one part of an agent's parameters that no gradient trains, such as running means.

It lies under the key "statistics". Optimizers skip it, and policy files hold it.
"""

from replay_memory.records import Tree

STATISTICS = "statistics"
OBSERVATIONS, RETURNS = "observations", "returns"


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
    return params.get(STATISTICS, {}).get(name)


def put(params: Tree, name: str, value: Tree) -> Tree:
    return {**params, STATISTICS: {**params.get(STATISTICS, {}), name: value}}
