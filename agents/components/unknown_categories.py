"""Finds observed choices that their Discrete or MultiDiscrete space does not have.

Networks read a choice one-hot, so they see nothing of such a value.
"""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from gymnasium.spaces import Discrete, MultiDiscrete, Space

from agents import spaces
from agents.errors import notice
from replay_memory.records import Tree


class UnknownCategories:
    """Gives one notice, for the first such value."""

    def __init__(self, space: Space[Any]) -> None:
        leaves = enumerate(spaces.named_leaves("observation", space).items())
        self._watched = [
            (position, name, leaf)
            for position, (name, leaf) in leaves
            if isinstance(leaf, Discrete | MultiDiscrete)
        ]
        self._has_told = False

    def __len__(self) -> int:
        return len(self._watched)

    def find(self, observations: Tree) -> list[Any]:
        """Returns a [batch] array for each watched leaf: an unknown choice, or NaN."""
        leaves = jax.tree.leaves(observations)
        return [_unknown(leaf, leaves[position]) for position, _, leaf in self._watched]

    def tell(self, results: Sequence[Any]) -> None:
        """`results` are those of `find`, in any shape."""
        if self._has_told or not results:
            return
        found = np.stack(results, -1)
        if not len(places := np.argwhere(~np.isnan(found))):
            return
        self._has_told = True
        value, (_, name, leaf) = found[tuple(places[0])], self._watched[places[0][-1]]
        notice(
            f"the {name} has the value {value:.0f}, which is outside its space, {leaf}. The "
            "network sees all such values as the same zeros. Widen the space, or set its `start`."
        )

    def check(self, batches: Sequence[Tree]) -> None:
        """Looks through batches of observations on the host."""
        if self._watched and batches and not self._has_told:
            columns = list(zip(*map(jax.tree.leaves, batches), strict=True))
            found = [_unknown(leaf, np.concatenate(columns[i])) for i, _, leaf in self._watched]
            self.tell(found)


def _unknown(leaf: Any, values: Any) -> Any:
    """Takes a NumPy or a JAX array."""
    xp, count = values.__array_namespace__(), leaf.n if isinstance(leaf, Discrete) else leaf.nvec
    is_unknown = (values < leaf.start) | (values >= leaf.start + count)
    largest = xp.where(is_unknown, values, -np.inf).reshape(len(values), -1).max(-1)
    return xp.where(largest > -np.inf, largest, np.nan)
