"""The residual networks of Lee et al. 2025: SimBa, and SimbaV2 on the hypersphere."""

from typing import Annotated, ClassVar

import flax.linen as nn
import jax
import jax.numpy as jnp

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


def unit(x: jax.Array, axis: int = -1) -> jax.Array:
    return x * jax.lax.rsqrt(jnp.maximum(jnp.square(x).sum(axis, keepdims=True), 1e-16))


def _linear(size: int, name: str) -> Dense:
    return Dense(size, use_bias=False, kernel_init=nn.initializers.orthogonal(), name=name)


class Scaler(nn.Module):
    """Multiplies by a learnt vector that starts at `first`, and is stored as if at `stored`."""

    first: float
    stored: float

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        scale = self.param("scale", nn.initializers.constant(self.stored), x.shape[-1:])
        return x * (scale * (self.first / self.stored))


@configurable_network
class SimBaV2(VectorTorso, kw_only=True):
    """Keeps its features at length 1. Each S is a learnt vector of scales.

        h = unit(S W unit([x, 3]))
        h = unit(h + S (unit(W2 (relu(S W1 h) + 1e-8)) - h)),  for each of `num_blocks`

    W1 has 4 * `width` outputs. `SimbaV2Agent` also keeps each unit's weights at length 1.
    """

    width: Size = 128
    num_blocks: Annotated[Natural, Limit(100)] = 1

    @property
    def dense_sizes(self) -> tuple[int, ...]:
        return ()

    def encode(self, inputs: Tree) -> jax.Array:
        x, width = super().encode(inputs), self.width
        outer, inner = (2 / width) ** 0.5, (2 / (4 * width)) ** 0.5
        x = unit(jnp.concatenate([x, jnp.full((len(x), 1), 3.0)], -1))
        h = unit(Scaler(outer, outer, name="input_scale")(_linear(width, "input")(x)))
        for name in (f"block_{block}" for block in range(self.num_blocks)):
            u = Scaler(inner, inner, name=f"{name}_scale")(_linear(4 * width, f"{name}_0")(h))
            u = unit(_linear(width, f"{name}_1")(nn.relu(u) + 1e-8))
            share = Scaler(1 / (self.num_blocks + 1), width**-0.5, name=f"{name}_share")
            h = unit(h + share(u - h))
        return h


class SimBaV2Head(nn.Module):
    """W2 S W1 h + b, with a square W1, for each of `parts` equal shares of the `size` outputs."""

    size: int
    parts: int = 1

    @nn.compact
    def __call__(self, h: jax.Array) -> jax.Array:
        def part(index: int) -> jax.Array:
            x = Scaler(1.0, 1.0, name=f"scale_{index}")(_linear(h.shape[-1], f"hidden_{index}")(h))
            init = nn.initializers.orthogonal()
            return Dense(self.size // self.parts, kernel_init=init, name=f"output_{index}")(x)

        return jnp.concatenate([part(index) for index in range(self.parts)], -1)
