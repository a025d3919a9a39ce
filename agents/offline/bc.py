"""Behavioural cloning as an agent of its own."""

from typing import ClassVar

import jax
import jax.numpy as jnp

from agents import spaces
from agents.actor_critic.replay_actor_critic import ReplayActorCarry, ReplayActorCritic
from agents.agent import AgentState, Metrics, register_agent
from agents.components import statistics
from agents.errors import InputError
from agents.networks import Network
from agents.networks.heads import PolicyHead
from agents.networks.modes import differentiate
from agents.settings import Fixed, Natural
from replay_memory.records import Transitions, Tree


@register_agent("bc")
class BCAgent(ReplayActorCritic):
    """Behavioural cloning (Pomerleau 1991).

        loss = mean over dimensions of (tanh(mu(s)) - a)^2, and -log pi(a|s) for discrete actions

    It has no critic, so it reads no rewards, and the critics' settings have no effect.
    """

    normalize_observations: Fixed[bool] = True
    min_replay_history: Natural = 0

    takes_discrete_actions: ClassVar[bool] = True

    def __post_init__(self) -> None:
        if self.critic_only or self.critic_network:
            raise InputError("BCAgent has no critic. Unbind critic_only and critic_network.")
        super().__post_init__()

    def encoder_of(self, role: str) -> str:
        return "actor_encoder"

    def torso_of(self, role: str) -> Network:
        return super().torso_of("actor")

    @property
    def actor(self) -> PolicyHead:
        layers = self.layers_of("actor", self.layers)
        return PolicyHead(layers=layers, action_space=self.action_space, std="none")

    def init_params(self, key: jax.Array) -> Tree:
        return statistics.renamed(
            super().init_params(key), actor="actor", actor_encoder="actor_encoder"
        )

    def init_state(self, params: Tree) -> AgentState:
        return AgentState(params, None, self.optimizer_of("actor").init(params), counters={})

    def target_policy(self, state: AgentState) -> Tree:
        return state.params

    def update(
        self, state: AgentState, batch: Transitions, key: jax.Array, step: jax.Array
    ) -> tuple[AgentState, jax.Array, Metrics]:
        continuous, discrete = self.layout.split(batch.action)

        def objective(params: Tree) -> tuple[jax.Array, tuple[jax.Array, Metrics]]:
            features, _ = self.features(params, "actor", batch)
            policy = self.distribution(params, features, batch.observation)
            # A recorded choice that its own mask forbids teaches nothing.
            chosen = jax.nn.one_hot(discrete, policy.log_p.shape[-1], dtype=bool) & policy.legal
            losses = -jnp.where(chosen, policy.log_p, 0.0).sum((1, 2))
            if continuous.size:
                losses += jnp.square(jnp.tanh(policy.mean) - continuous).mean(-1)
            loss = (batch.weight * losses).mean()
            auxiliary, metrics = self.weighted_auxiliary_loss(params, state, batch, key)
            return loss + auxiliary, (losses, {"loss": loss, **metrics})

        (_, (losses, metrics)), gradients, params = differentiate(objective, state.params, key)
        params, optimizer_state, norm = self.optimizer_of("actor").apply(
            params, gradients, state.optimizer_state, step, self.max_gradient_norm
        )
        state = state._replace(params=params, optimizer_state=optimizer_state)
        return state, losses, {**metrics, "gradient_norm": norm}

    def readouts(self, params: Tree, carry: ReplayActorCarry, observation: Tree) -> dict[str, Tree]:
        policy = self._policy(params, carry, observation)
        return {"probabilities": self.probabilities(policy)} if self.layout.branches else {}

    def run_networks(self, params: Tree, batch: Transitions) -> Tree:
        carry = self.init_carry(spaces.batch_size(batch.observation))
        return self._policy(params, carry, batch.observation)

    def networks(self, params: Tree) -> dict[str, tuple[Network, Tree]]:
        return {"actor": super().networks(params)["actor"]}

    def _policy(self, params: Tree, carry: ReplayActorCarry, observation: Tree) -> Tree:
        features, _ = self.encode(params, "actor", observation, carry.memories)
        return self.distribution(params, features, observation)
