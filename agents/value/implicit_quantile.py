"""Distributional Q-learning with a network that takes the quantile's fraction as an input."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp

from agents import spaces
from agents.agent import AgentState, register_agent
from agents.components.optimizers import Optimizer
from agents.losses import midpoints, quantile_loss
from agents.networks import QNetwork
from agents.off_policy import Horizon
from agents.settings import Fixed, Multiplier, NonNegative
from agents.value.dqn import DQNAgent
from agents.value.quantile import quantile_adam
from agents.value.value_agent import take
from replay_memory.records import Transitions, Tree


class Quantiles(NamedTuple):
    values: jax.Array
    fractions: jax.Array


@register_agent("implicit_quantile")
class ImplicitQuantileAgent(DQNAgent):
    """IQN (Dabney et al. 2018, "Implicit Quantile Networks for Distributional RL").

        y_j = r + gamma Z_target(s', a', tau'_j),  a' = argmax_a mean_k Z_target(s', a, tau_k)
        u_ij = y_j - Z(s, a, tau_i),  every tau ~ uniform(0, 1)
        loss = sum_i mean_j |tau_i - 1(u_ij < 0)| huber(u_ij) / kappa

    The paper's N, N' and K are `num_tau_samples`, `num_tau_prime_samples` and
    `num_quantile_samples`. Outside training, the K fractions are evenly spaced. As in Dopamine, the
    default is 3-step returns.
    """

    num_tau_samples: Multiplier = 64
    num_tau_prime_samples: Multiplier = 64
    num_quantile_samples: Multiplier = 32
    quantile_embedding_dim: Fixed[Multiplier] = 64
    kappa: NonNegative = 1.0
    update_horizon: Horizon = 3
    optimizer: Optimizer = dataclasses.field(default_factory=quantile_adam)

    @property
    def q_network(self) -> QNetwork:
        return super().q_network.clone(embedding_dim=self.quantile_embedding_dim)

    def example_inputs(self) -> tuple[Tree, ...]:
        return *super().example_inputs(), jnp.zeros((1, 1))

    def quantiles(
        self, params: Tree, observation: Tree, key: jax.Array | None, count: int
    ) -> Quantiles:
        shape = (spaces.batch_size(observation), count)
        if key is None:
            fractions = jnp.broadcast_to(midpoints(count), shape)
        else:
            key, fraction_key = jax.random.split(key)
            fractions = jax.random.uniform(fraction_key, shape)
        values = self.q_network.run(params, key, observation, fractions)
        return Quantiles(values, jnp.broadcast_to(fractions[:, None], values.shape))

    def predict(self, params: Tree, observation: Tree, key: jax.Array | None) -> Quantiles:
        return self.quantiles(params, observation, key, self.num_quantile_samples)

    def predict_online(self, params: Tree, observation: Tree, key: jax.Array) -> Quantiles:
        return self.quantiles(params, observation, key, self.num_tau_samples)

    def expectation(self, prediction: Quantiles) -> jax.Array:
        return prediction.values.mean(-1)

    def target(self, state: AgentState, batch: Transitions, key: jax.Array) -> jax.Array:
        action_key, value_key = jax.random.split(key)
        after = batch.next_observation
        policy_params = state.params if self.double_dqn else state.target_params
        action = self.mask(self.q_values(policy_params, after, action_key), after).argmax(-1)
        z = self.quantiles(state.target_params, after, value_key, self.num_tau_prime_samples).values
        return batch.reward[:, None] + batch.discount[:, None] * jnp.asarray(take(z, action))

    def loss(self, prediction: Quantiles, target: jax.Array) -> jax.Array:
        return quantile_loss(prediction.values, prediction.fractions, target, self.kappa)
