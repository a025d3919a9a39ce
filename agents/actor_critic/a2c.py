"""The synchronous advantage actor-critic."""

import dataclasses

import jax

from agents.actor_critic.ppo import PPOAgent
from agents.agent import register_agent
from agents.components.optimizers import Optimizer, RMSProp
from agents.settings import Count, Fixed, Fraction, Multiplier, Size, Traced, with_defaults


@register_agent("a2c")
class A2CAgent(PPOAgent):
    """A2C (Mnih et al. 2016): one plain policy-gradient step on each short rollout.

    loss = -A log pi(a|s) + value_coefficient (V(s) - G)^2 - entropy_coefficient H(pi(.|s))
    A = G - V(s), where G is the rollout's bootstrapped return
    """

    optimizer: Optimizer = dataclasses.field(
        default_factory=with_defaults(RMSProp, learning_rate=7e-4, decay=0.99, centered=False)
    )
    rollout_length: Fixed[Size] = 5
    sequence_length: Fixed[Multiplier] = 5
    minibatch_size: Count | None = None
    num_epochs: Multiplier = 1
    gae_lambda: Traced[Fraction] = 1.0
    normalize_advantages: bool = False

    def policy_loss(self, log_ratio: jax.Array, advantage: jax.Array, step: jax.Array) -> jax.Array:
        return -log_ratio * advantage
