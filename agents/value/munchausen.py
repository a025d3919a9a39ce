"""Q-learning that adds the scaled log-policy to the reward."""

import dataclasses
from typing import Annotated

import jax
import jax.numpy as jnp

from agents.agent import AgentState, register_agent
from agents.components.optimizers import Optimizer
from agents.off_policy import Horizon
from agents.settings import Fraction, Positive, Range, Real
from agents.value.dqn import DQNAgent
from agents.value.implicit_quantile import ImplicitQuantileAgent
from agents.value.quantile import quantile_adam
from agents.value.value_agent import take
from replay_memory.records import Transitions, Tree


@register_agent("munchausen")
class MunchausenAgent(DQNAgent):
    """M-DQN (Vieillard et al. 2020). Its tau is `temperature`, and its l0 is `log_clip`.

        pi = softmax(Q_target / temperature)
        y = r + alpha clip(temperature log pi(a|s), log_clip, 0)
            + gamma sum_a' pi(a'|s') (Q_target(s', a') - temperature log pi(a'|s'))
        loss = huber(Q(s, a) - y)

    The target network gives the policy, unless `online_bonus` hands the bonus to the online one,
    or `double_dqn` the next action's probabilities.
    """

    temperature: Positive = 0.03
    alpha: Fraction = 0.9
    log_clip: Annotated[Real, Range(lambda x: x <= 0, "of 0 or less")] = -1.0
    online_bonus: bool = False
    optimizer: Optimizer = dataclasses.field(default_factory=quantile_adam)

    def log_policy(self, params: Tree, observation: Tree, key: jax.Array) -> jax.Array:
        q = self.q_values(params, observation, key)
        return jax.nn.log_softmax(self.mask(q / self.temperature, observation))

    def next_values(self, params: Tree, observation: Tree, key: jax.Array) -> jax.Array:
        """Returns [batch, action, sample] values."""
        return self.q_values(params, observation, key)[..., None]

    def target(self, state: AgentState, batch: Transitions, key: jax.Array) -> jax.Array:
        bonus_params = state.params if self.online_bonus else state.target_params
        policy_params = state.params if self.double_dqn else state.target_params
        log_pi = take(self.log_policy(bonus_params, batch.observation, key), batch.action)
        bonus = self.alpha * jnp.clip(self.temperature * log_pi, self.log_clip, 0.0)
        log_pi = self.log_policy(policy_params, batch.next_observation, key)[..., None]
        z = self.next_values(state.target_params, batch.next_observation, key)
        soft_value = (jnp.exp(log_pi) * (z - self.temperature * log_pi)).sum(1)
        return jnp.asarray((batch.reward + bonus)[:, None] + batch.discount[:, None] * soft_value)

    def loss(self, prediction: Tree, target: jax.Array) -> jax.Array:
        return super().loss(prediction, target[0])


@register_agent("munchausen_iqn")
class MunchausenIQNAgent(MunchausenAgent, ImplicitQuantileAgent):
    """M-IQN (Vieillard et al. 2020): the same target, on samples of the return.

    y_j = M-DQN's y, with Z_target(s', a', tau'_j) for Q_target(s', a')
    loss = IQN's quantile loss of Z(s, a, tau_i) towards y_j
    """

    update_horizon: Horizon = 1

    def next_values(self, params: Tree, observation: Tree, key: jax.Array) -> jax.Array:
        own_key = jax.random.fold_in(key, 1 << 31)
        return self.quantiles(params, observation, own_key, self.num_tau_prime_samples).values

    def loss(self, prediction: Tree, target: jax.Array) -> jax.Array:
        return ImplicitQuantileAgent.loss(self, prediction, target)
