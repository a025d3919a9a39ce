"""The two losses that Co-Reyes et al. 2021 found by evolution. Both hold Q-values down."""

import dataclasses

import jax
import jax.numpy as jnp

from agents.agent import AgentState, register_agent
from agents.components.optimizers import Adam, Optimizer
from agents.components.schedules import final_value
from agents.settings import NonNegative, with_defaults
from agents.value.dqn import DQNAgent
from replay_memory.records import Transitions, Tree

_adam = with_defaults(Adam, learning_rate=1e-4)


@register_agent("dqn_reg")
class DQNRegAgent(DQNAgent):
    """DQNReg (Co-Reyes et al. 2021).

        loss = q_weight Q(s, a) + (Q(s, a) - y)^2,  y = r + gamma max Q_target(s', .)

    Each Q-value settles `q_weight / 2` below its target.
    """

    q_weight: NonNegative = 0.1
    optimizer: Optimizer = dataclasses.field(default_factory=_adam)

    def loss(self, prediction: jax.Array, target: jax.Array) -> jax.Array:
        return self.q_weight * prediction + (prediction - target) ** 2


@register_agent("dqn_clipped")
class DQNClippedAgent(DQNAgent):
    """DQNClipped (Co-Reyes et al. 2021).

        v = max Q_target(s', .),  y = r + gamma v,  delta = Q(s, a) - y
        loss = max(Q(s, a), delta^2 + y) + max(delta, gamma v^2)

    The last term reads the next value even at an ending.
    """

    optimizer: Optimizer = dataclasses.field(default_factory=_adam)

    def target(self, state: AgentState, batch: Transitions, key: jax.Array) -> Tree:
        best = self.zero_if_stuck(self.next_prediction(state, batch, key), batch.next_observation)
        return batch.reward + batch.discount * best, best

    def loss(self, prediction: jax.Array, target: Tree) -> jax.Array:
        y, best = target
        delta = prediction - y
        gamma = final_value(self.gamma)
        return jnp.maximum(prediction, delta**2 + y) + jnp.maximum(delta, gamma * best**2)
