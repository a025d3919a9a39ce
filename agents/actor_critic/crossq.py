"""The soft actor-critic with batch renormalisation in the place of target networks."""

import dataclasses
from typing import ClassVar

import jax
import jax.numpy as jnp

from agents.actor_critic.sac import SACAgent
from agents.agent import AgentState, register_agent
from agents.components.optimizers import Adam, Optimizer
from agents.networks import MLP, BatchRenormMLP
from agents.settings import Count32, Natural, with_defaults
from replay_memory.records import Transitions, Tree


@register_agent("crossq")
class CrossQAgent(SACAgent):
    """CrossQ (Bhatt et al. 2024).

        Q_i(s, a), Q_i(s', a') = the halves of one pass over both,  a' ~ pi(.|s')
        y = stop_gradient(r + gamma (min_i Q_i(s', a') - alpha log pi(a'|s')))
        critic_loss = sum_i (Q_i(s, a) - y)^2 / 2

    The one pass gives both halves the same batch statistics. The actor and the temperature take
    SAC's steps. `actor_network` and `critic_network` are each a `BatchRenormMLP` by default, and a
    plain `MLP` that is bound to either, to `trunk` or to `network` becomes one. `tau` is not used.
    """

    optimizer: Optimizer = dataclasses.field(
        default_factory=with_defaults(Adam, learning_rate=1e-3, beta1=0.5)
    )
    min_replay_history: Natural = 5_000
    policy_delay: Count32 = 3

    takes_discrete_actions: ClassVar[bool] = False
    roles_with_targets: ClassVar[tuple[()]] = ()

    def __post_init__(self) -> None:
        of_both = self.trunk or (self.network if type(self.network) is MLP else None)
        super().__post_init__()
        for name, width in (("actor_network", 256), ("critic_network", 2_048)):
            network = getattr(self, name) or of_both
            if network is None:
                network = with_defaults(BatchRenormMLP, hidden_sizes=(width, width))()
            elif type(network) is MLP:
                network = BatchRenormMLP.like(network)
            self.set_field(name, network)

    def critic_values(
        self, params: Tree, state: AgentState, batch: Transitions, key: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        _, for_actor = self.features(state.params, "actor", batch)
        policy = self.distribution(state.params, for_actor, batch.next_observation)
        next_action, log_prob = self.sample(policy, key)
        features, next_features = self.features(params, "critic", batch)
        both = jax.tree.map(
            lambda now, after: jnp.concatenate([now, after]),
            (features, self.critic_action(batch.action)),
            (next_features, next_action),
        )
        q, next_q = jnp.split(self.q_values(params, *both), 2)
        return q, next_q.min(1) - jnp.exp(state.params["log_temperature"]) * log_prob

    def critic_loss(self, q: jax.Array, target: jax.Array) -> jax.Array:
        return super().critic_loss(q, target) / 2
