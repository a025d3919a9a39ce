"""A convolution whose gradient stays fast inside a compiled loop on a CPU.

XLA's own gradient is about ten times slower inside `scan` or `while` than outside. Here strides are
folded into channels, so the input gradient is a plain convolution, and the kernel gradient is one
matrix product for each kernel position.
"""

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import lax

from agents.errors import InputError


class Conv(nn.Module):
    """A square convolution over [batch, height, width, channel], with `nn.Conv`'s parameters."""

    features: int
    kernel_size: int
    stride: int = 1
    padding: str = "SAME"
    kernel_init: nn.initializers.Initializer = nn.initializers.lecun_normal()

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        if self.padding == "VALID" and min(x.shape[1:3]) < self.kernel_size:
            raise InputError(
                "The images are too small for this network's convolutions. Bind the network's "
                "padding to 'SAME', or use @SmallCNN() or @MLP()."
            )
        shape = (self.kernel_size, self.kernel_size, x.shape[-1], self.features)
        kernel = self.param("kernel", self.kernel_init, shape)
        bias = self.param("bias", nn.initializers.zeros, (self.features,))
        convolve = folded_convolution if jax.default_backend() == "cpu" else plain_convolution
        return convolve(x, kernel, self.stride, self.padding) + bias


def plain_convolution(x: jax.Array, kernel: jax.Array, stride: int, padding: str) -> jax.Array:
    layout = ("NHWC", "HWIO", "NHWC")
    return lax.conv_general_dilated(x, kernel, (stride, stride), padding, dimension_numbers=layout)


def folded_convolution(x: jax.Array, kernel: jax.Array, stride: int, padding: str) -> jax.Array:
    """Equals `plain_convolution`."""
    size = kernel.shape[0]
    extra = -size % stride
    pads = lax.padtype_to_pads(x.shape[1:3], (size, size), (stride, stride), padding)
    # The far edges are padded or cropped to the last pixel that the widened kernel reads.
    edges = [
        (low, high + extra - (length + low + high - size) % stride, 0)
        for length, (low, high) in zip(x.shape[1:3], pads, strict=True)
    ]
    x = lax.pad(x, jnp.zeros((), x.dtype), [(0, 0, 0), *edges, (0, 0, 0)])
    kernel = jnp.pad(kernel, [(0, extra), (0, extra), (0, 0), (0, 0)])
    kernel = jnp.moveaxis(_fold(jnp.moveaxis(kernel, -1, 0), stride), 0, -1)
    return _unit_convolution(_fold(x, stride), kernel)


def _fold(x: jax.Array, stride: int) -> jax.Array:
    batch, height, width, _ = x.shape
    blocks = x.reshape(batch, height // stride, stride, width // stride, -1).swapaxes(2, 3)
    return blocks.reshape(batch, height // stride, width // stride, -1)


@jax.custom_vjp
def _unit_convolution(x: jax.Array, kernel: jax.Array) -> jax.Array:
    return plain_convolution(x, kernel, 1, "VALID")


def _backward(inputs: tuple[jax.Array, jax.Array], dy: jax.Array) -> tuple[jax.Array, jax.Array]:
    x, kernel = inputs
    size, (_, height, width, features) = kernel.shape[0], dy.shape
    padded = jnp.pad(dy, [(0, 0), (size - 1, size - 1), (size - 1, size - 1), (0, 0)])
    dx = _unit_convolution(padded, kernel[::-1, ::-1].swapaxes(2, 3))
    products = [
        x[:, i : i + height, j : j + width].reshape(-1, x.shape[-1]).T @ dy.reshape(-1, features)
        for i in range(size)
        for j in range(size)
    ]
    return dx, jnp.stack(products).reshape(kernel.shape)


_unit_convolution.defvjp(lambda x, kernel: (_unit_convolution(x, kernel), (x, kernel)), _backward)
