"""Distributional Q-learning by quantile regression."""

import dataclasses
from typing import Literal

import jax

from agents.agent import AgentState, register_agent
from agents.components.optimizers import Adam, Optimizer
from agents.losses import midpoints, quantile_loss
from agents.networks import QNetwork
from agents.off_policy import Horizon
from agents.settings import Fixed, Multiplier, NonNegative, with_defaults
from agents.value.dqn import DQNAgent
from replay_memory.records import Transitions, Tree

quantile_adam = with_defaults(Adam, learning_rate=5e-5, epsilon=3.125e-4)


@register_agent("quantile")
class QuantileAgent(DQNAgent):
    """QR-DQN (Dabney et al. 2018, "Distributional RL with Quantile Regression").

        y_j = r + gamma theta_target_j(s', a'),  a' = argmax_a mean_j theta_target_j(s', a)
        u_ij = y_j - theta_i(s, a),  tau_i = (i + 0.5) / num_atoms
        loss = sum_i mean_j |tau_i - 1(u_ij < 0)| huber(u_ij) / kappa

    The division by `kappa` is IQN's. Dopamine's defaults add 3-step returns and priorities.
    """

    num_atoms: Fixed[Multiplier] = 200
    kappa: NonNegative = 1.0
    update_horizon: Horizon = 3
    replay_scheme: Fixed[Literal["uniform", "prioritized"]] = "prioritized"
    optimizer: Optimizer = dataclasses.field(default_factory=quantile_adam)

    @property
    def q_network(self) -> QNetwork:
        return super().q_network.clone(num_outputs=self.num_atoms)

    def predict(self, params: Tree, observation: Tree, key: jax.Array | None) -> jax.Array:
        """Returns the return's quantiles at evenly spaced fractions."""
        return self.q_network.run(params, key, observation)

    def expectation(self, prediction: jax.Array) -> jax.Array:
        return prediction.mean(-1)

    def target(self, state: AgentState, batch: Transitions, key: jax.Array) -> jax.Array:
        quantiles: jax.Array = self.next_prediction(state, batch, key)
        return batch.reward[:, None] + batch.discount[:, None] * quantiles

    def loss(self, prediction: jax.Array, target: jax.Array) -> jax.Array:
        return quantile_loss(prediction, midpoints(self.num_atoms), target, self.kappa)
