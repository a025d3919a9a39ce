"""Batch renormalisation (Ioffe 2017), and the network that CrossQ builds from it."""

import flax.linen as nn
import jax
import jax.numpy as jnp

from agents.networks.dense import Dense
from agents.networks.torsos import MLP, configurable_network, layer_fields
from agents.settings import Fraction, Natural
from replay_memory.records import Tree

_EPSILON = 1e-3
_MOST_RATIO, _MOST_SHIFT = 3.0, 5.0


class BatchRenorm(nn.Module):
    """Has the output of the running statistics, and the gradient of the batch's own.

        y = scale (ratio (x - mean_B) / std_B + shift) + bias
        ratio = stop_gradient(clip(std_B / std, 1/3, 3))
        shift = stop_gradient(clip((mean_B - mean) / std, -5, 5))

    For its first `warm_up` training calls it is batch normalisation: the ratio is 1, the shift 0.
    """

    momentum: float
    warm_up: int

    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        size = x.shape[-1]
        mean = self.variable("batch_stats", "mean", jnp.zeros, size)
        variance = self.variable("batch_stats", "variance", jnp.ones, size)
        calls = self.variable("batch_stats", "calls", jnp.zeros, ())
        scale = self.param("scale", nn.initializers.ones, size)
        bias = self.param("bias", nn.initializers.zeros, size)
        std = jnp.sqrt(variance.value + _EPSILON)
        if not train:
            return (x - mean.value) * (scale / std) + bias
        batch_mean = x.mean(0)
        batch_variance = jnp.square(x - batch_mean).mean(0)
        batch_std, is_warm = jnp.sqrt(batch_variance + _EPSILON), calls.value >= float(self.warm_up)
        ratio = jnp.clip(batch_std / std, 1 / _MOST_RATIO, _MOST_RATIO)
        shift = jnp.clip((batch_mean - mean.value) / std, -_MOST_SHIFT, _MOST_SHIFT)
        ratio = jax.lax.stop_gradient(jnp.where(is_warm, ratio, 1.0))
        shift = jax.lax.stop_gradient(jnp.where(is_warm, shift, 0.0))
        mean.value += (1 - self.momentum) * (batch_mean - mean.value)
        variance.value += (1 - self.momentum) * (batch_variance - variance.value)
        calls.value += 1
        return (x - batch_mean) * (scale * ratio / batch_std) + (scale * shift + bias)


@configurable_network
class BatchRenormMLP(MLP, kw_only=True):
    """An MLP that renormalises its input, and each layer's output after the activation."""

    momentum: Fraction = 0.99
    warm_up: Natural = 100_000

    @classmethod
    def like(cls, mlp: MLP) -> "BatchRenormMLP":
        return cls(**layer_fields(mlp))

    @nn.compact
    def __call__(self, inputs: Tree, train: bool = False) -> jax.Array:  # type: ignore[override]
        x = BatchRenorm(self.momentum, self.warm_up, name="input_norm")(self.encode(inputs), train)
        for index, size in enumerate(self.hidden_sizes):
            x = Dense(size, kernel_init=self.kernel_init, name=f"dense_{index}")(x)
            x = self.activate(nn.Dropout(self.dropout, deterministic=not train)(x))
            x = BatchRenorm(self.momentum, self.warm_up, name=f"norm_{index}")(x, train)
        return x
