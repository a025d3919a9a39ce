"""Proximal policy optimisation."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp

from agents import spaces
from agents.actor_critic.actor_critic import ActorCritic, Role
from agents.agent import AgentState, Metrics, Mode, register_agent
from agents.components import statistics
from agents.components.optimizers import Adam, Optimizer, partition
from agents.components.schedules import Schedule, final_value, value_at
from agents.components.statistics import OBSERVATIONS, RETURNS
from agents.losses import clipped_surrogate_loss, lambda_returns
from agents.network_agent import RolloutNetworkAgent
from agents.networks import MLP, Network, ValueNetwork, choose_network
from agents.networks.heads import PolicyHead
from agents.networks.modes import differentiate
from agents.networks.torsos import has_own_layers
from agents.on_policy import next_values, starts_episode, steps_of
from agents.settings import (
    Count,
    Fixed,
    Fraction,
    Multiplier,
    NonNegative,
    Positive,
    Real,
    Size,
    Traced,
    with_defaults,
)
from replay_memory.devices import joined_steps
from replay_memory.moments import add_samples, deviation, no_moments, scale
from replay_memory.records import Step, Transitions, Tree
from replay_memory.views import zero_where


class PPOCarry(NamedTuple):
    memories: Tree  # The hidden states, under the name that stored runs and ONNX models have.
    discounted_return: jax.Array


class PPOExtras(NamedTuple):
    carry: PPOCarry
    log_prob: jax.Array
    value: jax.Array


class PPOExamples(NamedTuple):
    """Leaves lead with [sequence, time]. Without a recurrent cell, a sequence is one step."""

    observation: Tree
    is_first: jax.Array
    action: Tree
    extras: PPOExtras
    target: jax.Array
    transitions: Transitions | None = None

    @property
    def advantage(self) -> jax.Array:
        """GAE's estimate. See `PPOAgent.gae_targets`."""
        return self.target - self.extras.value


def _default_torso(cls: type[Network]) -> Network:
    own = {"hidden_sizes": (64, 64), "activation": "tanh"} if cls is MLP else {}
    return with_defaults(cls, initializer="orthogonal", **own)()


@register_agent("ppo")
class PPOAgent(RolloutNetworkAgent, ActorCritic):
    """PPO (Schulman et al. 2017) with the clipped objective, and linear heads on `network`.

        ratio = pi(a|s) / pi_old(a|s)
        loss = -min(ratio A, clip(ratio, 1 - clip_range, 1 + clip_range) A)
               + value_coefficient (V(s) - (A + V_old(s)))^2 - entropy_coefficient H(pi(.|s))

    A is the generalized advantage estimate (GAE), which `normalize_advantages` standardises in each
    minibatch of the policy's loss. Each rollout is learnt from for `num_epochs`.
    A shared encoder, the default for images, is trained by the whole loss. Updates on a rollout
    stop once the KL divergence passes 1.5 times `target_kl`. `normalize_rewards` divides rewards by
    the deviation of the discounted return. With `value_clip_range`, the value's loss is the larger
    of its own and that of V clipped to within this range of V_old.
    """

    optimizer: Optimizer = dataclasses.field(default_factory=with_defaults(Adam, epsilon=1e-5))
    max_gradient_norm: Traced[Positive | None] = 0.5
    rollout_length: Fixed[Size] = 2048
    minibatch_size: Count | None = 64
    num_epochs: Multiplier = 10
    gae_lambda: Traced[Fraction] = 0.95
    clip_range: Traced[NonNegative | Schedule] = 0.2
    entropy_coefficient: Traced[NonNegative | Schedule] = 0.0
    value_coefficient: Traced[NonNegative] = 0.5
    value_clip_range: Traced[NonNegative | None] = None
    target_kl: Positive | None = None
    initial_log_std: Fixed[Real] = 0.0
    normalize_advantages: bool = True
    normalize_rewards: Fixed[bool] = False

    def __post_init__(self) -> None:
        super().__post_init__()
        self._resolve(
            "network", choose_network(self.network, self.observation_space, _default_torso)
        )
        if self.share_features_extractor is None:
            has_image = spaces.has_image(self.observation_space)
            self._resolve("share_features_extractor", has_image and not self.why_not_shared)

    @property
    def torso(self) -> Network:
        assert self.network is not None
        return self.network

    def torso_of(self, role: Role) -> Network:
        """A role's own layers take the place of a plain MLP's, unless those are shared."""
        torso = super().torso_of(role)
        is_plain = isinstance(torso, MLP) and not has_own_layers(torso)
        is_replaced = is_plain and self.own_layers(role) and not self.share_features_extractor
        return torso.clone(hidden_sizes=()) if is_replaced else torso

    @property
    def actor(self) -> PolicyHead:
        return PolicyHead(
            layers=self.layers_of("actor", ValueNetwork(hidden_sizes=())).clone(output_gain=0.01),
            action_space=self.action_space,
            std="free",
            initial_log_std=self.initial_log_std,
        )

    @property
    def critic(self) -> Network:
        return self.layers_of("critic", ValueNetwork(hidden_sizes=())).clone(output_gain=1.0)

    @property
    def joint_optimizer(self) -> Optimizer:
        return partition(self.optimizer, self.actor_optimizer, "actor", "actor_encoder")

    def init_params(self, key: jax.Array) -> Tree:
        params = self.init_networks(key)
        if self.normalize_rewards:
            params = statistics.put(params, RETURNS, no_moments())
        return params

    def init_state(self, params: Tree) -> AgentState:
        return AgentState(params, optimizer_state=self.joint_optimizer.init(params), counters={})

    def init_carry(self, num_envs: int) -> PPOCarry:
        return PPOCarry(self.initial_hidden_states(num_envs), jnp.zeros(num_envs))

    def evaluate(self, params: Tree, observation: Tree, hidden_states: Tree) -> tuple[Tree, ...]:
        """Returns the action distribution, the value and the next hidden states."""
        for_actor, for_critic, hidden_states = self.encode_both(params, observation, hidden_states)
        policy = self.distribution(params, for_actor, observation)
        return policy, self.apply_critic(params, for_critic)[:, 0], hidden_states

    def act(
        self,
        params: Tree,
        carry: PPOCarry,
        observation: Tree,
        is_first: jax.Array,
        key: jax.Array,
        step: jax.Array,
        mode: Mode = Mode.TRAIN,
    ) -> tuple[Tree, Tree, Tree]:
        carry = zero_where(is_first, carry)
        policy, value, hidden_states = self.evaluate(params, observation, carry.memories)
        action = policy.sample(key) if mode in (Mode.TRAIN, Mode.SAMPLE) else policy.mode()
        extras = PPOExtras(carry, policy.log_prob(action), value) if mode is Mode.TRAIN else ()
        return self.layout.join(action), carry._replace(memories=hidden_states), extras

    def observe(self, carry: PPOCarry, reward: jax.Array) -> PPOCarry:
        discounted = final_value(self.gamma) * carry.discounted_return
        return carry._replace(discounted_return=discounted + reward)

    def readouts(self, params: Tree, carry: PPOCarry, observation: Tree) -> dict[str, Tree]:
        policy, value, _ = self.evaluate(params, observation, carry.memories)
        if self.normalize_rewards:
            value *= deviation(statistics.get(params, RETURNS))
        chances = {"probabilities": self.probabilities(policy)} if self.layout.branches else {}
        return {"value": value, **chances}

    def prepare(self, state: AgentState, rollout: Step) -> tuple[AgentState, PPOExamples]:
        """The examples keep the scale at which they were acted on, while the statistics move on."""
        old = state.params
        new = self.encoder.update_statistics(old, rollout.observation)
        if self.normalize_rewards:
            returns = self.observe(rollout.extras.carry, rollout.reward).discounted_return
            moments = add_samples(statistics.get(old, RETURNS), joined_steps(returns))
            new = statistics.put(new, RETURNS, moments)
            rollout = rollout._replace(reward=scale(moments, rollout.reward))
        examples = PPOExamples(
            observation=self.normalize(old, rollout.observation),
            is_first=starts_episode(rollout),
            action=rollout.action,
            extras=rollout.extras,
            target=self.gae_targets(old, rollout),
            transitions=self.auxiliary_batch(rollout),
        )
        return state._replace(params=new), self.as_sequences(examples)

    def gae_targets(self, params: Tree, rollout: Step) -> jax.Array:
        """Generalized advantage estimation (Schulman et al. 2016). Returns A[t] + V(s[t]).

            delta[t] = r[t] + gamma V(s[t + 1]) - V(s[t])
            A[t] = delta[t] + gamma gae_lambda A[t + 1], within an episode

        That sum is the TD(lambda) return, which is also the critic's target.
        """

        def value_after(step: Step) -> jax.Array:
            _, _, hidden = self.evaluate(params, step.observation, step.extras.carry.memories)
            _, value, _ = self.evaluate(params, step.next_observation, hidden)
            return jnp.asarray(value)

        after = next_values(rollout, rollout.extras.value, value_after)
        gamma = final_value(self.gamma)
        return lambda_returns(rollout.reward, after, rollout.ended, gamma, self.gae_lambda)

    def policy_loss(self, log_ratio: jax.Array, advantage: jax.Array, step: jax.Array) -> jax.Array:
        clip_range = value_at(self.clip_range, step)
        return clipped_surrogate_loss(jnp.exp(log_ratio), advantage, clip_range)

    def value_loss(self, value: jax.Array, batch: PPOExamples) -> jax.Array:
        loss = (value - batch.target) ** 2
        if (most := self.value_clip_range) is None:
            return loss
        clipped = batch.extras.value + jnp.clip(value - batch.extras.value, -most, most)
        return jnp.maximum(loss, (clipped - batch.target) ** 2)

    def loss(self, params: Tree, batch: PPOExamples, step: jax.Array) -> tuple[jax.Array, Metrics]:
        # The examples are normalised already.
        params = statistics.without(params, OBSERVATIONS)
        hidden = jax.tree.map(lambda leaf: leaf[:, 0], batch.extras.carry.memories)
        *features, _ = self.encode_both(params, batch.observation, hidden, batch.is_first)
        (for_actor, for_critic), batch = steps_of((features, batch))
        policy = self.distribution(params, for_actor, batch.observation)
        log_ratio = policy.log_prob(self.layout.split(batch.action)) - batch.extras.log_prob
        advantage = batch.advantage
        unexplained = advantage.var() / (batch.target.var() + 1e-8)
        if self.normalize_advantages and len(advantage) > 1:
            advantage = (advantage - advantage.mean()) / (advantage.std() + 1e-8)
        each = {
            "policy_loss": self.policy_loss(log_ratio, advantage, step),
            "value_loss": self.value_loss(self.apply_critic(params, for_critic)[:, 0], batch),
            "entropy": policy.entropy(),
            "kl": jnp.expm1(log_ratio) - log_ratio,
            "clip_fraction": jnp.abs(jnp.expm1(log_ratio)) > value_at(self.clip_range, step),
        }
        means = {name: values.mean() for name, values in each.items()}
        bonus = value_at(self.entropy_coefficient, step) * means["entropy"]
        loss = means["policy_loss"] + self.value_coefficient * means["value_loss"] - bonus
        return loss, {"loss": loss, "explained_variance": jnp.maximum(1 - unexplained, -1), **means}

    def update(
        self, state: AgentState, batch: PPOExamples, key: jax.Array, step: jax.Array
    ) -> tuple[AgentState, None, Metrics]:
        """Takes one minibatch's step. `on_policy.run_epochs` calls it through all the epochs."""

        def objective(params: Tree) -> tuple[jax.Array, Metrics]:
            loss, metrics = self.loss(params, batch, step)
            steps = steps_of(batch.transitions)
            auxiliary, own = self.weighted_auxiliary_loss(params, state, steps, key)
            return loss + auxiliary, {**metrics, **own}

        (_, metrics), gradients, params = differentiate(objective, state.params, key)
        params, optimizer_state, norm = self.joint_optimizer.apply(
            params, gradients, state.optimizer_state, step, self.max_gradient_norm
        )
        state = state._replace(params=params, optimizer_state=optimizer_state)
        return state, None, {**metrics, "gradient_norm": norm}

    def should_stop_early(self, metrics: Metrics) -> jax.Array | None:
        return None if self.target_kl is None else metrics["kl"] > 1.5 * self.target_kl
