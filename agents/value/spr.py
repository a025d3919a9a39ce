"""Rainbow that also predicts its own future latent states."""

import dataclasses
import functools
from typing import Annotated, Any, ClassVar

import flax.linen as nn
import jax
import jax.numpy as jnp

from agents.agent import AgentState, Metrics, register_agent
from agents.components.optimizers import Adam, Optimizer
from agents.components.schedules import Schedule
from agents.errors import InputError
from agents.networks import ImpalaCNN, NatureCNN, QNetwork, SmallCNN
from agents.networks.convolution import Conv
from agents.networks.dense import Dense
from agents.networks.torsos import run_network
from agents.settings import (
    Count,
    Fixed,
    Fraction,
    Limit,
    Multiplier,
    Natural,
    NonNegative,
    Size,
    Traced,
    with_defaults,
)
from agents.value.rainbow import RainbowAgent
from replay_memory.records import Transitions, Tree

_XAVIER = nn.initializers.xavier_uniform()


def rescaled(x: jax.Array) -> jax.Array:
    """Maps each sample's whole feature map to [0, 1]."""
    axes = tuple(range(1, x.ndim))
    low, high = x.min(axes, keepdims=True), x.max(axes, keepdims=True)
    return (x - low) / (high - low + 1e-5)


def unit(x: jax.Array) -> jax.Array:
    return x * jax.lax.rsqrt(jnp.maximum(jnp.square(x).sum(-1, keepdims=True), 1e-6))


class Latent(nn.Module):
    """A network's rescaled output."""

    network: nn.Module

    def __call__(self, inputs: Tree) -> jax.Array:
        return rescaled(run_network(self.network, inputs))


class TransitionModel(nn.Module):
    """Gives the next latent: by two convolutions for a feature map, or else two dense layers."""

    @nn.compact
    def __call__(self, z: jax.Array, one_hot: jax.Array) -> jax.Array:
        planes = jnp.expand_dims(one_hot, tuple(range(1, z.ndim - 1)))
        x = jnp.concatenate([z, jnp.broadcast_to(planes, (*z.shape[:-1], one_hot.shape[-1]))], -1)
        layer: Any = functools.partial(Conv, kernel_size=3) if z.ndim == 4 else Dense
        for _ in range(2):
            x = nn.relu(layer(z.shape[-1], kernel_init=_XAVIER)(x))
        return rescaled(x)


@register_agent("spr")
class SPRAgent(RainbowAgent):
    """SPR (Schwarzer et al. 2021, "Data-Efficient RL with Self-Predictive Representations").

        z_0 = latent(s_t),  z_k = transition(z_k-1, a_t+k-1),  k = 1 ... future_steps
        y_k = stop_gradient(g_target(latent_target(s_t+k)))
        loss = C51's + spr_weight mean_k |unit(predictor(g(z_k))) - unit(y_k)|^2

    The latent is the last feature map of `network`, or its output if it has no map, rescaled to
    [0, 1]. The projection g is the Q head's hidden layer of `projection_size`, without its noise
    and ReLU. Steps beyond the episode count as zero. Priorities come from C51's loss alone.
    """

    spr_weight: Traced[NonNegative] = 5.0
    future_steps: Fixed[Annotated[Count, Limit(1_000)]] = 5
    projection_size: Fixed[Size] = 512
    update_horizon: Fixed[Multiplier | Schedule] = 10
    dueling: Fixed[bool] = True
    noisy: Fixed[bool] = True
    double_dqn: bool = True
    tau: Traced[Fraction | None] = 1.0
    min_replay_history: Natural = 2_000
    update_period: Count = 1
    updates_per_period: Annotated[Count, Limit(1_000_000)] = 2
    epsilon_train: Traced[Fraction | Schedule] = 0.0
    epsilon_decay_period: Natural = 2_001
    optimizer: Optimizer = dataclasses.field(
        default_factory=with_defaults(Adam, learning_rate=1e-4, epsilon=1.5e-4)
    )

    encoder_names: ClassVar[tuple[str, ...]] = ("torso", "transition")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.recurrent:
            raise InputError(
                f"{type(self).__name__}.recurrent must be None, since its projection reads the "
                "latent alone. For a recurrent agent, choose r2d2 or rainbow."
            )

    @property
    def q_network(self) -> QNetwork:
        network = super().q_network
        torso = network.torso
        if isinstance(torso, NatureCNN | SmallCNN | ImpalaCNN):
            torso = torso.clone(features_dim=None)
        return network.clone(
            torso=Latent(torso), head_size=self.projection_size, shares_head_layer=True
        )

    @property
    def predictor(self) -> Dense:
        return Dense(self.projection_size, kernel_init=_XAVIER)

    def init_params(self, key: jax.Array) -> Tree:
        keys = jax.random.split(key, 3)
        params = super().init_params(keys[0])
        z, action = self.embed(params, self.blank_observation()), jnp.zeros((1, self.num_actions))
        return {
            **params,
            "transition": TransitionModel().init(keys[1], z, action)["params"],
            "predictor": self.predictor.init(keys[2], self.project(params, z))["params"],
        }

    def project(self, params: Tree, z: jax.Array) -> jax.Array:
        projection = Dense(self.projection_size)
        return jnp.asarray(projection.apply({"params": params["hidden"]}, z.reshape(len(z), -1)))

    def prediction_errors(self, params: Tree, state: AgentState, batch: Transitions) -> jax.Array:
        """Returns the [batch, k] squared distances."""
        assert batch.future is not None
        z, latents = self.embed(params, batch.observation), []
        for action in jax.nn.one_hot(batch.future.action.T, self.num_actions):
            z = jnp.asarray(TransitionModel().apply({"params": params["transition"]}, z, action))
            latents.append(z)
        projected = self.project(params, jax.lax.collapse(jnp.stack(latents, 1), 0, 2))
        predicted = self.predictor.apply({"params": params["predictor"]}, projected)
        later = jax.tree.map(lambda leaf: jax.lax.collapse(leaf, 0, 2), batch.future.observation)
        y = self.project(state.target_params, self.embed(state.target_params, later))
        errors = jnp.square(unit(jnp.asarray(predicted)) - unit(y)).sum(-1)
        return batch.future.valid * errors.reshape(batch.future.valid.shape)

    def auxiliary_loss(
        self, params: Tree, state: AgentState, batch: Transitions, key: jax.Array
    ) -> tuple[jax.Array, Metrics]:
        errors = self.prediction_errors(params, state, batch).mean(-1)
        return self.spr_weight * errors, {"prediction_error": errors.mean()}
