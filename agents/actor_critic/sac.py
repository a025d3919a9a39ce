"""The soft actor-critic, for real, discrete and hybrid actions."""

import math
from typing import ClassVar

import jax
import jax.numpy as jnp

from agents.actor_critic.replay_base import ReplayActorCritic
from agents.agent import AgentState, Metrics, register_agent
from agents.components.actions import ActionDistribution
from agents.networks.heads import PolicyHead
from agents.settings import Fixed, Fraction, Positive, Real, Traced
from replay_memory.records import Transitions, Tree


@register_agent("sac")
class SACAgent(ReplayActorCritic):
    """SAC (Haarnoja et al. 2018). Choices are summed over, not sampled (Christodoulou 2019).

    The reals have one temperature and each branch has another. With `learn_temperature` they steer
    the reals' entropy to `target_entropy`, by default minus their number, and a branch's to
    `target_entropy_ratio` of the most that its legal choices allow.
    """

    initial_temperature: Fixed[Positive] = 1.0
    learn_temperature: bool = True
    target_entropy: Traced[Real | None] = None
    target_entropy_ratio: Traced[Fraction] = 0.2

    takes_discrete_actions: ClassVar[bool] = True

    @property
    def actor(self) -> PolicyHead:
        return PolicyHead(layers=self.layers, action_space=self.action_space, std="output")

    def init_params(self, key: jax.Array) -> Tree:
        count = bool(self.layout.num_continuous) + len(self.layout.branches)
        log_temperature = jnp.full(count, math.log(self.initial_temperature), jnp.float32)
        return {**super().init_params(key), "log_temperature": log_temperature}

    def evaluate_policy(
        self, params: Tree, policy: ActionDistribution, features: jax.Array, key: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        """Returns the critics' values for the policy, and its entropy under each temperature."""
        continuous, entropies = policy.sample(key).continuous, policy.branch_entropies()
        if self.layout.num_continuous:
            entropies = jnp.column_stack([-policy.squashed_log_density(continuous), entropies])
        inputs = features, jnp.tanh(continuous), self.probabilities(policy)
        # The minimum over critics comes before the expectation over choices.
        options = {"lowest": True} if self.layout.branches else {}
        return self.apply_critic(params, *inputs, **options), entropies

    def target_q(self, q: jax.Array) -> jax.Array:
        """Turns [batch, critic, output] values into the [batch, sample] ones of a target."""
        return q.min(1)

    def actor_q(self, q: jax.Array) -> jax.Array:
        """Turns them into what the actor raises."""
        return q.min((1, 2))

    def next_value(self, state: AgentState, batch: Transitions, key: jax.Array) -> jax.Array:
        _, for_actor = self.features(state.params, "actor", batch)
        _, for_critic = self.features(state.target_params, "critic", batch)
        policy = self.distribution(state.params, for_actor, batch.next_observation)
        q, entropies = self.evaluate_policy(state.target_params, policy, for_critic, key)
        bonus = (jnp.exp(state.params["log_temperature"]) * entropies).sum(-1, keepdims=True)
        return self.target_q(q) + bonus

    def actor_loss(
        self, params: Tree, policy: ActionDistribution, features: jax.Array, key: jax.Array
    ) -> tuple[jax.Array, Metrics]:
        q, entropies = self.evaluate_policy(params, policy, features, key)
        temperature = jax.lax.stop_gradient(jnp.exp(params["log_temperature"]))
        loss = -self.actor_q(q) - (temperature * entropies).sum(-1)
        if self.learn_temperature:
            excess = jax.lax.stop_gradient(entropies - self.target_entropies(policy))
            steering = (params["log_temperature"] * excess).sum(-1)
            # Only its gradient is wanted, so that the log shows the actor's own loss.
            loss += steering - jax.lax.stop_gradient(steering)
        return loss, {"entropy": entropies.sum(-1).mean(), "temperature": temperature.mean()}

    def target_entropies(self, policy: ActionDistribution) -> jax.Array:
        targets = self.target_entropy_ratio * jnp.log(policy.legal.sum(-1))
        if not (count := self.layout.num_continuous):
            return targets
        of_continuous = -count if self.target_entropy is None else self.target_entropy
        return jnp.column_stack([jnp.full(len(targets), of_continuous), targets])
