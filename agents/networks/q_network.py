"""The head of every value agent: plain, noisy, dueling, distributional or implicit."""

import functools
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from agents.components import statistics
from agents.components.statistics import OBSERVATIONS
from agents.networks.dense import Dense, product
from agents.networks.encoder import Encoder
from agents.networks.torsos import INITIALIZERS, Torso
from replay_memory.records import Tree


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


class QNetwork(Encoder, kw_only=True):
    """An encoder with its head, from observations to [batch, action, output].

    With `fractions` of shape [batch, n], the outputs are those n quantiles of the return
    (Dabney et al. 2018). Dueling is that of Wang et al. 2016, with one shared torso. It extends
    `Encoder`, and does not hold one, because noise and fractions reach into the torso's layers.
    """

    num_actions: int
    num_outputs: int = 1
    dueling: bool = False
    noise_scale: float | None = None
    embedding_dim: int = 64

    @nn.compact
    def __call__(self, observation: Tree, fractions: jax.Array | None = None) -> jax.Array:  # type: ignore[override]
        torso = self.torso
        init = torso.kernel_init if isinstance(torso, Torso) else INITIALIZERS["xavier_uniform"]
        dense: Any = Dense
        if self.noise_scale is not None:
            dense = functools.partial(NoisyDense, noise_scale=self.noise_scale)

        def embed_fractions(x: jax.Array) -> jax.Array:
            assert fractions is not None
            cosines = jnp.cos(jnp.pi * jnp.arange(1, self.embedding_dim + 1) * fractions[..., None])
            embedding = Dense(x.shape[-1], kernel_init=init, name="embedding", parent=self)
            return x[:, None] * nn.relu(embedding(cosines))

        x, _ = self.encode(
            observation,
            moments=statistics.get(self.variables.get("params", {}), OBSERVATIONS),
            dense=dense,
            condition=None if fractions is None else embed_fractions,
        )

        def head(actions: int, name: str) -> jax.Array:
            width, has_bias = actions * self.num_outputs, getattr(torso, "head_has_bias", True)
            y: jax.Array = dense(width, use_bias=has_bias, kernel_init=init, name=name)(x)
            return y.reshape(len(y), actions, -1) if fractions is None else y.swapaxes(1, 2)

        q = head(self.num_actions, "head")
        return head(1, "value_head") + q - q.mean(1, keepdims=True) if self.dueling else q

    @nn.nowrap
    def run(self, params: Tree, key: jax.Array | None, *inputs: Any) -> jax.Array:
        """Applies the network, with noise if it is noisy and gets a key."""
        rngs = {} if key is None else {"noise": key}
        return jnp.asarray(self.apply({"params": params}, *inputs, rngs=rngs))
