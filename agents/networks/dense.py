"""A dense layer whose gradients are fast on a CPU.

XLA multiplies two or three times slower when a large operand is stored transposed, as it is in a
plain gradient. Here the small operand is transposed first, behind a barrier that XLA cannot fold.
"""

import functools

import flax.linen as nn
import jax
from jax.lax import optimization_barrier

_NARROW = 16


def product(x: jax.Array, kernel: jax.Array) -> jax.Array:
    """Equals `x @ kernel`."""
    if jax.default_backend() != "cpu":
        return x @ kernel
    rows = _cpu_product(jax.lax.collapse(x, 0, -1), kernel)
    return rows.reshape(*x.shape[:-1], kernel.shape[1])


Dense = functools.partial(nn.Dense, dot_general=lambda x, kernel, *_, **__: product(x, kernel))


@jax.custom_vjp
def _cpu_product(x: jax.Array, kernel: jax.Array) -> jax.Array:
    return x @ kernel


def _backward(inputs: tuple[jax.Array, jax.Array], dy: jax.Array) -> tuple[jax.Array, jax.Array]:
    x, kernel = inputs
    fan_in, fan_out = kernel.shape
    dx = _transposed(kernel @ _transposed(dy)) if 4 * len(x) <= fan_out else dy @ kernel.T
    if fan_out < min(_NARROW, fan_in):
        return dx, _transposed(_transposed(dy) @ x)
    return dx, _transposed(x) @ dy


def _transposed(matrix: jax.Array) -> jax.Array:
    return optimization_barrier(optimization_barrier(matrix).T)


_cpu_product.defvjp(lambda x, kernel: (x @ kernel, (x, kernel)), _backward)
