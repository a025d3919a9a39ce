"""The networks that read an encoder's features: values, action distributions and critics."""

from typing import Any, Literal

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from gymnasium.spaces import Space

from agents.components.actions import ActionDistribution, ActionLayout
from agents.errors import InputError
from agents.networks import torsos
from agents.networks.dense import Dense
from agents.networks.torsos import MLP, Torso, VectorTorso, has_own_code, layer_fields, side_by_side
from agents.settings import Count, Positive, Widths
from replay_memory.records import Tree

_LOG_STD_RANGE = (-20.0, 2.0)


class ValueNetwork(Torso, kw_only=True):
    """Dense layers from any number of batched inputs to [batch, num_outputs].

    With `output_gain`, the last layer starts orthogonal at that scale. With `head`, it is that
    module instead.
    """

    hidden_sizes: Widths = (256, 256)
    num_outputs: Count = 1
    output_gain: Positive | None = None
    head: nn.Module | None = None

    @classmethod
    def like(cls, network: nn.Module) -> "ValueNetwork":
        """Returns one with a network's layers, but not its bounds, which are an observation's."""
        if isinstance(network, MLP) and not has_own_code(network):
            return cls(**layer_fields(network))
        if isinstance(network, VectorTorso):
            network = network.clone(input_low=(), input_high=())
        fields = layer_fields(network) if isinstance(network, MLP) else {"hidden_sizes": ()}
        gain = getattr(network, "output_gain", None)
        return ValueNetworkWithTrunk(trunk=network, output_gain=gain, **fields)

    @property
    def dense_sizes(self) -> tuple[int, ...]:
        return self.hidden_sizes

    @nn.compact
    def __call__(self, *inputs: Tree) -> jax.Array:
        return self.output_layer(super().__call__(inputs))

    def output_layer(self, x: jax.Array) -> jax.Array:
        if self.head:
            outputs = torsos.run_network(self.head.copy(name="output"), x)
            if outputs.shape != (len(x), self.num_outputs):
                raise InputError(
                    f"The head {type(self.head).__name__} must give [batch, {self.num_outputs}] "
                    f"outputs, but it gave the shape {outputs.shape}."
                )
            return outputs
        gain = self.output_gain
        init = self.kernel_init if gain is None else nn.initializers.orthogonal(gain)
        return Dense(self.num_outputs, kernel_init=init, name="output")(x)


class ValueNetworkWithTrunk(ValueNetwork, kw_only=True):
    """Has `trunk`, any module on vectors, in place of its own hidden layers."""

    trunk: nn.Module

    @nn.compact
    def __call__(self, *inputs: Tree) -> jax.Array:
        return self.output_layer(torsos.features(self.trunk, side_by_side(inputs)))


def ignored_bounds(setting: str, mlp: nn.Module | None) -> list[str]:
    """Returns a notice that `ValueNetwork.like` leaves out an MLP's bounds, if it has any."""
    if not (isinstance(mlp, VectorTorso) and (mlp.input_low or mlp.input_high)):
        return []
    return [
        f"{setting} ignores {type(mlp).__name__}.input_low and input_high, since its layers read "
        "more than the observation. Scale the observation in the environment."
    ]


class PolicyHead(nn.Module, kw_only=True):
    """Gives an action distribution. Its std is a free vector, an output, or absent.

    With `log_std_range`, a tanh maps an output into that range, and a free vector is clipped to it.
    With `bounds_mean`, the mean passes through a tanh.
    """

    layers: ValueNetwork
    action_space: Space[Any]
    std: Literal["free", "output", "none"]
    initial_log_std: float = 0.0
    log_std_range: tuple[float, ...] = ()
    bounds_mean: bool = False

    @property
    def num_outputs(self) -> int:
        """They are the means, any log deviations, and the logits."""
        layout = ActionLayout(self.action_space)
        return layout.num_continuous * (2 if self.std == "output" else 1) + layout.num_logits

    @nn.compact
    def __call__(self, features: jax.Array, legal: jax.Array | None) -> ActionDistribution:
        layout = ActionLayout(self.action_space)
        ends = [layout.num_continuous, self.num_outputs - layout.num_logits]
        layers = self.layers.copy(num_outputs=self.num_outputs, name="mlp")
        mean, log_std, logits = jnp.split(layers(features), ends, -1)
        if self.std == "free" and layout.num_continuous:
            init = nn.initializers.constant(self.initial_log_std)
            log_std = self.param("log_std", init, (layout.num_continuous,))
            log_std = jnp.clip(log_std, *self.log_std_range) if self.log_std_range else log_std
        elif self.std == "none":
            log_std = jnp.array(_LOG_STD_RANGE[0])
        elif self.log_std_range:
            low, high = self.log_std_range
            log_std = low + (high - low) * (1 + jnp.tanh(log_std)) / 2
        mean = jnp.tanh(mean) if self.bounds_mean else mean
        return layout.distribution(mean, jnp.clip(log_std, *_LOG_STD_RANGE), logits, legal)


class Critics(nn.Module, kw_only=True):
    """An ensemble of action values, shaped [batch, critic, output].

    Continuous actions are inputs. Discrete ones are outputs: each choice has a value, and an
    action's is the mean of its branches'. `weights` are the choices one-hot, or their probabilities
    for the expected value.
    With `lowest`, the ensemble acts as one critic that has each choice's lowest value.
    """

    layers: ValueNetwork
    action_space: Space[Any]
    count: int

    @nn.compact
    def __call__(
        self, features: jax.Array, continuous: jax.Array, weights: jax.Array, lowest: bool = False
    ) -> jax.Array:
        layout, outputs = ActionLayout(self.action_space), self.layers.num_outputs
        width = outputs * max(layout.num_logits, 1)
        x = jnp.concatenate([features, continuous], -1)
        members = [self.layers.copy(num_outputs=width, name=f"q_{i}") for i in range(self.count)]
        q = jnp.stack([member(x) for member in members], 1)
        if not layout.branches:
            return q
        q, weights = q.reshape(len(q), self.count, outputs, -1), weights[:, None, None]
        if lowest:
            q = _level_branches(q, weights, layout.branches).min(1, keepdims=True)
        return (q * weights).sum(-1) / len(layout.branches)


def _level_branches(q: jax.Array, weights: jax.Array, branches: list[int]) -> jax.Array:
    """Shifts a critic's branches to one expected value, which changes no action's value.

    No loss fixes how a critic shares a constant among its branches. Unlevelled, critics that agree
    on every action would differ on each choice, and their minimum would be too low.
    """
    weighted = jnp.split(q * jax.lax.stop_gradient(weights), np.cumsum(branches)[:-1], -1)
    expected = jnp.stack([branch.sum(-1) for branch in weighted], -1)
    return q + jnp.repeat(expected.mean(-1, keepdims=True) - expected, np.array(branches), -1)
