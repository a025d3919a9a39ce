"""Deterministic policy gradients: TD3, and DDPG as TD3 without its three additions."""

import dataclasses
from typing import Annotated, ClassVar

import jax
import jax.numpy as jnp

from agents.actor_critic.base import ROLES, Role
from agents.actor_critic.replay_base import ReplayActorCritic
from agents.agent import AgentState, Metrics, register_agent
from agents.components.actions import ActionDistribution
from agents.components.noise import GaussianNoise, Noise
from agents.components.optimizers import Adam, Optimizer
from agents.networks.heads import PolicyHead
from agents.settings import Count, Count32, Fixed, Limit, NonNegative, Traced, with_defaults
from replay_memory.records import Transitions, Tree


@register_agent("td3")
class TD3Agent(ReplayActorCritic):
    """TD3 (Fujimoto et al. 2018). Noise is in the agent's units, where actions span [-1, 1]."""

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
        return PolicyHead(layers=self.layers, action_space=self.action_space, std="none")

    def smooth(self, continuous: jax.Array, key: jax.Array) -> jax.Array:
        noise, limit = (
            self.target_noise * jax.random.normal(key, continuous.shape),
            self.target_noise_clip,
        )
        return jnp.clip(continuous + jnp.clip(noise, -limit, limit), -1.0, 1.0)

    def next_value(self, state: AgentState, batch: Transitions, key: jax.Array) -> jax.Array:
        target = state.target_params
        for_actor, for_critic = (self.features(target, role, batch)[1] for role in ROLES)
        policy = self.distribution(target, for_actor, batch.next_observation)
        continuous = self.smooth(jnp.tanh(policy.mean), key)
        return self.apply_critic(target, for_critic, continuous, self.probabilities(policy)).min(1)

    def actor_loss(
        self, params: Tree, policy: ActionDistribution, features: jax.Array, key: jax.Array
    ) -> tuple[jax.Array, Metrics]:
        q = self.apply_critic(params, features, jnp.tanh(policy.mean), self.probabilities(policy))
        return -q[:, 0, 0], {}


@register_agent("ddpg")
class DDPGAgent(TD3Agent):
    """DDPG (Lillicrap et al. 2016): one critic, no delay and no target smoothing."""

    num_critics: Fixed[Annotated[Count, Limit(100)]] = 1
    policy_delay: Count32 = 1
    target_noise: Traced[NonNegative] = 0.0
