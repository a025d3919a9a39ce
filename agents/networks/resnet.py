"""AlphaZero's residual tower, and the heads that read it."""

from typing import Annotated

import flax.linen as nn
import jax

from agents.networks.convolution import Conv
from agents.networks.dense import Dense
from agents.networks.flags import is_training
from agents.networks.torsos import ImageTorso, configurable_network, side_by_side
from agents.settings import Limit, Natural, Size
from replay_memory.records import Tree


def _batch_norm(module: nn.Module, name: str) -> nn.BatchNorm:
    return nn.BatchNorm(use_running_average=not is_training(module), momentum=0.9, name=name)


@configurable_network
class ResNet(ImageTorso, kw_only=True):
    """A 3x3 convolution and `num_blocks` residual blocks, which keep a board's size.

    Each block is, twice: batch normalisation, the activation and a 3x3 convolution.
    """

    channels: Size = 128
    num_blocks: Annotated[Natural, Limit(100)] = 6
    features_dim: Size | None = None

    def encode(self, inputs: Tree) -> jax.Array:
        def convolve(x: jax.Array, name: str) -> jax.Array:
            return Conv(self.channels, 3, kernel_init=self.kernel_init, name=name)(x)

        (x,) = jax.tree.leaves(inputs)
        x = convolve(x, "conv")
        for block in range(self.num_blocks):
            change = x
            for name in (f"block_{block}_0", f"block_{block}_1"):
                change = convolve(self.activate(_batch_norm(self, f"{name}_norm")(change)), name)
            x += change
        return super().encode(self.activate(_batch_norm(self, "norm")(x)))


class BoardHead(nn.Module, kw_only=True):
    """Is linear on a vector. A map first passes a 1x1 convolution, and any `hidden_size` units."""

    num_outputs: int
    channels: int
    hidden_size: int = 0

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        if x.ndim == 4:
            x = Dense(self.channels, name="conv")(x)
            x = side_by_side(nn.relu(_batch_norm(self, "norm")(x)))
            x = nn.relu(Dense(self.hidden_size, name="hidden")(x)) if self.hidden_size else x
        return Dense(self.num_outputs, name="output")(side_by_side(x))
