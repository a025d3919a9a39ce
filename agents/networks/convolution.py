"""A convolution whose gradient stays fast inside a compiled loop on a CPU.

XLA has a fast CPU kernel for one layout. Outside `scan`, `while` and `cond` it moves a gradient's
convolutions into that layout; inside, it does not, and they are ten times slower. Here both
gradients are written in that layout to begin with.
"""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import lax

from agents.components import precision
from agents.errors import InputError
from replay_memory.records import Tree

_LAYOUT = ("NHWC", "HWIO", "NHWC")


class Conv(nn.Module):
    """A square convolution over [batch, height, width, channel], with `nn.Conv`'s parameters."""

    features: int
    kernel_size: int
    stride: int = 1
    padding: str = "SAME"
    kernel_init: nn.initializers.Initializer = nn.initializers.lecun_normal()
    spectral_norm: bool = False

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
        if self.spectral_norm:
            kernel /= top_singular_value(kernel.reshape(-1, self.features))
        return convolve(x, kernel, self.stride, self.padding) + bias


def convolve(x: jax.Array, kernel: jax.Array, stride: int = 1, padding: str = "SAME") -> jax.Array:
    """Equals `plain_convolution`, in the agent's `compute_dtype`."""
    function = cpu_convolution if jax.default_backend() == "cpu" else plain_convolution
    # Under `jax_enable_x64` the kernel has 64 bits, and a convolution promotes nothing.
    dtype = jnp.bfloat16 if precision.is_bfloat16() else jnp.result_type(x, kernel)
    return function(x.astype(dtype), kernel.astype(dtype), stride, padding)


def top_singular_value(matrix: jax.Array) -> jax.Array:
    """Spectral normalisation's divisor (Miyato et al. 2018), with no vector kept between calls.

    Squaring the Gram matrix eight times makes 256 power iterations from every direction at once.
    """
    gram = matrix.T @ matrix
    projection = lax.stop_gradient(gram)
    for _ in range(8):
        projection /= jnp.trace(projection)
        projection @= projection
    return jnp.sqrt(jnp.vdot(gram, projection) / jnp.trace(projection))


def plain_convolution(x: jax.Array, kernel: jax.Array, stride: int, padding: Tree) -> jax.Array:
    return lax.conv_general_dilated(x, kernel, (stride, stride), padding, dimension_numbers=_LAYOUT)


@functools.partial(jax.custom_vjp, nondiff_argnums=(2, 3))
def cpu_convolution(x: jax.Array, kernel: jax.Array, stride: int, padding: str) -> jax.Array:
    """Equals `plain_convolution`."""
    return plain_convolution(x, kernel, stride, padding)


def _forward(x: jax.Array, kernel: jax.Array, stride: int, padding: str) -> Tree:
    return cpu_convolution(x, kernel, stride, padding), (x, kernel)


def _backward(stride: int, padding: str, inputs: Tree, dy: jax.Array) -> Tree:
    x, kernel = inputs
    size, sides = kernel.shape[0], x.shape[1:3]
    pads = lax.padtype_to_pads(sides, (size, size), (stride, stride), padding)
    # The kernel's gradient slides `dy` over `x`, with the batch in the place of the channels.
    read = [
        (low, (steps - 1) * stride + size - side - low)
        for (low, _), steps, side in zip(pads, dy.shape[1:3], sides, strict=True)
    ]
    d_kernel = lax.conv_general_dilated(
        x.swapaxes(0, 3), jnp.moveaxis(dy, 0, 2), (1, 1), read, None, (stride, stride), _LAYOUT
    )
    padded_dx = _input_gradient(dy, kernel, stride)
    crops = [
        (-low, side + low - length, 0)
        for (low, _), length, side in zip(pads, padded_dx.shape[1:3], sides, strict=True)
    ]
    dx = lax.pad(padded_dx, jnp.zeros((), dy.dtype), [(0, 0, 0), *crops, (0, 0, 0)])
    return dx, jnp.moveaxis(d_kernel, 0, 2)


def _input_gradient(dy: jax.Array, kernel: jax.Array, stride: int) -> jax.Array:
    """Returns the gradient of the padded input.

    Each block of stride by stride pixels is computed as channels, so no work goes to the zeros that
    a transposed convolution inserts.
    """
    size, _, channels, features = kernel.shape
    blocks, extra = -(-size // stride), -size % stride
    kernel = jnp.pad(kernel, [(0, extra), (0, extra), (0, 0), (0, 0)])
    kernel = kernel.reshape(blocks, stride, blocks, stride, channels, features)[::-1, :, ::-1]
    kernel = kernel.transpose(0, 2, 5, 1, 3, 4).reshape(blocks, blocks, features, -1)
    dx = plain_convolution(dy, kernel, 1, [(blocks - 1, blocks - 1)] * 2)
    batch, height, width, _ = dx.shape
    dx = dx.reshape(batch, height, width, stride, -1).swapaxes(2, 3)
    return dx.reshape(batch, height * stride, width * stride, channels)


cpu_convolution.defvjp(_forward, _backward)
