"""The residual torso of Espeholt et al. 2018, with the two additions of Clark et al. 2025."""

from typing import Annotated

import flax.linen as nn
import jax
import numpy as np

from agents.networks.convolution import Conv
from agents.networks.torsos import ImageTorso, configurable_network
from agents.settings import Count, Limit, Size, Widths
from replay_memory.records import Tree


@configurable_network
class ImpalaCNN(ImageTorso, kw_only=True):
    """For each of `channels`: a convolution, a max-pool that halves the image, and two blocks.

    `spectral_norm` applies to the blocks' convolutions. `pooled_size` adds a last max-pool to that
    many pixels a side.
    """

    channels: Annotated[Widths, Limit(16)] = (16, 32, 32)
    spectral_norm: bool = False
    pooled_size: Annotated[Count, Limit(1_024)] | None = None
    features_dim: Size | None = 256

    def encode(self, inputs: Tree) -> jax.Array:
        (x,) = jax.tree.leaves(inputs)
        for stage, channels in enumerate(self.channels):
            x = Conv(channels, 3, kernel_init=self.kernel_init, name=f"stage_{stage}")(x)
            x = nn.max_pool(x, window_shape=(3, 3), strides=(2, 2), padding=((1, 1), (1, 1)))
            for block in range(2):
                change = x
                for layer in range(2):
                    change = Conv(
                        channels,
                        3,
                        kernel_init=self.kernel_init,
                        spectral_norm=self.spectral_norm,
                        name=f"stage_{stage}_block_{block}_{layer}",
                    )(self.activate(change))
                x += change
        if self.pooled_size is not None:
            x = adaptive_max_pool(x, self.pooled_size)
        return super().encode(self.activate(x))


def adaptive_max_pool(x: jax.Array, size: int) -> jax.Array:
    """Pools [batch, height, width, channel] to `size` a side, by windows that may overlap."""
    for axis in (1, 2):
        edges = np.arange(size + 1) * x.shape[axis]
        first, last = edges[:-1] // size, (edges[1:] - 1) // size
        index = np.minimum(first[:, None] + np.arange((last - first).max() + 1), last[:, None])
        x = x.take(index, axis).max(axis + 1)
    return x
