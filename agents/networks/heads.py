"""The networks that read an encoder's features: values, action distributions and critics."""

from typing import Any, Literal

import flax.linen as nn
import jax
import jax.numpy as jnp
from gymnasium.spaces import Space

from agents.actions import ActionDistribution, ActionLayout
from agents.networks.dense import Dense
from agents.networks.torsos import Torso
from agents.settings import Count, Positive, Widths
from replay_memory.records import Tree

_LOG_STD_RANGE = (-20.0, 2.0)


class ValueNetwork(Torso, kw_only=True):
    """Dense layers from any number of batched inputs to [batch, num_outputs].

    With `output_gain`, the last layer starts orthogonal at that scale.
    """

    hidden_sizes: Widths = (256, 256)
    num_outputs: Count = 1
    output_gain: Positive | None = None

    @classmethod
    def like(cls, mlp: Any) -> "ValueNetwork":
        """Returns one with the layers of an MLP."""
        names = ("hidden_sizes", "activation", "initializer", "layer_norm")
        return cls(**{name: getattr(mlp, name) for name in names})

    @property
    def dense_sizes(self) -> tuple[int, ...]:
        return self.hidden_sizes

    @nn.compact
    def __call__(self, *inputs: Tree) -> jax.Array:
        gain = self.output_gain
        init = self.kernel_init if gain is None else nn.initializers.orthogonal(gain)
        return Dense(self.num_outputs, kernel_init=init, name="output")(super().__call__(inputs))


class PolicyHead(nn.Module, kw_only=True):
    """Gives an action distribution. Its spread is a free vector, an output, or absent."""

    layers: ValueNetwork
    action_space: Space[Any]
    spread: Literal["free", "output", "none"]
    initial_log_std: float = 0.0

    @nn.compact
    def __call__(self, features: jax.Array, legal: jax.Array | None) -> ActionDistribution:
        layout = ActionLayout(self.action_space)
        ends = [layout.num_reals, layout.num_reals * (2 if self.spread == "output" else 1)]
        layers = self.layers.copy(num_outputs=ends[1] + layout.num_logits, name="mlp")
        mean, log_std, logits = jnp.split(layers(features), ends, -1)
        if self.spread == "free" and layout.num_reals:
            init = nn.initializers.constant(self.initial_log_std)
            log_std = self.param("log_std", init, (layout.num_reals,))
        elif self.spread == "none":
            log_std = jnp.array(_LOG_STD_RANGE[0])
        return layout.distribution(mean, jnp.clip(log_std, *_LOG_STD_RANGE), logits, legal)


class Critics(nn.Module, kw_only=True):
    """An ensemble of action values, shaped [batch, critic, output].

    Reals are inputs. Choices are outputs: each has a value, and an action's is the mean of its
    branches'. `weights` are the choices one-hot, or their probabilities for the expected value.
    """

    layers: ValueNetwork
    action_space: Space[Any]
    count: int

    @nn.compact
    def __call__(self, features: jax.Array, reals: jax.Array, weights: jax.Array) -> jax.Array:
        layout, outputs = ActionLayout(self.action_space), self.layers.num_outputs
        width = outputs * max(layout.num_logits, 1)
        x = jnp.concatenate([features, reals], -1)
        members = [self.layers.copy(num_outputs=width, name=f"q_{i}") for i in range(self.count)]
        q = jnp.stack([member(x) for member in members], 1)
        if not layout.branches:
            return q
        q = q.reshape(len(q), self.count, outputs, -1)
        return (q * weights[:, None, None]).sum(-1) / len(layout.branches)
