"""The ways in which an `Encoder` standardises observations by their running statistics."""

import abc
import dataclasses
from typing import Any

import jax
import numpy as np
from gymnasium.spaces import Box, Space

from agents import spaces
from agents.networks.observations import preprocess
from agents.settings import Positive, Settings
from replay_memory.devices import joined_steps
from replay_memory.moments import (
    DEFAULT_CLIP,
    Moments,
    add_recent,
    add_samples,
    merge,
    no_moments,
    scale,
)
from replay_memory.records import Tree

_LEAST_DEVIATION = 0.02


class Normalizer(Settings, abc.ABC):
    @abc.abstractmethod
    def init(self, space: Space[Any], stack_size: int) -> Tree:
        """Returns the statistics of no observations."""

    @abc.abstractmethod
    def add(self, space: Space[Any], stack_size: int, statistics: Tree, rollout: Tree) -> Tree:
        """Takes in a rollout's [time, env] observations."""

    @abc.abstractmethod
    def inputs(self, space: Space[Any], stack_size: int, statistics: Tree, batch: Tree) -> Tree:
        """Returns what `preprocess` does, standardised."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class VectorNormalizer(Normalizer):
    """Standardises vectors by all samples so far, and clips them. Images and choices pass."""

    clip: Positive = DEFAULT_CLIP

    def init(self, space: Space[Any], stack_size: int) -> Tree:
        stack = (stack_size,) if stack_size > 1 else ()

        def of_leaf(leaf: Any) -> Moments:
            return no_moments((*leaf.shape, *stack)) if _is_vector(leaf) else {}

        return spaces.map_leaves(of_leaf, space)

    def add(self, space: Space[Any], stack_size: int, statistics: Tree, rollout: Tree) -> Tree:
        def of_leaf(leaf: Any, moments: Moments, x: jax.Array) -> Moments:
            return add_samples(moments, joined_steps(x)) if moments else moments

        return spaces.map_leaves(of_leaf, space, statistics, rollout)

    def merge(self, space: Space[Any], stack_size: int, statistics: Tree, measured: Tree) -> Tree:
        """Takes in a ring's moments, which are of single frames at the `vector_positions`."""
        unread = iter(measured)

        def of_leaf(leaf: Any, moments: Moments) -> Moments:
            if not moments:
                return moments
            own = next(unread)
            if stack_size > 1:
                own = own | {name: own[name][..., None] for name in ("mean", "variance")}
            return merge(moments, own)

        return spaces.map_leaves(of_leaf, space, statistics)

    def inputs(self, space: Space[Any], stack_size: int, statistics: Tree, batch: Tree) -> Tree:
        return preprocess(space, stack_size, self.normalize(space, statistics, batch))

    def normalize(self, space: Space[Any], statistics: Tree, observation: Tree) -> Tree:
        """Returns observations of the same form, with any leading axes."""

        def of_leaf(leaf: Any, moments: Moments, x: jax.Array) -> jax.Array:
            return scale(moments, x - moments["mean"], self.clip) if moments else x

        result = spaces.map_leaves(of_leaf, space, statistics, observation)
        if spaces.has_mask(space):
            result[spaces.MASK] = observation[spaces.MASK]
        return result


@dataclasses.dataclass(frozen=True, kw_only=True)
class RecentNormalizer(Normalizer):
    """Standardises every input, pixels too, by its recent samples.

    It does not clip, which would lose a pixel's shade. A floor on the deviation bounds the gain.
    """

    def init(self, space: Space[Any], stack_size: int) -> Tree:
        inputs = preprocess(space, stack_size, spaces.zeros(space, 1, stack_size))
        return jax.tree.map(lambda x: no_moments(x.shape[1:]), inputs)

    def add(self, space: Space[Any], stack_size: int, statistics: Tree, rollout: Tree) -> Tree:
        # Neighbouring steps are alike, and on images, reading them all takes a quarter of the time.
        stride = max(1, spaces.batch_size(rollout) // 16)
        seen = joined_steps(jax.tree.map(lambda x: x[::stride], rollout))

        def of_leaf(x: jax.Array, moments: Moments) -> Moments:
            return add_recent(moments, x, stride)

        return jax.tree.map(of_leaf, preprocess(space, stack_size, seen), statistics)

    def inputs(self, space: Space[Any], stack_size: int, statistics: Tree, batch: Tree) -> Tree:
        def of_leaf(x: jax.Array, moments: Moments) -> jax.Array:
            return (x - moments["mean"]) * jax.lax.rsqrt(moments["variance"] + _LEAST_DEVIATION**2)

        return jax.tree.map(of_leaf, preprocess(space, stack_size, batch), statistics)


def vector_positions(space: Space[Any]) -> tuple[int, ...]:
    """Returns where the leaves that a `VectorNormalizer` standardises lie among all the leaves."""
    return tuple(index for index, leaf in enumerate(spaces.leaves(space)) if _is_vector(leaf))


def _is_vector(leaf: Any) -> bool:
    return isinstance(leaf, Box) and leaf.dtype != np.uint8 and spaces.image_size(leaf) is None
