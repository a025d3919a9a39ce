"""Proximal policy optimisation."""

import dataclasses
from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp

from agents import spaces
from agents.actor_critic.actor_critic import ActorCritic, RoleNetworks
from agents.agent import AgentState, Metrics, Mode, register_agent
from agents.components import statistics
from agents.components.actions import ActionDistribution
from agents.components.optimizers import Adam, Optimizer, partition
from agents.components.schedules import Schedule, final_value, value_at
from agents.components.statistics import OBSERVATIONS, RETURNS
from agents.errors import InputError
from agents.losses import clipped_surrogate_loss, lambda_returns
from agents.multi_agent.central import CENTRAL
from agents.network_agent import RolloutNetworkAgent, with_memories
from agents.networks import MLP, Network, ValueNetwork, choose_network, torsos
from agents.networks.heads import PolicyHead
from agents.on_policy import starts_episode, steps_of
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
    head_values: Mapping[str, jax.Array] = {}


class PPOExamples(NamedTuple):
    """Leaves lead with [sequence, time]. Without a recurrent cell, a sequence is one step."""

    observation: Tree
    is_first: jax.Array
    action: Tree
    extras: PPOExtras
    target: jax.Array
    head_targets: Mapping[str, jax.Array] = {}
    fields: Mapping[str, Tree] = {}
    combined_advantage: jax.Array | None = None
    transitions: Transitions | None = None
    hidden_states: Tree = None  # [sequence], from before the first step of each.

    @property
    def advantage(self) -> jax.Array:
        """What `PPOAgent.advantage` gave. GAE's own estimate is not stored twice."""
        if self.combined_advantage is None:
            return self.target - self.extras.value
        return self.combined_advantage


# The name of the task's own value, beside those of the `value_heads`.
REWARD = "reward"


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
    of its own and that of V clipped to within this range of V_old. Each of `value_heads` is a
    further output of the critic, which learns the return of its `head_reward` in the same way.
    With `central_critic` it is MAPPO (Yu et al. 2022): in a game, V also reads the game's state, or
    else all the players' observations.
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
    value_heads: Fixed[tuple[str, ...]] = ()
    central_critic: Fixed[bool] = False

    def __post_init__(self) -> None:
        super().__post_init__()
        is_widened = CENTRAL in getattr(self.observation_space, "spaces", ())
        if self.central_critic and is_widened and CENTRAL not in self.critic_only:
            self.set_field("critic_only", (*self.critic_only, CENTRAL))
        self.set_field(
            "network", choose_network(self.network, self.observation_space, _default_torso)
        )
        if self.share_features_extractor is None:
            has_image = spaces.has_image(self.observation_space)
            self.set_field("share_features_extractor", has_image and not self.why_not_shared)
        if len(set(self.value_names)) < len(self.value_names):
            raise InputError(
                f"{type(self).__name__}.value_heads = {self.value_heads} names the heads beside "
                f"that of the {REWARD!r}. List each once, and leave that one out."
            )

    @property
    def why_not_shared(self) -> str | None:
        return "central_critic" if self.central_critic else super().why_not_shared

    @property
    def value_names(self) -> tuple[str, ...]:
        return REWARD, *self.value_heads

    def default_networks(self, has_own_layers: bool) -> RoleNetworks:
        """A role's own layers take the place of a plain MLP's, unless those are shared."""
        torso = self.network
        assert torso is not None
        is_plain = isinstance(torso, MLP) and not torsos.has_own_layers(torso)
        if is_plain and has_own_layers and not self.share_features_extractor:
            torso = torso.clone(hidden_sizes=())
        return RoleNetworks(torso, ValueNetwork(hidden_sizes=()))

    @property
    def actor(self) -> PolicyHead:
        return PolicyHead(
            layers=self.networks_of("actor").layers.clone(output_gain=0.01),
            action_space=self.action_space,
            std="free",
            initial_log_std=self.initial_log_std,
        )

    @property
    def critic(self) -> Network:
        layers = self.networks_of("critic").layers
        return layers.clone(output_gain=1.0, num_outputs=len(self.value_names))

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

    def values(self, params: Tree, features: jax.Array) -> dict[str, jax.Array]:
        """Returns the critic's [batch] outputs, by their `value_names`."""
        outputs = self.apply_critic(params, features)
        return {name: outputs[:, index] for index, name in enumerate(self.value_names)}

    def evaluate(self, params: Tree, observation: Tree, hidden_states: Tree) -> tuple[Tree, ...]:
        """Returns the action distribution, the values and the next hidden states."""
        features, hidden_states = self.encode_all(params, observation, hidden_states)
        policy = self.distribution(params, features["actor"], observation)
        return policy, self.values(params, features["critic"]), hidden_states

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
        policy, values, hidden_states = self.evaluate(params, observation, carry.memories)
        action = policy.sample(key) if mode in (Mode.TRAIN, Mode.SAMPLE) else policy.mode()
        extras: Tree = ()
        if mode is Mode.TRAIN:
            stored = carry._replace(memories=self.stored_hidden_states(carry.memories))
            extras = PPOExtras(stored, policy.log_prob(action), values.pop(REWARD), values)
        return self.layout.join(action), carry._replace(memories=hidden_states), extras

    def observe(self, carry: PPOCarry, reward: jax.Array) -> PPOCarry:
        discounted = final_value(self.gamma) * carry.discounted_return
        return carry._replace(discounted_return=discounted + reward)

    def readouts(self, params: Tree, carry: PPOCarry, observation: Tree) -> dict[str, Tree]:
        policy, values, _ = self.evaluate(params, observation, carry.memories)
        value = values[REWARD]
        if self.normalize_rewards:
            value *= deviation(statistics.get(params, RETURNS))
        chances = {"probabilities": self.probabilities(policy)} if self.layout.branches else {}
        return {"value": value, **chances}

    def prepare(self, state: AgentState, rollout: Step) -> tuple[AgentState, PPOExamples]:
        """The examples keep the scale at which they were acted on, while the statistics move on."""
        old = state.params
        new = self.encoder.update_statistics(old, rollout.observation)
        rewards = {name: self.head_reward(name, state, rollout) for name in self.value_heads}
        rewards[REWARD] = rollout.reward
        if self.normalize_rewards:
            returns = self.observe(rollout.extras.carry, rollout.reward).discounted_return
            moments = add_samples(statistics.get(old, RETURNS), joined_steps(returns))
            new = statistics.put(new, RETURNS, moments)
            rewards[REWARD] = scale(moments, rollout.reward)
        values = {REWARD: rollout.extras.value, **rollout.extras.head_values}
        targets = self.gae_targets(old, rollout, rewards, values)
        advantages = {name: targets[name] - values[name] for name in values}
        advantage = self.advantage(state, rollout, advantages)
        fields = self.example_fields(state, rollout)
        self._check_shapes(rollout, {"advantage": advantage}, fields)
        examples = PPOExamples(
            observation=self.normalize(old, rollout.observation),
            is_first=starts_episode(rollout),
            action=rollout.action,
            extras=with_memories(rollout, None).extras,
            target=targets.pop(REWARD),
            head_targets=targets,
            fields=fields,
            combined_advantage=None if advantage is advantages[REWARD] else advantage,
            transitions=self.auxiliary_batch(rollout._replace(reward=rewards[REWARD])),
        )
        examples = self.as_sequences(examples)
        hidden_states = self.first_hidden_states(rollout)
        return state._replace(params=new), examples._replace(hidden_states=hidden_states)

    def gae_targets(
        self, params: Tree, rollout: Step, rewards: dict[str, Tree], values: dict[str, Tree]
    ) -> dict[str, jax.Array]:
        """Generalized advantage estimation (Schulman et al. 2016). Returns each A[t] + V(s[t]).

            delta[t] = r[t] + gamma V(s[t + 1]) - V(s[t])
            A[t] = delta[t] + gamma gae_lambda A[t + 1], within an episode

        That sum is the TD(lambda) return, which is also the critic's target.
        """

        def values_after(step: Step) -> Tree:
            _, _, hidden = self.evaluate(params, step.observation, step.extras.carry.memories)
            return self.evaluate(params, step.next_observation, hidden)[1]

        self._check_shapes(rollout, {f"head_reward of {n!r}": r for n, r in rewards.items()}, {})
        after, ended = self.next_values(rollout, values, values_after), rollout.ended
        gammas = {name: self.head_gamma(name) for name in self.value_heads}
        gammas[REWARD] = final_value(self.gamma)
        return {
            name: lambda_returns(rewards[name], after[name], ended, gammas[name], self.gae_lambda)
            for name in values
        }

    def head_reward(self, name: str, state: AgentState, rollout: Step) -> jax.Array:
        """Returns the [time, env] rewards whose return one of the `value_heads` learns."""
        if name not in self.info_keys:
            raise InputError(
                f"{type(self).__name__}.value_heads has {name!r}, which has no rewards. Add it to "
                "info_keys, or override head_reward."
            )
        return rollout.info[name]

    def head_gamma(self, name: str) -> jax.Array | float:
        return final_value(self.gamma)

    def advantage(
        self, state: AgentState, rollout: Step, advantages: Mapping[str, jax.Array]
    ) -> jax.Array:
        """Returns the [time, env] advantage that the policy follows, given that of each value."""
        return advantages[REWARD]

    def example_fields(self, state: AgentState, rollout: Step) -> dict[str, Tree]:
        """Returns [time, env, ...] arrays by name, which `loss` finds in `batch.fields`."""
        return {}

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
        features, _ = self.encode_all(
            params, batch.observation, batch.hidden_states, batch.is_first
        )
        features, batch = steps_of((features, batch._replace(hidden_states=None)))
        policy = self.distribution(params, features["actor"], batch.observation)
        log_ratio = policy.log_prob(self.layout.split(batch.action)) - batch.extras.log_prob
        advantage = batch.advantage
        unexplained = (batch.target - batch.extras.value).var() / (batch.target.var() + 1e-8)
        if self.normalize_advantages and len(advantage) > 1:
            advantage = (advantage - advantage.mean()) / (advantage.std() + 1e-8)
        policy_loss = self.policy_loss(log_ratio, advantage, step)
        values = self.values(params, features["critic"])
        value_losses = {"value_loss": self.value_loss(values[REWARD], batch)}
        for name, target in batch.head_targets.items():
            value_losses[f"{name}_value_loss"] = (values[name] - target) ** 2
        each = {
            "policy_loss": policy_loss,
            **value_losses,
            "entropy": policy.entropy(),
            "kl": jnp.expm1(log_ratio) - log_ratio,
            "clip_fraction": jnp.abs(jnp.expm1(log_ratio)) > value_at(self.clip_range, step),
        }
        means = {name: numbers.mean() for name, numbers in each.items()}
        bonus = value_at(self.entropy_coefficient, step) * means["entropy"]
        value_loss = sum(means[name] for name in value_losses)
        loss = means["policy_loss"] + self.value_coefficient * value_loss - bonus
        added, of_added = self.extra_loss(params, batch, policy, values, step)
        metrics = {"loss": loss, "explained_variance": jnp.maximum(1 - unexplained, -1), **means}
        return loss + added, metrics | of_added

    def extra_loss(
        self,
        params: Tree,
        batch: PPOExamples,
        policy: ActionDistribution,
        values: Mapping[str, jax.Array],
        step: jax.Array,
    ) -> tuple[jax.Array | float, Metrics]:
        """Returns a number to add to the loss, and metrics. All the arrays lead with [step]."""
        return 0.0, {}

    def update(
        self, state: AgentState, batch: PPOExamples, key: jax.Array, step: jax.Array
    ) -> tuple[AgentState, None, Metrics]:
        """Takes one minibatch's step. `on_policy.run_epochs` calls it through all the epochs."""

        def objective(params: Tree) -> tuple[jax.Array, Metrics]:
            loss, metrics = self.loss(params, batch, step)
            steps = steps_of(batch.transitions)
            auxiliary, own = self.weighted_auxiliary_loss(params, state, steps, key)
            return loss + auxiliary, {**metrics, **own}

        moved, metrics, norm = self.gradient_step(state, objective, self.joint_optimizer, key, step)
        return moved, None, {**metrics, "gradient_norm": norm}

    def should_stop_early(self, metrics: Metrics) -> jax.Array | None:
        return None if self.target_kl is None else metrics["kl"] > 1.5 * self.target_kl

    def _check_shapes(self, rollout: Step, numbers: Mapping[str, Tree], fields: Tree) -> None:
        """A wrong shape would be broadcast, and mix the steps up."""
        shapes = [(name, jnp.shape(array)) for name, array in numbers.items()]
        shapes += [("example_fields", jnp.shape(leaf)[:2]) for leaf in jax.tree.leaves(fields)]
        for name, shape in shapes:
            if shape != rollout.reward.shape:
                raise InputError(
                    f"{type(self).__name__}.{name} gave the shape {shape}, where the rollout's "
                    f"[time, env] is {rollout.reward.shape}. Give one value for each step."
                )
