"""Hands many small arrays to compiled code as one, since each costs as much as a small layer."""

import math

import jax
import jax.numpy as jnp
import numpy as np

from replay_memory.records import Tree


class Packing:
    """Joins the flags and 32-bit leaves of trees like `template`. Other leaves pass as they are."""

    def __init__(self, template: Tree) -> None:
        self._leaves, self._structure = jax.tree.flatten(template)
        self._words = [_word(leaf.dtype) for leaf in self._leaves]
        pairs = zip(self._leaves, self._words, strict=True)
        self.size = sum(math.prod(leaf.shape) for leaf, word in pairs if word is not None)
        self.joins_all = all(word is not None for word in self._words)

    def pack(self, tree: Tree) -> Tree:
        joined, others = [], []
        for leaf, word in zip(jax.tree.leaves(tree), self._words, strict=True):
            if word is None:
                others.append(leaf)
            else:
                joined.append(np.asarray(leaf, word).tobytes())
        return np.frombuffer(b"".join(joined), np.uint32), others

    def join(self, tree: Tree) -> jax.Array:
        """Is `pack` in compiled code, for a tree whose leaves are all joined."""
        pairs = zip(jax.tree.leaves(tree), self._words, strict=True)
        return jnp.concatenate([leaf.astype(word).view(np.uint32).ravel() for leaf, word in pairs])

    def unpack(self, packed: Tree) -> Tree:
        joined, others, leaves, end = packed[0], iter(packed[1]), [], 0
        for like, word in zip(self._leaves, self._words, strict=True):
            if word is None:
                leaves.append(next(others))
            else:
                start, end = end, end + math.prod(like.shape)
                leaves.append(joined[start:end].view(word).astype(like.dtype).reshape(like.shape))
        return jax.tree.unflatten(self._structure, leaves)


def _word(dtype: np.dtype[np.generic]) -> np.dtype[np.generic] | None:
    if dtype == np.bool_:
        return np.dtype(np.uint32)
    return dtype if dtype.itemsize == 4 else None
