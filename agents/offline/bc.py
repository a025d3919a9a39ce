"""Behavioural cloning as an agent of its own."""

from typing import ClassVar

import jax
import jax.numpy as jnp

from agents import spaces
from agents.actor_critic.actor_critic import Role
from agents.actor_critic.replay_actor_critic import ReplayActorCarry, ReplayActorCritic
from agents.agent import AgentState, Metrics, register_agent
from agents.errors import InputError
from agents.networks.heads import PolicyHead
from agents.settings import Fixed, Natural, no_setting
from replay_memory.records import Transitions, Tree


@register_agent("bc")
class BCAgent(ReplayActorCritic):
    """Behavioural cloning (Pomerleau 1991).

        loss = mean over dimensions of (tanh(mu(s)) - a)^2, and -log pi(a|s) for discrete actions

    It has no critic, and reads no rewards.
    """

    normalize_observations: Fixed[bool] = True
    min_replay_history: Natural = 0

    share_features_extractor: bool = no_setting(False, in_old_files=True)
    num_critics: int = no_setting(0, in_old_files=True)
    tau: float = no_setting(0.0, in_old_files=True)
    policy_delay: int = no_setting(1, in_old_files=True)
    delay_targets: bool = no_setting(False, in_old_files=True)
    reward_scale: float = no_setting(1.0, in_old_files=True)
    reward_shift: None = no_setting(None, in_old_files=True)

    roles: ClassVar[tuple[Role, ...]] = ("actor",)
    takes_discrete_actions: ClassVar[bool] = True

    def __post_init__(self) -> None:
        # These stay settings, to be refused: ignoring critic_only would show its keys to the actor.
        if self.critic_only or self.critic_network:
            raise InputError("BCAgent has no critic. Unbind critic_only and critic_network.")
        super().__post_init__()

    @property
    def actor(self) -> PolicyHead:
        return self.policy_head(std="none")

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

        optimizer = self.optimizer_of("actor")
        moved, (losses, metrics), norm = self.gradient_step(state, objective, optimizer, key, step)
        return moved, losses, {**metrics, "gradient_norm": norm}

    def readouts(self, params: Tree, carry: ReplayActorCarry, observation: Tree) -> dict[str, Tree]:
        policy = self._policy(params, carry, observation)
        return {"probabilities": self.probabilities(policy)} if self.layout.branches else {}

    def run_networks(self, params: Tree, batch: Transitions) -> Tree:
        carry = self.init_carry(spaces.batch_size(batch.observation))
        return self._policy(params, carry, batch.observation)

    def _policy(self, params: Tree, carry: ReplayActorCarry, observation: Tree) -> Tree:
        features, _ = self.encode(params, "actor", observation, carry.memories)
        return self.distribution(params, features, observation)
