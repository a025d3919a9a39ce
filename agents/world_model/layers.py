"""The layers that DreamerV3 is built from."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from agents.networks.convolution import convolve
from agents.networks.dense import Dense, product


class Activation(nn.Module):
    """RMSNorm with a learnt scale, and then SiLU."""

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        return _activate(x, self.param("scale", nn.initializers.ones, x.shape[-1:]))


# Computing it again for the gradient takes less time than storing its steps.
@functools.partial(jax.checkpoint, prevent_cse=False)
def _activate(x: jax.Array, scale: jax.Array) -> jax.Array:
    return nn.silu(x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-4) * scale)


class Layers(nn.Module):
    """`count` hidden layers and, if there are `outputs`, a linear one.

    `output_scale` multiplies that one's first weights.
    """

    width: int
    count: int = 1
    outputs: int | None = None
    output_scale: float = 1.0

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        for index in range(self.count):
            x = Activation(name=f"norm_{index}")(Dense(self.width, name=f"dense_{index}")(x))
        if self.outputs is None:
            return x
        return Dense(self.outputs, kernel_init=_normal(self.output_scale**2), name="output")(x)


class BlockDense(nn.Module):
    """Each block of the outputs reads its own block of the inputs. The fan-in counts all blocks."""

    features: int
    blocks: int
    variance: float = 1.0

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        shape = self.blocks, x.shape[-1] // self.blocks, self.features // self.blocks
        kernel = self.param("kernel", _normal(self.variance), shape)
        y = jax.vmap(product, (1, 0), 1)(x.reshape(len(x), self.blocks, -1), kernel)
        return y.reshape(len(x), -1) + self.param("bias", nn.initializers.zeros, (self.features,))


class DoublingConv(nn.Module):
    """Repeats each pixel 2 x 2, and then convolves 5 x 5.

    That equals a 3 x 3 convolution of the small map with four outputs for each of its pixels, which
    takes a third of the work and a quarter of the memory.
    """

    features: int

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        size, height, width, channels = x.shape
        kernel = self.param("kernel", _normal(1.0), (5, 5, channels, self.features))
        bias = self.param("bias", nn.initializers.zeros, (self.features,))
        # [output's parity, tap, small tap]: whether the two taps read the same pixel.
        same = np.eye(3, dtype=np.float32)[(np.arange(2)[:, None] + np.arange(5)) // 2]
        small = jnp.einsum("ayu,bxv,yxio->uviabo", same, same, kernel, precision="highest")
        y = convolve(x, small.reshape(3, 3, channels, -1)) + jnp.tile(bias, 4)
        y = y.reshape(size, height, width, 2, -1).swapaxes(2, 3)
        return y.reshape(size, 2 * height, 2 * width, -1)


class Core(nn.Module):
    """The recurrent step: a GRU whose matrices are block-diagonal."""

    width: int
    blocks: int

    @nn.compact
    def __call__(self, hidden: jax.Array, code: jax.Array, action: jax.Array) -> jax.Array:
        inputs, size = {"hidden": hidden, "code": code, "action": action}, hidden.shape[-1]
        shared = jnp.concatenate([Layers(self.width, name=n)(x) for n, x in inputs.items()], -1)
        # Every block reads all of `shared`, so that part of the layer is one plain product.
        fan_in = size + self.blocks * shared.shape[-1]
        x = BlockDense(size, self.blocks, size / fan_in, name="own")(hidden)
        x += Dense(size, False, _normal(shared.shape[-1] / fan_in), name="shared")(shared)
        x = Activation(name="norm")(x)
        reset, candidate, update = (
            BlockDense(size, self.blocks, name=gate)(x) for gate in ("reset", "candidate", "update")
        )
        return _gate(hidden, reset, candidate, update)


@functools.partial(jax.checkpoint, prevent_cse=False)
def _gate(
    hidden: jax.Array, reset: jax.Array, candidate: jax.Array, update: jax.Array
) -> jax.Array:
    update = nn.sigmoid(update - 1)
    return update * jnp.tanh(nn.sigmoid(reset) * candidate) + (1 - update) * hidden


def _normal(variance: float) -> nn.initializers.Initializer:
    return nn.initializers.variance_scaling(variance, "fan_in", "truncated_normal")
