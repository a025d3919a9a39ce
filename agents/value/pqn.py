"""Q-learning on parallel environments, with no replay and no target network."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from agents.agent import AgentState, Metrics, register_agent
from agents.components.optimizers import Optimizer, RAdam
from agents.components.schedules import final_value
from agents.losses import lambda_returns
from agents.network_agent import RolloutNetworkAgent
from agents.networks import MLP, Network
from agents.networks.normalizers import RecentNormalizer
from agents.networks.q_network import QNetworkCarry, RecurrentInputs
from agents.on_policy import starts_episode, steps_of
from agents.settings import (
    Count,
    Fixed,
    Fraction,
    Multiplier,
    Positive,
    Size,
    Traced,
    with_defaults,
)
from agents.value.value_agent import ValueAgent, take
from replay_memory.devices import joined_steps
from replay_memory.records import History, Step, Transitions, Tree


class Past(NamedTuple):
    """What a recurrent network needs to replay a step."""

    carry: QNetworkCarry
    is_first: jax.Array
    reward: jax.Array


class PQNExamples(NamedTuple):
    """Leaves lead with [step] or, in a recurrent agent, with [sequence, time]."""

    observation: Tree
    action: jax.Array
    target: jax.Array
    past: Past | None = None
    transitions: Transitions | None = None
    hidden_states: Tree = None  # [sequence], from before the first step of each.


@register_agent("pqn")
class PQNAgent(RolloutNetworkAgent, ValueAgent):
    """PQN (Gallici et al. 2025): Peng's Q(λ), in which exploratory actions do not cut the trace.

        G[t] = r[t] + gamma ((1 - q_lambda) max_a Q(s[t + 1], a) + q_lambda G[t + 1])
        loss = (Q(s[t], a[t]) - G[t])^2 / 2

    It relies on layer normalisation, which its default networks have. The learner's rewards, and
    so its Q-values, are multiplied by `reward_scale`. `normalize_observations` standardises each
    number or pixel by its recent mean and deviation, so that rare events stand out.
    """

    optimizer: Optimizer = dataclasses.field(default_factory=RAdam)
    max_gradient_norm: Traced[Positive | None] = 10.0
    rollout_length: Fixed[Size] = 32
    minibatch_size: Count | None = 128
    num_epochs: Multiplier = 2
    q_lambda: Traced[Fraction] = 0.65
    reward_scale: Fixed[Positive] = 1.0
    epsilon_eval: Fraction = 0.0

    @property
    def warm_up(self) -> int:
        return 0

    def default_torso(self, cls: type[Network]) -> Network:
        own = {} if cls is MLP else {"initializer": "he_normal"}
        return with_defaults(cls, layer_norm=True, **own)()

    @property
    def normalizer(self) -> RecentNormalizer | None:
        return RecentNormalizer() if self.normalize_observations else None

    def init_state(self, params: Tree) -> AgentState:
        return AgentState(params, optimizer_state=self.optimizer.init(params), counters={})

    def extras(self, best_value: jax.Array) -> Tree:
        return best_value

    def prepare(self, state: AgentState, rollout: Step) -> tuple[AgentState, PQNExamples]:
        def value_after(step: Step) -> jax.Array:
            after = step.next_observation
            if self.recurrent:
                before = step.observation, step.extras.carry, step.action, step.reward
                after = RecurrentInputs(after, self.carry_after(state.params, *before))
            best = self.mask(self.q_values(state.params, after), after).max(-1)
            return self.zero_if_stuck(best, after)

        values = rollout.extras.own if self.recurrent else rollout.extras
        next_value = self.next_values(rollout, values, value_after)
        reward, gamma = self.reward_scale * rollout.reward, final_value(self.gamma)
        target = lambda_returns(reward, next_value, rollout.ended, gamma, self.q_lambda)
        examples = PQNExamples(rollout.observation, rollout.action, target)
        examples = examples._replace(transitions=self.auxiliary_batch(rollout))
        if self.recurrent:
            carry = rollout.extras.carry._replace(memories=None)
            past = Past(carry, starts_episode(rollout), rollout.reward)
            examples = self.as_sequences(examples._replace(past=past))
            examples = examples._replace(hidden_states=self.first_hidden_states(rollout))
        else:
            examples = joined_steps(examples)
        params = self.q_network.update_statistics(state.params, rollout.observation)
        return state._replace(params=params), examples

    def update(
        self, state: AgentState, batch: PQNExamples, key: jax.Array, step: jax.Array
    ) -> tuple[AgentState, None, Metrics]:
        batch = with_history(batch)

        def objective(params: Tree) -> tuple[jax.Array, Metrics]:
            q = take(self.q_values(params, batch.observation, key), batch.action)
            loss = optax.l2_loss(q, batch.target).mean()
            auxiliary, metrics = self.weighted_auxiliary_loss(params, state, batch.transitions, key)
            return loss + auxiliary, {"loss": loss, "mean_q": q.mean(), **metrics}

        moved, metrics, norm = self.gradient_step(state, objective, self.optimizer, key, step)
        return moved, None, {**metrics, "gradient_norm": norm}


def with_history(batch: PQNExamples) -> PQNExamples:
    """Turns sequences into steps, whose observations know their past."""
    if (past := batch.past) is None:
        return batch
    each = jnp.arange(batch.target.size)
    history = History(batch.observation, past.is_first, (), each, each, batch.action, past.reward)
    steps = steps_of(batch._replace(hidden_states=None))
    carry = jax.tree.map(lambda leaf: leaf[:, 0], past.carry)._replace(memories=batch.hidden_states)
    return PQNExamples(RecurrentInputs(steps.observation, carry, history), *steps[1:])
