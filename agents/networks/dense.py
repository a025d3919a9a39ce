"""A dense layer whose gradients are fast on a CPU.

XLA multiplies two or three times slower when a large operand is stored transposed, as it is in a
plain gradient. Here the small operand is transposed first, behind a barrier that XLA cannot fold.
"""

import flax.linen as nn
import jax
from jax.lax import optimization_barrier


def product(x: jax.Array, kernel: jax.Array) -> jax.Array:
    """Equals `x @ kernel`."""
    if jax.default_backend() != "cpu":
        return x @ kernel
    rows = _cpu_product(jax.lax.collapse(x, 0, -1), kernel)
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


@jax.custom_vjp
def _cpu_product(x: jax.Array, kernel: jax.Array) -> jax.Array:
    return x @ kernel


def _backward(inputs: tuple[jax.Array, jax.Array], dy: jax.Array) -> tuple[jax.Array, jax.Array]:
    x, kernel = inputs
    fan_out = kernel.shape[1]
    dx = _transposed(kernel @ _transposed(dy)) if 4 * len(x) <= fan_out else dy @ kernel.T
    if dy.size + kernel.size < x.size:
        return dx, _transposed(_transposed(dy) @ x)
    return dx, _transposed(x) @ dy


def _transposed(matrix: jax.Array) -> jax.Array:
    return optimization_barrier(optimization_barrier(matrix).T)


_cpu_product.defvjp(lambda x, kernel: (x @ kernel, (x, kernel)), _backward)
