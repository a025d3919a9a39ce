"""Finds observed choices that their Discrete or MultiDiscrete space does not have.

Networks read a choice one-hot, so they see nothing of such a value.
"""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from gymnasium.spaces import Discrete, MultiDiscrete, Space
from numpy.typing import NDArray

from agents import spaces
from agents.errors import InputError
from replay_memory.records import Tree


class UnknownCategories:
    """Refuses the first such value."""

    def __init__(self, space: Space[Any]) -> None:
        leaves = enumerate(spaces.named_leaves("observation", space).items())
        self._watched = [
            (position, name, leaf)
            for position, (name, leaf) in leaves
            if isinstance(leaf, Discrete | MultiDiscrete)
        ]

    def __len__(self) -> int:
        return len(self._watched)

    def find(self, observations: Tree) -> list[Any]:
        """Returns a [batch] array for each watched leaf: an unknown choice, or NaN."""
        leaves = jax.tree.leaves(observations)
        return [_unknown(leaf, leaves[position]) for position, _, leaf in self._watched]

    def refuse(self, results: Sequence[Any]) -> None:
        """`results` are those of `find`, in any shape."""
        if problem := self._explain(results):
            raise InputError(problem)

    def check(self, batches: Sequence[Tree]) -> None:
        if problem := self.explain(batches):
            raise InputError(problem)

    def explain(self, batches: Sequence[Tree]) -> str | None:
        """Looks through batches of observations on the host."""
        if not (self._watched and batches):
            return None
        columns = list(zip(*map(jax.tree.leaves, batches), strict=True))
        return self._explain(
            [_unknown(leaf, np.concatenate(columns[i])) for i, _, leaf in self._watched]
        )

    def _explain(self, results: Sequence[Any]) -> str | None:
        for found, (_, name, leaf) in zip(map(np.ravel, results), self._watched, strict=False):
            if len(values := found[~np.isnan(found)]):
                return (
                    f"The {name} has the value {values[0]:.0f}, which is outside its space, "
                    f"{leaf}. A network would see nothing of it. Widen it, or set its `start`."
                )
        return None


def blank(leaf: Any) -> NDArray[Any]:
    """Returns what stands for a part that nobody observes: zeros, or a choice that exists."""
    return np.full(leaf.shape, getattr(leaf, "start", 0), spaces.dtype_of(leaf))


def _unknown(leaf: Any, values: Any) -> Any:
    """Takes a NumPy or a JAX array."""
    xp, count = values.__array_namespace__(), leaf.n if isinstance(leaf, Discrete) else leaf.nvec
    is_unknown = (values < leaf.start) | (values >= leaf.start + count)
    largest = xp.where(is_unknown, values, -np.inf).reshape(len(values), -1).max(-1)
    return xp.where(largest > -np.inf, largest, np.nan)
