"""TD3 that is held near a dataset's actions: in the actor's loss, or in both losses."""

import dataclasses
from typing import Annotated, ClassVar

import jax
import jax.numpy as jnp

from agents.actor_critic.td3 import TD3Agent
from agents.agent import AgentState, Metrics, register_agent
from agents.components.actions import ActionDistribution
from agents.components.optimizers import Adam, Optimizer
from agents.errors import InputError
from agents.networks.heads import Critics
from agents.replay import ReplayBuffer
from agents.settings import Count, Fixed, Limit, Natural, NonNegative, Range, Traced, with_defaults
from replay_memory.records import Transitions, Tree


def relative(q: jax.Array) -> jax.Array:
    """Divides values by their mean size, so that a penalty's weight suits any scale of reward."""
    return q / jax.lax.stop_gradient(jnp.abs(q).mean() + 1e-8)


@register_agent("td3_bc")
class TD3BCAgent(TD3Agent):
    """TD3+BC (Fujimoto and Gu 2021). The critics are TD3's.

    actor_loss = mean over dimensions of (mu(s) - a)^2
                 - alpha Q_1(s, mu(s)) / stop_gradient(mean |Q_1(s, mu(s))|)
    """

    alpha: Traced[NonNegative] = 2.5
    optimizer: Optimizer = dataclasses.field(default_factory=Adam)
    normalize_observations: Fixed[bool] = True
    min_replay_history: Natural = 0

    hidden_sizes: ClassVar[tuple[int, ...]] = (256, 256)

    def actor_loss_on(
        self,
        params: Tree,
        state: AgentState,
        batch: Transitions,
        policy: ActionDistribution,
        key: jax.Array,
    ) -> tuple[jax.Array, Metrics]:
        features, _ = self.features(params, "critic", batch)
        action = jnp.tanh(policy.mean)
        q = self.expectation(self.q_values(params, features, action))[:, 0]
        errors = jnp.square(action - self.layout.split(batch.action).continuous).mean(-1)
        return errors - self.alpha * relative(q), {"cloning_error": errors.mean()}


@register_agent("rebrac")
class ReBRACAgent(TD3Agent):
    """ReBRAC (Tarasov et al. 2023). b' is the dataset's next action, and a' is TD3's.

        y = r + gamma (min_i Q_target_i(s', a') - critic_penalty |a' - b'|^2)
        actor_loss = actor_penalty |mu(s) - a|^2 - q / stop_gradient(mean |q|)
        q = min_i Q_i(s, mu(s))

    The last step of a truncated episode has no b', and is left out. The critics have layer
    normalisation after each ReLU, unless `critic_network` is bound. Weights start as TD3's do.
    """

    actor_penalty: Traced[NonNegative] = 0.01
    critic_penalty: Traced[NonNegative] = 0.01
    future_steps: Fixed[Annotated[Count, Range(lambda x: x >= 2, "of 2 or more"), Limit(1_000)]] = 2
    replay: ReplayBuffer = dataclasses.field(
        default_factory=with_defaults(ReplayBuffer, batch_size=1_024)
    )
    min_replay_history: Natural = 0

    hidden_sizes: ClassVar[tuple[int, ...]] = (256, 256, 256)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.update_horizon != 1:
            raise InputError(
                "ReBRACAgent's penalty is on the next action. Set update_horizon to 1."
            )

    @property
    def critic(self) -> Critics:
        critic = super().critic
        normalised = critic.layers.clone(layer_norm=True, norm_after_activation=True)
        return critic if self.critic_network else critic.clone(layers=normalised)

    def next_value(self, state: AgentState, batch: Transitions, key: jax.Array) -> Tree:
        assert batch.future is not None
        recorded = self.layout.split(jax.tree.map(lambda leaf: leaf[:, 1], batch.future.action))
        errors = jnp.square(self.next_action(state, batch, key) - recorded.continuous)
        return super().next_value(state, batch, key) - self.critic_penalty * errors.sum(-1)[:, None]

    def actor_loss_on(
        self,
        params: Tree,
        state: AgentState,
        batch: Transitions,
        policy: ActionDistribution,
        key: jax.Array,
    ) -> tuple[jax.Array, Metrics]:
        features, _ = self.features(params, "critic", batch)
        action = jnp.tanh(policy.mean)
        q = self.expectation(self.q_values(params, features, action)).min(1)
        errors = jnp.square(action - self.layout.split(batch.action).continuous)
        return self.actor_penalty * errors.sum(-1) - relative(q), {"cloning_error": errors.mean()}

    def update(
        self, state: AgentState, batch: Transitions, key: jax.Array, step: jax.Array
    ) -> tuple[AgentState, jax.Array, Metrics]:
        assert batch.future is not None
        is_usable = batch.future.valid[:, 1] | (batch.discount == 0)
        return super().update(state, batch._replace(weight=is_usable * batch.weight), key, step)
