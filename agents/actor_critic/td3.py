"""Deterministic policy gradients: TD3, and DDPG as TD3 without its three additions."""

import dataclasses
from typing import Annotated, ClassVar

import jax
import jax.numpy as jnp

from agents.actor_critic.actor_critic import ROLES, Role
from agents.actor_critic.replay_actor_critic import ReplayActorCritic, critics_squared_error
from agents.agent import AgentState, Metrics, register_agent
from agents.components.actions import ActionDistribution
from agents.components.noise import GaussianNoise, Noise
from agents.components.optimizers import Adam, Optimizer
from agents.networks.heads import PolicyHead
from agents.settings import Count, Count32, Fixed, Limit, NonNegative, Traced, with_defaults
from replay_memory.records import Transitions, Tree


@register_agent("td3")
class TD3Agent(ReplayActorCritic):
    """TD3 (Fujimoto et al. 2018).

        a' = clip(mu_target(s') + clip(target_noise N(0, 1), +-target_noise_clip), +-1)
        critic_loss = sum_i (Q_i(s, a) - (r + gamma min_j Q_target_j(s', a')))^2
        actor_loss = -Q_1(s, mu(s)), every policy_delay updates

    Noise is in the agent's units, where actions span [-1, 1].
    """

    optimizer: Optimizer = dataclasses.field(
        default_factory=with_defaults(Adam, learning_rate=1e-3)
    )
    noise: Noise | None = dataclasses.field(default_factory=GaussianNoise)
    policy_delay: Count32 = 2
    target_noise: Traced[NonNegative] = 0.2
    target_noise_clip: Traced[NonNegative] = 0.5

    hidden_sizes: ClassVar[tuple[int, ...]] = (400, 300)
    roles_with_targets: ClassVar[tuple[Role, ...]] = ROLES

    @property
    def actor(self) -> PolicyHead:
        return self.policy_head(std="none")

    def update(
        self, state: AgentState, batch: Transitions, key: jax.Array, step: jax.Array
    ) -> tuple[AgentState, jax.Array, Metrics]:
        target_key, actor_key = jax.random.split(key)
        examples = self.for_targets(batch)

        def critic_losses(params: Tree) -> tuple[jax.Array, jax.Array]:
            q, next_value = self.critic_values(params, state, examples, target_key)
            target = jax.lax.stop_gradient(self.target(state, examples, next_value))
            return jax.vmap(self.critic_loss)(q, target), q

        def actor_losses(params: Tree, state: AgentState, policy: ActionDistribution) -> Tree:
            return self.actor_loss_on(params, state, batch, policy, actor_key)

        moved, priorities, of_critics = self.critic_step(state, batch, critic_losses, key, step)
        moved, of_actor = self.actor_step_if_due(moved, batch, actor_losses, actor_key, step)
        return moved, priorities, of_critics | of_actor

    def smooth(self, continuous: jax.Array, key: jax.Array) -> jax.Array:
        noise = self.target_noise * jax.random.normal(key, continuous.shape)
        limit = self.target_noise_clip
        return jnp.clip(continuous + jnp.clip(noise, -limit, limit), -1.0, 1.0)

    def next_action(self, state: AgentState, batch: Transitions, key: jax.Array) -> jax.Array:
        _, features = self.features(state.target_params, "actor", batch)
        policy = self.distribution(state.target_params, features, batch.next_observation)
        return self.smooth(jnp.tanh(policy.mean), key)

    def next_prediction(self, state: AgentState, batch: Transitions, key: jax.Array) -> jax.Array:
        """Returns the target critics' outputs at (s', a')."""
        _, features = self.features(state.target_params, "critic", batch)
        return self.q_values(state.target_params, features, self.next_action(state, batch, key))

    def next_value(self, state: AgentState, batch: Transitions, key: jax.Array) -> Tree:
        return self.next_prediction(state, batch, key).min(1)

    def target(self, state: AgentState, batch: Transitions, next_value: Tree) -> Tree:
        return batch.reward[:, None] + batch.discount[:, None] * next_value

    def critic_loss(self, q: jax.Array, target: Tree) -> jax.Array:
        return critics_squared_error(q, target)

    def q_values(self, params: Tree, features: jax.Array, action: jax.Array) -> jax.Array:
        """Returns the [batch, critic, output] values of flat continuous actions."""
        return self.apply_critic(params, features, action, jnp.zeros((len(action), 0)))

    def actor_loss(
        self, params: Tree, policy: ActionDistribution, features: jax.Array, key: jax.Array
    ) -> tuple[jax.Array, Metrics]:
        q = self.expectation(self.q_values(params, features, jnp.tanh(policy.mean)))
        return -q[:, 0], {}


@register_agent("ddpg")
class DDPGAgent(TD3Agent):
    """DDPG (Lillicrap et al. 2016): one critic, no delay and no target smoothing.

    critic_loss = (Q(s, a) - (r + gamma Q_target(s', mu_target(s'))))^2
    actor_loss = -Q(s, mu(s))
    """

    num_critics: Fixed[Annotated[Count, Limit(100)]] = 1
    policy_delay: Count32 = 1
    target_noise: Traced[NonNegative] = 0.0
