"""Deep Q-learning, and the base of every value agent that learns from a replay."""

import dataclasses
from typing import Literal

import jax
import jax.numpy as jnp
import optax

from agents.agent import AgentState, Metrics, register_agent
from agents.components import control, statistics
from agents.components.optimizers import Optimizer, RMSProp
from agents.components.statistics import TARGET
from agents.network_agent import ReplayNetworkAgent
from agents.networks import QNetwork
from agents.networks.q_network import RecurrentInputs
from agents.settings import Count, Fixed, Fraction, NonNegative, Traced
from agents.value.value_agent import ValueAgent, acting_params, take
from replay_memory.records import Transitions, Tree


@register_agent("dqn")
class DQNAgent(ReplayNetworkAgent, ValueAgent):
    """DQN (Mnih et al. 2015), with double Q-learning (van Hasselt et al. 2016) as a switch.

        y = r + gamma Q_target(s', a'),  a' = argmax Q_target(s', .), or of Q with double_dqn
        loss = huber(Q(s, a) - y)

    A variant overrides `predict` and `expectation`, `target`, or `loss`. The target network is
    copied every `target_update_period` steps or, if `tau` is set, averaged at every update. With
    `act_with_target`, it is the one that acts and is evaluated. `cql_weight` adds that much of
    CQL's penalty (Kumar et al. 2020), log sum_b exp Q(s, b) - Q(s, a), for learning offline.
    """

    optimizer: Optimizer = dataclasses.field(default_factory=RMSProp)
    loss_type: Literal["huber", "mse"] = "huber"
    double_dqn: bool = False
    target_update_period: Count = 8_000
    tau: Traced[Fraction | None] = None
    act_with_target: Fixed[bool] = False
    cql_weight: Traced[NonNegative | None] = None

    @property
    def warm_up(self) -> int:
        return self.min_replay_history

    @property
    def q_network(self) -> QNetwork:
        return super().q_network.clone(burn_in=self.burn_in_steps)

    def init_params(self, key: jax.Array) -> Tree:
        params = super().init_params(key)
        if not self.act_with_target:
            return params
        return statistics.put(params, TARGET, jax.tree.map(jnp.copy, statistics.weights_of(params)))

    def init_state(self, params: Tree) -> AgentState:
        return AgentState(
            params=params,
            target_params=jax.tree.map(jnp.copy, acting_params(params)),
            optimizer_state=self.optimizer.init(params),
            counters={"target_age": jnp.zeros((), jnp.uint32)},
        )

    def target_policy(self, state: AgentState) -> Tree:
        return state.target_params

    def next_prediction(self, state: AgentState, batch: Transitions, key: jax.Array) -> Tree:
        """Returns the target network's prediction for the best legal next action."""
        target_key, online_key = jax.random.split(key)
        prediction = self.predict(state.target_params, batch.next_observation, target_key)
        if self.double_dqn:
            q = self.q_values(state.params, batch.next_observation, online_key)
        else:
            q = self.expectation(prediction)
        return take(prediction, self.mask(q, batch.next_observation).argmax(-1))

    def target(self, state: AgentState, batch: Transitions, key: jax.Array) -> Tree:
        """Returns what each example's prediction should move towards."""
        return batch.reward + batch.discount * self.next_prediction(state, batch, key)

    def target_metrics(
        self, state: AgentState, batch: Transitions, key: jax.Array, target: Tree
    ) -> Metrics:
        """Returns what to log of the targets, given the arguments of `target` and its result."""
        return {}

    def loss(self, prediction: Tree, target: Tree) -> jax.Array:
        """Returns the loss of one example, from the prediction for its action."""
        loss = optax.huber_loss if self.loss_type == "huber" else optax.squared_error
        return jnp.asarray(loss(prediction, target))

    def cql_penalty(
        self, prediction: Tree, batch: Transitions
    ) -> tuple[jax.Array | float, Metrics]:
        if self.cql_weight is None:
            return 0.0, {}
        q = self.expectation(prediction)
        penalties = jax.nn.logsumexp(self.mask(q, batch.observation), -1) - take(q, batch.action)
        penalty = jnp.asarray(batch.weight * penalties).mean()
        return self.cql_weight * penalty, {"cql_loss": penalty}

    def priority(self, loss: jax.Array, prediction: Tree, target: Tree) -> jax.Array:
        """Returns how much one example deserves to be replayed."""
        return loss

    def predict_online(self, params: Tree, observation: Tree, key: jax.Array) -> Tree:
        """Returns the prediction that the loss is taken of."""
        return self.predict(params, observation, key)

    def update(
        self, state: AgentState, batch: Transitions, key: jax.Array, step: jax.Array
    ) -> tuple[AgentState, jax.Array, Metrics]:
        target_key, online_key = jax.random.split(key)
        examples = with_history(self.for_targets(batch))
        target = self.target(state, examples, target_key)
        of_target = self.target_metrics(state, examples, target_key, target)

        def objective(params: Tree) -> tuple[jax.Array, tuple[jax.Array, Metrics]]:
            prediction = self.predict_online(params, examples.observation, online_key)
            taken = take(prediction, batch.action)
            losses = jax.vmap(self.loss)(taken, target)
            loss = (batch.weight * losses).mean()
            auxiliary, of_auxiliary = self.weighted_auxiliary_loss(params, state, batch, key)
            penalty, of_penalty = self.cql_penalty(prediction, batch)
            metrics = {"loss": loss, "mean_q": self.expectation(taken).mean()}
            priorities = jax.vmap(self.priority)(losses, taken, target)
            return loss + (auxiliary + penalty), (priorities, metrics | of_auxiliary | of_penalty)

        moved, (priorities, metrics), norm = self.gradient_step(
            state, objective, self.optimizer, key, step
        )
        moved = _with_acting_copy(self.update_target(moved))
        return moved, priorities, {**metrics, **of_target, "gradient_norm": norm}

    def update_target(self, state: AgentState) -> AgentState:
        if self.tau is not None:
            return state.with_targets_moved(self.tau)
        # The age keeps its remainder, so the period need not be a multiple of `update_period`.
        period = jnp.uint32(min(self.target_update_period * self.updates_per_period, 2**31))
        age = state.counters["target_age"] + jnp.uint32(min(self.update_period, 2**31))
        online = statistics.without(state.params, TARGET)
        target = control.select(age >= period, online, state.target_params)
        counters = {**state.counters, "target_age": age % period}
        return state._replace(target_params=target, counters=counters)


def _with_acting_copy(state: AgentState) -> AgentState:
    """With `act_with_target`, the parameters hold a copy of the target network."""
    if (copy := statistics.get(state.params, TARGET)) is None:
        return state
    copy = {name: state.target_params[name] for name in copy}
    return state._replace(params=statistics.put(state.params, TARGET, copy))


def with_history(batch: Transitions) -> Transitions:
    """Gives the observations of sequences what a recurrent network needs to know of their past."""
    if (history := batch.history) is None:
        return batch
    return batch._replace(
        observation=RecurrentInputs(batch.observation, history.extras.carry, history),
        next_observation=RecurrentInputs(
            batch.next_observation, history.extras.carry, history, True
        ),
        extras=batch.extras.own,
    )
