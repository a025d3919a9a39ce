"""Deterministic policy gradients: TD3, and DDPG as TD3 without its three additions."""

import dataclasses
from typing import Annotated, ClassVar

import jax
import jax.numpy as jnp

from agents.actor_critic.base import ROLES, Role
from agents.actor_critic.replay_base import ReplayActorCritic, critics_squared_error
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
        layers = self.layers_of("actor", self.layers)
        return PolicyHead(layers=layers, action_space=self.action_space, std="none")

    def smooth(self, continuous: jax.Array, key: jax.Array) -> jax.Array:
        noise = self.target_noise * jax.random.normal(key, continuous.shape)
        limit = self.target_noise_clip
        return jnp.clip(continuous + jnp.clip(noise, -limit, limit), -1.0, 1.0)

    def next_value(self, state: AgentState, batch: Transitions, key: jax.Array) -> jax.Array:
        target = state.target_params
        _, for_actor = self.features(target, "actor", batch)
        _, for_critic = self.features(target, "critic", batch)
        policy = self.distribution(target, for_actor, batch.next_observation)
        continuous = self.smooth(jnp.tanh(policy.mean), key)
        return self.apply_critic(target, for_critic, continuous, self.probabilities(policy)).min(1)

    def critic_loss(self, q: jax.Array, target: jax.Array) -> jax.Array:
        return critics_squared_error(q, target)

    def actor_loss(
        self, params: Tree, policy: ActionDistribution, features: jax.Array, key: jax.Array
    ) -> tuple[jax.Array, Metrics]:
        q = self.apply_critic(params, features, jnp.tanh(policy.mean), self.probabilities(policy))
        first_critic = q[:, 0, 0]
        return -first_critic, {}


@register_agent("ddpg")
class DDPGAgent(TD3Agent):
    """DDPG (Lillicrap et al. 2016): one critic, no delay and no target smoothing.

    critic_loss = (Q(s, a) - (r + gamma Q_target(s', mu_target(s'))))^2
    actor_loss = -Q(s, mu(s))
    """

    num_critics: Fixed[Annotated[Count, Limit(100)]] = 1
    policy_delay: Count32 = 1
    target_noise: Traced[NonNegative] = 0.0
