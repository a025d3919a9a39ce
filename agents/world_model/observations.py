"""The world model's encoder and decoder, and its loss for each kind of observation."""

import dataclasses
import math
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from gymnasium.spaces import Box, Discrete, MultiBinary, MultiDiscrete

from agents import spaces
from agents.components.actions import ILLEGAL, ActionLayout
from agents.components.two_hot import symlog
from agents.networks.convolution import Conv
from agents.networks.dense import Dense
from agents.networks.observations import preprocess
from agents.world_model.layers import Activation, BlockDense, DoublingConv, Layers

_CHANNELS, _KERNEL_SIZE, _SMALLEST_MAP = (2, 3, 4, 4), 5, 3
_SMALLEST_PICTURE = 32


@dataclasses.dataclass(frozen=True)
class Leaf:
    """One array of the observation.

    A picture is read and predicted between 0 and 1, and any other Box as its symlog. Choices are
    one-hot.
    """

    space: Any = dataclasses.field(hash=False)
    stack_size: int

    @property
    def shape(self) -> tuple[int, ...]:
        """That of one target: [height, width, channel] or [size]."""
        shape: tuple[int, ...] = jax.eval_shape(
            lambda: self.target(spaces.zeros(self.space, 1, self.stack_size))
        ).shape[1:]
        return shape

    @property
    def is_image(self) -> bool:
        return spaces.image_size(self.space) is not None

    @property
    def is_picture(self) -> bool:
        """A small grid of bytes may hold codes, which would all but vanish when divided by 255."""
        is_large = (spaces.image_size(self.space) or 0) >= _SMALLEST_PICTURE
        return bool(is_large and self.space.dtype == np.uint8 and self.space.high.max() == 255)

    def target(self, x: jax.Array) -> jax.Array:
        if self.is_picture or not isinstance(self.space, Box):
            return jnp.asarray(preprocess(self.space, self.stack_size, x))
        return symlog(preprocess(Box(-np.inf, np.inf, self.space.shape), self.stack_size, x))

    def prediction(self, output: jax.Array) -> jax.Array:
        """Returns the mean of the target, given the decoder's output."""
        if isinstance(self.space, Discrete | MultiDiscrete):
            return jnp.exp(self._log_p(output))
        return nn.sigmoid(output) if self.is_picture or self._is_binary else output

    def loss(self, output: jax.Array, target: jax.Array) -> jax.Array:
        if isinstance(self.space, Box):
            losses = (self.prediction(output) - target) ** 2
        elif self._is_binary:
            losses = optax.sigmoid_binary_cross_entropy(output, target)
        else:
            losses = -target * self._log_p(output)
        return losses.reshape(len(losses), -1).sum(-1)

    @property
    def _is_binary(self) -> bool:
        return isinstance(self.space, MultiBinary)

    def _log_p(self, logits: jax.Array) -> jax.Array:
        layout = ActionLayout(MultiDiscrete(ActionLayout(self.space).branches * self.stack_size))
        return layout.flat(nn.log_softmax(layout.by_branch(logits, ILLEGAL)))


class ObservationEncoder(nn.Module):
    """The vectors pass through dense layers together, and each image through convolutions."""

    leaves: tuple[Leaf, ...]
    width: int
    num_layers: int
    channels: int

    @nn.compact
    def __call__(self, targets: list[jax.Array]) -> jax.Array:
        parts = []
        if vectors := [x for x in targets if x.ndim == 2]:
            layers = Layers(self.width, self.num_layers, name="vectors")
            parts.append(layers(jnp.concatenate(vectors, -1)))
        for index, (leaf, x) in enumerate(zip(self.leaves, targets, strict=False)):
            if leaf.is_image:
                centred = x - 0.5 if leaf.is_picture else x
                parts.append(_ImageEncoder(self.channels, name=f"image_{index}")(centred))
        return jnp.concatenate(parts, -1)


class ObservationDecoder(nn.Module):
    """Gives an output in the shape of each leaf's target."""

    leaves: tuple[Leaf, ...]
    width: int
    num_layers: int
    channels: int
    blocks: int

    @nn.compact
    def __call__(self, hidden: jax.Array, code: jax.Array) -> list[jax.Array]:
        if not all(leaf.is_image for leaf in self.leaves):
            layers = Layers(self.width, self.num_layers, name="vectors")
            x = layers(jnp.concatenate([hidden, code], -1))
        sizes = self.width, self.channels, self.blocks
        return [
            _ImageDecoder(leaf.shape, *sizes, name=f"image_{index}")(hidden, code)
            if leaf.is_image
            else Dense(leaf.shape[0], name=f"output_{index}")(x)
            for index, leaf in enumerate(self.leaves)
        ]


class _ImageEncoder(nn.Module):
    channels: int

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        for stage, factor in enumerate(_stages(x.shape[1:3])):
            x = Conv(factor * self.channels, _KERNEL_SIZE, name=f"conv_{stage}")(x)
            x = Activation(name=f"norm_{stage}")(_max_pool(x))
        return x.reshape(len(x), -1)


class _ImageDecoder(nn.Module):
    shape: tuple[int, ...]
    width: int
    channels: int
    blocks: int

    @nn.compact
    def __call__(self, hidden: jax.Array, code: jax.Array) -> jax.Array:
        *sides, colours = self.shape
        depths = [colours, *(factor * self.channels for factor in _stages(sides))]
        maps = [[-(-side // 2**stage) for side in sides] for stage in range(len(depths))]
        share = -(-depths[-1] // self.blocks)
        # Each block of the hidden state gives a share of the channels, at every pixel.
        blocks = BlockDense(math.prod(maps[-1]) * share * self.blocks, self.blocks, name="hidden")
        x = jnp.moveaxis(blocks(hidden).reshape(len(hidden), self.blocks, *maps[-1], share), 1, 3)
        x = x.reshape(*x.shape[:3], -1)[..., : depths[-1]]
        x += Layers(2 * self.width, outputs=x[0].size, name="code")(code).reshape(x.shape)
        for stage in reversed(range(len(depths) - 1)):
            x = Activation(name=f"norm_{stage}")(x)
            x = DoublingConv(depths[stage], name=f"conv_{stage}")(x)
            x = x[:, : maps[stage][0], : maps[stage][1]]
        return x


def _stages(sides: Any) -> tuple[int, ...]:
    """An image of under 48 pixels has fewer stages, each of which halves it."""
    return _CHANNELS[: max(int(np.log2(min(sides) / _SMALLEST_MAP)), 1)]


def _max_pool(x: jax.Array) -> jax.Array:
    _, height, width, channels = x.shape
    x = jnp.pad(x, [(0, 0), (0, height % 2), (0, width % 2), (0, 0)], constant_values=-jnp.inf)
    return x.reshape(len(x), -1, 2, x.shape[2] // 2, 2, channels).max((2, 4))
