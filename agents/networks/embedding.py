"""The networks of the learnt reward signals. Gin's bindings for an agent's torso miss them."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from agents.networks.heads import ValueNetwork
from agents.networks.torsos import CNN
from replay_memory.records import Tree

_LARGE_IMAGE_PIXELS = 36
_CODE_SIZE = 128
_SWISH: dict[str, Any] = {"activation": "swish", "initializer": "he_normal"}


class Embedding(nn.Module):
    """Swish layers on preprocessed inputs. Each image passes through convolutions first."""

    hidden_sizes: tuple[int, ...]

    @nn.compact
    def __call__(self, inputs: Tree) -> jax.Array:
        *hidden, size = self.hidden_sizes

        def read(leaf: jax.Array) -> jax.Array:
            if leaf.ndim < 4:
                return leaf
            is_large = min(leaf.shape[1:3]) >= _LARGE_IMAGE_PIXELS
            layers = ((16, 8, 4), (32, 4, 2)) if is_large else ((16, 3, 1),)
            return CNN(convolutions=layers, features_dim=size, **_SWISH)(leaf)

        layers = ValueNetwork(hidden_sizes=tuple(hidden), num_outputs=size, **_SWISH)
        return nn.swish(layers(jax.tree.map(read, inputs)))


class Discriminator(nn.Module):
    """Gives the logit of "expert", and the mean of the variational code if it has one."""

    hidden_sizes: tuple[int, ...]
    variational: bool

    @nn.compact
    def __call__(self, inputs: Tree, key: jax.Array | None = None) -> tuple[jax.Array, jax.Array]:
        code = mu = Embedding(self.hidden_sizes)(inputs)
        if self.variational:
            small = nn.initializers.variance_scaling(0.01, "fan_in", "normal")
            code = mu = nn.Dense(_CODE_SIZE, kernel_init=small, name="mu")(code)
            sigma = self.param("sigma", nn.initializers.ones, (_CODE_SIZE,))
            code += 0.0 if key is None else sigma * jax.random.normal(key, mu.shape)
        return nn.Dense(1, name="logit")(code)[:, 0], mu


class Dynamics(nn.Module):
    """Gives the error in predicting the next embedding, and a guess at the action between."""

    hidden_sizes: tuple[int, ...]

    @nn.compact
    def __call__(self, now: Tree, action: jax.Array, after: Tree) -> tuple[jax.Array, jax.Array]:
        embed = Embedding(self.hidden_sizes)
        phi, next_phi = embed(now), embed(after)

        def model(name: str, size: int) -> ValueNetwork:
            return ValueNetwork(hidden_sizes=(256,), num_outputs=size, name=name, **_SWISH)

        error = model("forward", phi.shape[-1])(phi, action) - next_phi
        return 0.5 * jnp.square(error).sum(-1), model("inverse", action.shape[-1])(phi, next_phi)
