"""Dense layers, plain and noisy, whose gradients are fast on a CPU.

XLA multiplies two or three times slower when a large operand is stored transposed, as it is in a
plain gradient. Here the small operand is transposed first, behind a barrier that XLA cannot fold.
"""

import functools
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.lax import optimization_barrier

from agents.components import precision


def product(x: jax.Array, kernel: jax.Array) -> jax.Array:
    """Equals `x @ kernel`, in the agent's `compute_dtype`."""
    if precision.is_bfloat16():
        multiply = _bfloat16_product
    elif jax.default_backend() == "cpu":
        multiply = _cpu_product
    else:
        return x @ kernel
    rows = multiply(jax.lax.collapse(x, 0, -1), kernel)
    return rows.reshape(*x.shape[:-1], kernel.shape[1])


class Dense(nn.Module):
    """Has the parameters of `nn.Dense`."""

    features: int
    use_bias: bool = True
    kernel_init: nn.initializers.Initializer = nn.initializers.lecun_normal()

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        y = product(x, self.param("kernel", self.kernel_init, (x.shape[-1], self.features)))
        if not self.use_bias:
            return y
        return y + self.param("bias", nn.initializers.zeros, (self.features,))


class NoisyDense(nn.Module):
    """A dense layer with learnt, factorised Gaussian noise (Fortunato et al. 2018).

    It is noisy only when it is applied with a "noise" key. `kernel_init` and `use_bias` are
    ignored, because the paper's biases and initialisation are part of the method.
    """

    features: int
    noise_scale: float
    kernel_init: Any = None
    use_bias: bool = True

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        inputs = x.shape[-1]
        bound = inputs**-0.5
        uniform = functools.partial(jax.random.uniform, minval=-bound, maxval=bound)
        constant = nn.initializers.constant(self.noise_scale * bound)
        kernel = self.param("kernel", uniform, (inputs, self.features))
        bias = self.param("bias", uniform, (self.features,))
        kernel_sigma = self.param("kernel_sigma", constant, (inputs, self.features))
        bias_sigma = self.param("bias_sigma", constant, (self.features,))
        y: jax.Array = product(x, kernel) + bias
        if not self.has_rng("noise"):
            return y
        noise = jax.random.normal(self.make_rng("noise"), (inputs + self.features,))
        noise = jnp.sign(noise) * jnp.sqrt(jnp.abs(noise))
        return y + (product(x * noise[:inputs], kernel_sigma) + bias_sigma) * noise[inputs:]


@jax.custom_vjp
def _cpu_product(x: jax.Array, kernel: jax.Array) -> jax.Array:
    return x @ kernel


@jax.custom_vjp
def _bfloat16_product(x: jax.Array, kernel: jax.Array) -> jax.Array:
    """Rounds the inputs, also of the gradients' products. Sums and results keep their precision."""
    return _rounded_product(x, kernel)


def _rounded_product(a: jax.Array, b: jax.Array) -> jax.Array:
    rounded = a.astype(jnp.bfloat16), b.astype(jnp.bfloat16)
    return jnp.matmul(*rounded, preferred_element_type=jnp.float32).astype(jnp.result_type(a, b))


def _backward(
    multiply: Callable[..., jax.Array], inputs: tuple[jax.Array, jax.Array], dy: jax.Array
) -> tuple[jax.Array, jax.Array]:
    x, kernel = inputs
    if 4 * len(x) <= kernel.shape[1]:
        dx = _transposed(multiply(kernel, _transposed(dy)))
    else:
        dx = multiply(dy, kernel.T)
    if dy.size + kernel.size < x.size:
        return dx, _transposed(multiply(_transposed(dy), x))
    return dx, multiply(_transposed(x), dy)


def _transposed(matrix: jax.Array) -> jax.Array:
    if jax.default_backend() != "cpu":
        return matrix.T
    return optimization_barrier(optimization_barrier(matrix).T)


_cpu_product.defvjp(
    lambda *inputs: (jnp.matmul(*inputs), inputs), functools.partial(_backward, jnp.matmul)
)
_bfloat16_product.defvjp(
    lambda *inputs: (_rounded_product(*inputs), inputs),
    functools.partial(_backward, _rounded_product),
)
