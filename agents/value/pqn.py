"""Q-learning on parallel environments, with no replay and no target network."""

import dataclasses
from typing import NamedTuple

import jax
import optax

from agents.agent import AgentState, Metrics, register_agent
from agents.components.optimizers import Optimizer, RAdam
from agents.losses import lambda_returns
from agents.networks import MLP, Network, QNetwork
from agents.networks.normalizers import RecentNormalizer
from agents.on_policy import OnPolicyAgent, next_values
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
from agents.value.base import ValueAgent, take
from replay_memory.records import Step, Tree


class Examples(NamedTuple):
    observation: Tree
    action: jax.Array
    target: jax.Array


@register_agent("pqn")
class PQNAgent(OnPolicyAgent, ValueAgent):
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
    normalize_observations: Fixed[bool] = False
    epsilon_eval: Fraction = 0.0

    @property
    def warm_up(self) -> int:
        return 0

    def default_torso(self, cls: type[Network]) -> Network:
        own = {} if cls is MLP else {"initializer": "he_normal"}
        return with_defaults(cls, layer_norm=True, **own)()

    @property
    def q_network(self) -> QNetwork:
        normalizer = RecentNormalizer() if self.normalize_observations else None
        return super().q_network.clone(normalizer=normalizer)

    def init_state(self, params: Tree) -> AgentState:
        return AgentState(params, optimizer_state=self.optimizer.init(params), counters={})

    def extras(self, best_value: jax.Array) -> Tree:
        return best_value

    def prepare(self, state: AgentState, rollout: Step) -> tuple[AgentState, Examples]:
        def value_after(step: Step) -> jax.Array:
            seen = step.next_observation
            best = self.mask(self.q_values(state.params, seen), seen).max(-1)
            return self.zero_if_stuck(best, seen)

        after = next_values(rollout, rollout.extras, value_after)
        reward = self.reward_scale * rollout.reward
        target = lambda_returns(reward, after, rollout.ended, self.gamma, self.q_lambda)
        examples = Examples(rollout.observation, rollout.action, target)
        examples = jax.tree.map(lambda leaf: jax.lax.collapse(leaf, 0, 2), examples)
        params = self.q_network.update_statistics(state.params, rollout.observation)
        return state._replace(params=params), examples

    def update(
        self, state: AgentState, batch: Examples, key: jax.Array, step: jax.Array
    ) -> tuple[AgentState, None, Metrics]:
        def objective(params: Tree) -> tuple[jax.Array, jax.Array]:
            q = take(self.q_values(params, batch.observation, key), batch.action)
            return optax.l2_loss(q, batch.target).mean(), q.mean()

        (loss, q), gradients = jax.value_and_grad(objective, has_aux=True)(state.params)
        params, optimizer_state, norm = self.optimizer.apply(
            state.params, gradients, state.optimizer_state, step, self.max_gradient_norm
        )
        state = state._replace(params=params, optimizer_state=optimizer_state)
        return state, None, {"loss": loss, "mean_q": q, "gradient_norm": norm}
