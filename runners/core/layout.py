"""Lays a tree of arrays out as one, since a call or a message costs time for each that it has."""

import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np

from replay_memory.records import Tree

WORD = np.dtype(np.uint32)


class Layout:
    """Each leaf of a tree like `template` takes whole 32-bit words, `size` in all."""

    def __init__(self, template: Tree) -> None:
        leaves, self._structure = jax.tree.flatten(template)
        self._forms = [(leaf.shape, np.dtype(leaf.dtype)) for leaf in leaves]
        sizes = (math.prod(shape) * dtype.itemsize for shape, dtype in self._forms)
        ends = [0, *itertools.accumulate(-(-size // WORD.itemsize) for size in sizes)]
        self._places = list(itertools.starmap(slice, itertools.pairwise(ends)))
        self.size = ends[-1]

    def unpack(self, words: Tree) -> Tree:
        """For NumPy's words the leaves are views, so writing to one writes to the words."""
        leaves = [
            words[place].view(dtype)[: math.prod(shape)].reshape(shape)
            for place, (shape, dtype) in zip(self._places, self._forms, strict=True)
        ]
        return jax.tree.unflatten(self._structure, leaves)

    def pack(self, tree: Tree) -> jax.Array:
        def as_words(leaf: jax.Array) -> jax.Array:
            in_a_word = max(WORD.itemsize // leaf.dtype.itemsize, 1)
            return jnp.pad(leaf.ravel(), (0, -leaf.size % in_a_word)).view(WORD)

        return jnp.concatenate([as_words(leaf) for leaf in jax.tree.leaves(tree)])

    def allocate(self) -> tuple[Tree, Tree]:
        """Returns zeroed words on the host, and their views."""
        words = np.zeros(self.size, WORD)
        return words, self.unpack(words)


def copy_into(views: Tree, tree: Tree) -> None:
    for view, leaf in zip(jax.tree.leaves(views), jax.tree.leaves(tree), strict=True):
        view[...] = leaf
