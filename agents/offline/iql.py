"""Offline Q-learning that never asks a critic about an action outside the data."""

from typing import ClassVar

import jax
import jax.numpy as jnp

from agents.actor_critic.replay_actor_critic import ReplayActorCritic, critics_squared_error
from agents.agent import AgentState, Metrics, register_agent
from agents.components import statistics
from agents.components.actions import ActionDistribution
from agents.networks import ValueNetwork, modes
from agents.networks.heads import PolicyHead
from agents.settings import Fraction, Natural, NonNegative, Positive, Traced
from replay_memory.records import Transitions, Tree


@register_agent("iql")
class IQLAgent(ReplayActorCritic):
    """IQL (Kostrikov et al. 2022). With u = min_i Q_target_i(s, a) - V(s) for the dataset's a:

        value_loss = |expectile - 1(u < 0)| u^2
        critic_loss = sum_i (Q_i(s, a) - (r + gamma V(s')))^2
        actor_loss = -min(exp(beta u), max_weight) log pi(a|s)

    V takes its step first, and the others use the new V. It has the critics' layers and optimizer,
    and reads the target critics' encoder. The policy is a Gaussian whose mean passes through a
    tanh. u is not normalised, so `beta` depends on the scale of the rewards.
    """

    expectile: Traced[Fraction] = 0.7
    beta: Traced[NonNegative] = 3.0
    max_weight: Traced[Positive] = 100.0
    min_replay_history: Natural = 0

    default_initializer: ClassVar[str] = "orthogonal"

    @property
    def actor(self) -> PolicyHead:
        return self.policy_head(std="free", log_std_range=(-5.0, 2.0), bounds_mean=True)

    @property
    def value_network(self) -> ValueNetwork:
        return self.networks_of("critic").layers

    def squash(self, continuous: jax.Array) -> jax.Array:
        return continuous

    def init_params(self, key: jax.Array) -> Tree:
        key, value_key = jax.random.split(key)
        params = super().init_params(key)
        features, _ = self.encode(params, "critic", self.blank_observation(), None)
        return statistics.add(
            params, "value", modes.init_params(self.value_network, value_key, features)
        )

    def weights_of(self, role: str, params: Tree) -> Tree:
        if role == "value":
            return {"value": params["value"]}
        return {n: part for n, part in super().weights_of(role, params).items() if n != "value"}

    def init_state(self, params: Tree) -> AgentState:
        state, own = (
            super().init_state(params),
            self.optimizer.init(self.weights_of("value", params)),
        )
        return state._replace(optimizer_state={**state.optimizer_state, "value": own})

    def value(self, params: Tree, features: jax.Array) -> jax.Array:
        return jnp.asarray(modes.apply(self.value_network, params, "value", features))

    def advantage(self, params: Tree, state: AgentState, batch: Transitions) -> jax.Array:
        features, _ = self.features(state.target_params, "critic", batch)
        q = self.apply_critic(state.target_params, features, *self.critic_action(batch.action))
        return q.min((1, 2)) - self.value(params, features)[:, 0]

    def next_value(self, state: AgentState, batch: Transitions, key: jax.Array) -> jax.Array:
        _, features = self.features(state.target_params, "critic", batch)
        return self.value(state.params, features)

    def update(
        self, state: AgentState, batch: Transitions, key: jax.Array, step: jax.Array
    ) -> tuple[AgentState, jax.Array, Metrics]:
        value_key, (target_key, actor_key) = jax.random.fold_in(key, 1 << 29), jax.random.split(key)
        examples = self.for_targets(batch)

        def value_objective(params: Tree) -> tuple[jax.Array, jax.Array]:
            u = self.advantage(params, state, batch)
            loss = (batch.weight * jnp.abs(self.expectile - (u < 0)) * u**2).mean()
            return loss, loss

        valued, value_loss, _ = self.role_step(state, "value", value_objective, value_key, step)

        def critic_losses(params: Tree) -> tuple[jax.Array, jax.Array]:
            q, next_value = self.critic_values(params, valued, examples, target_key)
            target = examples.reward[:, None] + examples.discount[:, None] * next_value
            return jax.vmap(critics_squared_error)(q, jax.lax.stop_gradient(target)), q

        def actor_losses(params: Tree, state: AgentState, policy: ActionDistribution) -> Tree:
            weight = jnp.exp(self.beta * self.advantage(state.params, state, batch))
            weight = jnp.minimum(weight, self.max_weight)
            log_prob = policy.log_prob(self.layout.split(batch.action))
            return -weight * log_prob, {"weight": weight.mean()}

        moved, priorities, of_critics = self.critic_step(valued, batch, critic_losses, key, step)
        moved, of_actor = self.actor_step_if_due(moved, batch, actor_losses, actor_key, step)
        return moved, priorities, {**of_critics, **of_actor, "value_loss": value_loss}
