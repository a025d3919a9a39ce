"""The soft actor-critic, for continuous, discrete and hybrid actions."""

import math
from typing import ClassVar, Literal

import jax
import jax.numpy as jnp

from agents.actor_critic.replay_actor_critic import ReplayActorCritic, critics_squared_error
from agents.agent import AgentState, Metrics, register_agent
from agents.components.actions import ActionDistribution
from agents.components.optimizers import Optimizer, partition
from agents.errors import InputError
from agents.networks.heads import PolicyHead
from agents.settings import Fixed, Fraction, Positive, Real, Stateful, Traced
from replay_memory.records import Transitions, Tree

TEMPERATURE = "log_temperature"


@register_agent("sac")
class SACAgent(ReplayActorCritic):
    """SAC (Haarnoja et al. 2018, "Soft Actor-Critic Algorithms and Applications").

        y = r + gamma (min_i Q_target_i(s', a') - alpha log pi(a'|s')),  a' ~ pi(.|s')
        critic_loss = sum_i (Q_i(s, a) - y)^2
        actor_loss = alpha log pi(a|s) - min_i Q_i(s, a),  a ~ pi(.|s)
        temperature_loss = -log(alpha) (log pi(a|s) + target_entropy)

    Discrete actions are summed over, not sampled (Christodoulou 2019). The continuous part of an
    action has one temperature alpha, and each discrete branch has another. With
    `learn_temperature`, they steer the continuous entropy to `target_entropy`, by default
    `target_entropy_per_dimension` for each dimension, and a branch's to `target_entropy_ratio` of
    the most that its legal choices allow.

    With `actor_reduction` 'mean', the actor raises the critics' mean, as in DroQ. With
    `log_std_range`, a tanh maps the log deviation between those two numbers, as in SimBa.
    """

    initial_temperature: Fixed[Positive] = 1.0
    learn_temperature: bool = True
    temperature_optimizer: Stateful[Optimizer | None] = None
    target_entropy: Traced[Real | None] = None
    target_entropy_per_dimension: Traced[Real] = -1.0
    target_entropy_ratio: Traced[Fraction] = 0.2
    actor_reduction: Literal["min", "mean"] = "min"
    log_std_range: Fixed[tuple[Real, ...]] = ()

    takes_discrete_actions: ClassVar[bool] = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if (ends := self.log_std_range) and not (len(ends) == 2 and ends[0] < ends[1]):
            raise InputError(
                f"{type(self).__name__}.log_std_range = {ends} must be a low and a higher number, "
                "such as (-10, 2)."
            )

    @property
    def actor(self) -> PolicyHead:
        return self.policy_head(std="output", log_std_range=self.log_std_range)

    def optimizer_of(self, role: str) -> Optimizer:
        optimizer = super().optimizer_of(role).without_decay(TEMPERATURE)
        if role == "critic" or not (self.actor_optimizer or self.temperature_optimizer):
            return optimizer
        of_temperature = self.temperature_optimizer or self.optimizer
        return partition(optimizer, of_temperature.without_decay(TEMPERATURE), TEMPERATURE)

    def init_params(self, key: jax.Array) -> Tree:
        count = len(self.layout.branches) + (1 if self.layout.num_continuous else 0)
        log_temperature = jnp.full(count, math.log(self.initial_temperature), jnp.float32)
        return {**super().init_params(key), TEMPERATURE: log_temperature}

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
            losses, metrics = self.actor_loss_on(params, state, batch, policy, actor_key)
            metrics = {"actor_loss": (batch.weight * losses).mean(), **metrics}
            return losses + self.temperature_loss(params, policy, actor_key), metrics

        moved, priorities, of_critics = self.critic_step(state, batch, critic_losses, key, step)
        moved, of_actor = self.actor_step_if_due(moved, batch, actor_losses, actor_key, step)
        return moved, priorities, of_critics | of_actor

    def next_prediction(
        self, state: AgentState, batch: Transitions, key: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        """Returns the target critics' outputs at (s', a'), and alpha log pi(a'|s') as [batch]."""
        _, for_actor = self.features(state.params, "actor", batch)
        _, for_critic = self.features(state.target_params, "critic", batch)
        policy = self.distribution(state.params, for_actor, batch.next_observation)
        action, log_prob = self.sample(policy, key)
        q = self.q_values(state.target_params, for_critic, action)
        return q, (jnp.exp(state.params[TEMPERATURE]) * log_prob).sum(-1)

    def next_value(self, state: AgentState, batch: Transitions, key: jax.Array) -> Tree:
        """The soft value (eq. 3), as [batch, sample]."""
        q, entropy_cost = self.next_prediction(state, batch, key)
        return self.target_q(q) - entropy_cost[:, None]

    def target(self, state: AgentState, batch: Transitions, next_value: Tree) -> Tree:
        return batch.reward[:, None] + batch.discount[:, None] * next_value

    def critic_loss(self, q: jax.Array, target: Tree) -> jax.Array:
        """Eq. 5 for one example, without its factor of a half, summed over the critics."""
        return critics_squared_error(q, target)

    def actor_loss(
        self, params: Tree, policy: ActionDistribution, features: jax.Array, key: jax.Array
    ) -> tuple[jax.Array, Metrics]:
        """Eq. 9."""
        action, log_prob = self.sample(policy, key)
        if self.actor_reduction == "mean":
            q = self.expectation(self.apply_critic(params, features, *action)).mean(1)
        else:
            q = self.actor_q(self.q_values(params, features, action))
        alpha = jax.lax.stop_gradient(jnp.exp(params[TEMPERATURE]))
        metrics = {"entropy": -log_prob.sum(-1).mean(), "temperature": alpha.mean()}
        return (alpha * log_prob).sum(-1) - q, metrics

    def temperature_loss(
        self, params: Tree, policy: ActionDistribution, key: jax.Array
    ) -> jax.Array | float:
        """Eq. 18 with log(alpha) for alpha. Its step is taken together with the actor's."""
        if not self.learn_temperature:
            return 0.0
        _, log_prob = self.sample(policy, key)
        shortfall = log_prob + self.target_entropies(policy)
        return -(params[TEMPERATURE] * jax.lax.stop_gradient(shortfall)).sum(-1)

    def sample(self, policy: ActionDistribution, key: jax.Array) -> tuple[Tree, jax.Array]:
        """Returns an action as the critics read it, and its log pi as [batch, temperature].

        The continuous part is drawn. Each branch has its probabilities and its expected log pi.
        """
        unsquashed, log_prob = policy.sample(key).continuous, -policy.branch_entropies()
        if self.layout.num_continuous:
            log_prob = jnp.column_stack([policy.squashed_log_density(unsquashed), log_prob])
        return (jnp.tanh(unsquashed), self.probabilities(policy)), log_prob

    def q_values(self, params: Tree, features: jax.Array, action: Tree) -> jax.Array:
        """Returns [batch, critic, output] values."""
        # The minimum over critics comes before the expectation over discrete actions.
        options = {"lowest": True} if self.layout.branches else {}
        return self.apply_critic(params, features, *action, **options)

    def target_q(self, q: jax.Array) -> jax.Array:
        """Turns `q_values` into the [batch, sample] values of a target."""
        return q.min(1)

    def actor_q(self, q: jax.Array) -> jax.Array:
        """Turns them into the [batch] values that the actor raises."""
        return self.expectation(q).min(1)

    def target_entropies(self, policy: ActionDistribution) -> jax.Array:
        targets = self.target_entropy_ratio * jnp.log(policy.legal.sum(-1))
        if not (count := self.layout.num_continuous):
            return targets
        of_continuous = self.target_entropy
        if of_continuous is None:
            of_continuous = self.target_entropy_per_dimension * count
        return jnp.column_stack([jnp.full(len(targets), of_continuous), targets])
