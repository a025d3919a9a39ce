"""A dense layer that explores."""

import functools
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from agents.networks.dense import product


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
