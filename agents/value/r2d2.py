"""Recurrent Q-learning from prioritized sequences."""

import dataclasses
from typing import Annotated, Literal

import jax
import jax.numpy as jnp

from agents.agent import AgentState, register_agent
from agents.components.optimizers import Adam, Optimizer
from agents.components.schedules import Schedule
from agents.networks import Cell, QNetwork
from agents.networks.recurrence import CellName
from agents.replay import ReplayBuffer
from agents.settings import (
    Count,
    Fixed,
    Fraction,
    Limit,
    Multiplier,
    Natural,
    NonNegative,
    Positive,
    Size,
    Traced,
    with_defaults,
)
from agents.value.dqn import DQNAgent
from replay_memory.records import Transitions

_replay = with_defaults(
    ReplayBuffer,
    batch_size=64 * 80,
    priority_exponent=0.9,
    importance_exponent=0.6,
    max_priority_weight=0.9,
    sequence_period=40,
)


@register_agent("r2d2")
class R2D2Agent(DQNAgent):
    """R2D2 (Kapturowski et al. 2019).

        y = h(r + gamma h^-1(Q_target(s', argmax Q(s', .)))),  with n-step r, gamma and s'
        h(x) = sign(x) (sqrt(|x| + 1) - 1) + rescaling_epsilon x
        loss = sum_t (Q(s_t, a_t) - y_t)^2 / 2, over a sequence
        priority = 0.9 max_t |Q - y| + 0.1 mean_t |Q - y|

    Both networks start from the stored hidden state, and burn in apart. Environment i of N explores
    with epsilon^(1 + epsilon_spread i / (N - 1)). A policy's Q-values are on h's scale.
    Unlike the paper's, the head reads the torso's features beside the cell's, and a sequence runs
    on into the next episode, so that it needs no padding.
    """

    recurrent: Fixed[CellName | Cell | None] = "lstm"
    memory_size: Fixed[Size] = 512
    head_size: Fixed[Size] = 512
    sequence_length: Fixed[Multiplier] = 80
    burn_in: Fixed[Annotated[Natural, Limit(100_000)]] = 40
    previous_action: Fixed[bool] = True
    dueling: Fixed[bool] = True
    double_dqn: bool = True
    gamma: Traced[Fraction | Schedule] = 0.997
    update_horizon: Fixed[Multiplier | Schedule] = 5
    rescaling_epsilon: Fixed[NonNegative] = 1e-3
    epsilon_train: Traced[Fraction | Schedule] = 0.4
    epsilon_decay_period: Natural = 0
    epsilon_spread: Traced[NonNegative] = 7.0
    replay: ReplayBuffer = dataclasses.field(default_factory=_replay)
    replay_scheme: Fixed[Literal["uniform", "prioritized"]] = "prioritized"
    # Each step is learnt from 1.5 times, and the target is copied every 2,500 updates.
    update_period: Count = 3_413
    target_update_period: Count = 2_500 * 3_413
    max_gradient_norm: Traced[Positive | None] = 40.0
    optimizer: Optimizer = dataclasses.field(
        default_factory=with_defaults(Adam, learning_rate=1e-4, epsilon=1e-3)
    )

    @property
    def q_network(self) -> QNetwork:
        return super().q_network.clone(head_size=self.head_size)

    def epsilons(self, step: jax.Array, num_envs: int) -> jax.Array:
        exponents = 1 + self.epsilon_spread * jnp.linspace(0, 1, num_envs)
        return super().epsilons(step, num_envs) ** exponents

    def rescale(self, x: jax.Array) -> jax.Array:
        return jnp.sign(x) * (jnp.sqrt(jnp.abs(x) + 1) - 1) + self.rescaling_epsilon * x

    def unscale(self, x: jax.Array) -> jax.Array:
        """Inverts `rescale`, in a form that keeps its precision."""
        u = jnp.abs(x) + 1 + self.rescaling_epsilon
        v = 2 * u / (1 + jnp.sqrt(1 + 4 * self.rescaling_epsilon * u))
        return jnp.sign(x) * (v**2 - 1)

    def target(self, state: AgentState, batch: Transitions, key: jax.Array) -> jax.Array:
        next_value = self.unscale(self.next_prediction(state, batch, key))
        return self.rescale(batch.reward + batch.discount * next_value)

    def loss(self, prediction: jax.Array, target: jax.Array) -> jax.Array:
        """The mean of these over a sequence's steps is the sum above."""
        return self.sequence_length * (prediction - target) ** 2 / 2

    def priority(self, loss: jax.Array, prediction: jax.Array, target: jax.Array) -> jax.Array:
        return jnp.abs(prediction - target)
