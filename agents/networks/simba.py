"""The residual network of Lee et al. 2025, "SimBa: Simplicity Bias for Scaling Up Parameters"."""

from typing import Annotated, ClassVar

import flax.linen as nn
import jax

from agents.networks.dense import Dense
from agents.networks.torsos import Initializer, VectorTorso, configurable_network
from agents.settings import Limit, Natural, Size
from replay_memory.records import Tree


@configurable_network
class SimBa(VectorTorso, kw_only=True):
    """A linear layer to `width`, then `num_blocks` blocks, then a layer normalisation.

        block(x) = x + W2 relu(W1 layer_norm(x)),  where W1 has 4 * width outputs

    It is meant for standardised inputs, so set the agent's `normalize_observations`.
    """

    width: Size = 128
    num_blocks: Annotated[Natural, Limit(100)] = 1
    initializer: Initializer = "he_normal"

    output_gain: ClassVar[float] = 1.0

    @property
    def dense_sizes(self) -> tuple[int, ...]:
        return ()

    def encode(self, inputs: Tree) -> jax.Array:
        orthogonal = nn.initializers.orthogonal()
        x = Dense(self.width, kernel_init=orthogonal, name="input")(super().encode(inputs))
        for block in range(self.num_blocks):
            widen = Dense(4 * self.width, kernel_init=self.kernel_init, name=f"block_{block}_0")
            narrow = Dense(self.width, kernel_init=self.kernel_init, name=f"block_{block}_1")
            x += narrow(self.activate(widen(nn.LayerNorm()(x))))
        return nn.LayerNorm()(x)
