"""From raw observations to features: preprocessing, and the choice of a torso for a space."""

from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete, Space

from agents import spaces
from agents.errors import InputError
from agents.networks.torsos import (
    MLP,
    ImageTorso,
    MultiInput,
    MultiInputWithTrunk,
    NatureCNN,
    SmallCNN,
    has_own_code,
    layer_fields,
)
from agents.settings import annotations
from replay_memory.records import Tree

Network = nn.Module
_NATURE_CNN_PIXELS = 36
_FEW_CHOICES = 4


def visible(space: Space[Any]) -> Space[Any]:
    """Returns the part of an observation space that networks see: all but the action mask."""
    if not spaces.has_mask(space):
        return space
    assert isinstance(space, Dict)
    return Dict({key: part for key, part in space.items() if key != spaces.MASK})


def choose_network(
    network: Network | None, space: Space[Any], default: Callable[[type[Any]], Any] = lambda c: c()
) -> Network:
    """Returns the network for a space: the bound one, completed if need be, or a default.

    `default` builds a torso of the given class, with an agent's own defaults.
    """
    sizes = [spaces.image_size(leaf) for leaf in spaces.leaves(visible(space))]
    smallest = min(filter(None, sizes), default=None)
    if smallest is None:
        if isinstance(network, ImageTorso | MultiInput):
            raise InputError(
                f"{type(network).__name__} needs images, but the observation space is {space}. "
                "Bind the network to @MLP(), or to None to have one chosen."
            )
        return network or default(MLP)
    cnn = NatureCNN if smallest >= _NATURE_CNN_PIXELS else SmallCNN
    if isinstance(network, MultiInput):
        return network.clone(image_network=network.image_network or default(cnn))
    if len(sizes) == 1 or not isinstance(network, MLP | ImageTorso | None):
        return network or default(cnn)
    trunk = network if isinstance(network, MLP) else default(MLP)
    image_network = network if isinstance(network, ImageTorso) else default(cnn)
    if has_own_code(trunk):
        return MultiInputWithTrunk(image_network=image_network, trunk=trunk, **layer_fields(trunk))
    return MultiInput(
        image_network=image_network,
        **{name: getattr(trunk, name) for name in annotations(MLP)},
    )


def preprocess(space: Space[Any], stack_size: int, observation: Tree) -> Tree:
    """Returns float32 leaves: images as [batch, height, width, channel], all else [batch, size].

    Choices become one-hot, bytes are divided by 255, and stacked frames join the last axis.
    """

    def convert(leaf: Any, x: jax.Array) -> jax.Array:
        x = x if stack_size > 1 else x[..., None]
        if isinstance(leaf, Discrete | MultiDiscrete):
            counts = np.ravel(leaf.n if isinstance(leaf, Discrete) else leaf.nvec)
            x = x.reshape(len(x), len(counts), -1) - np.ravel(leaf.start)[:, None]
            x = _one_hot(x.swapaxes(1, 2), counts)
        elif isinstance(leaf, Box) and leaf.dtype == np.uint8 and leaf.high.max() == 255:
            x = x / 255.0
        x = x.astype(jnp.float32)
        if spaces.image_size(leaf) is None:
            return x.reshape(len(x), -1)
        x = jnp.moveaxis(x, 1, 3) if spaces.is_channels_first(leaf) else x
        return x.reshape(*x.shape[:3], -1)

    inputs = spaces.map_leaves(convert, visible(space), observation)
    if spaces.has_mask(space) and len(inputs) == 1:
        return next(iter(inputs.values()))
    return inputs


def _one_hot(x: jax.Array, counts: Any) -> jax.Array:
    """Joins the codes of the choices on the last axis. A grid may have hundreds of them."""
    if len(counts) <= _FEW_CHOICES:
        return jnp.concatenate([nn.one_hot(x[..., i], n) for i, n in enumerate(counts)], -1)
    return x[..., np.repeat(np.arange(len(counts)), counts)] == np.hstack([*map(np.arange, counts)])
