"""What actor-critics share: encoders, shared or separate, and their hidden states."""

import abc
import dataclasses
from typing import Any, Literal

import jax
import jax.numpy as jnp

from agents import spaces
from agents.agent import Agent
from agents.components import statistics
from agents.components.actions import ActionDistribution
from agents.components.optimizers import Optimizer
from agents.components.statistics import OBSERVATIONS, STATISTICS
from agents.networks import Network
from agents.networks.encoder import Cell, Encoder
from agents.networks.heads import PolicyHead
from agents.networks.normalizers import Normalizer
from agents.networks.observations import init_params
from agents.networks.standalone import Standalone
from agents.settings import Fixed, Multiplier, Size
from replay_memory.records import Tree

Role = Literal["actor", "critic"]
ROLES: tuple[Role, Role] = ("actor", "critic")


@dataclasses.dataclass(frozen=True, kw_only=True)
class ActorCritic(Agent):
    """The parameters are two heads, "actor" and "critic", and the encoders below them.

    With `recurrent`, each encoder ends in a cell of `memory_size` units, which is trained on
    sequences of `sequence_length` steps.
    """

    optimizer: Optimizer
    network: Fixed[Network | None] = None
    share_features_extractor: Fixed[bool | None] = None
    recurrent: Fixed[Cell | None] = None
    memory_size: Fixed[Size] = 64
    sequence_length: Fixed[Multiplier] = 16

    @property
    @abc.abstractmethod
    def torso(self) -> Network: ...

    @property
    @abc.abstractmethod
    def actor(self) -> PolicyHead: ...

    @property
    @abc.abstractmethod
    def critic(self) -> Network: ...

    @property
    def normalizer(self) -> Normalizer | None:
        return None

    @property
    def encoder(self) -> Encoder:
        return Encoder(
            torso=self.torso,
            observation_space=self.observation_space,
            stack_size=self.stack_size,
            normalizer=self.normalizer,
            cell=self.recurrent,
            memory_size=self.memory_size,
        )

    def encoder_of(self, role: Role) -> str:
        return "encoder" if self.share_features_extractor else f"{role}_encoder"

    def init_networks(self, key: jax.Array, *critic_inputs: jax.Array) -> dict[str, Tree]:
        keys = iter(jax.random.split(key, 4))
        observation = spaces.zeros(self.observation_space, 1, self.stack_size)
        hidden_states = self.initial_hidden_states(1)
        params = {
            name: init_params(self.encoder, next(keys), observation, hidden)
            for name, hidden in hidden_states.items()
        }
        features, _ = self.encode(params, "actor", observation, hidden_states)
        params["actor"] = init_params(self.actor, next(keys), features, None)
        params["critic"] = init_params(self.critic, next(keys), features, *critic_inputs)
        return self.encoder.with_statistics(params)

    def initial_hidden_states(self, batch_size: int) -> dict[str, Tree]:
        """Returns the recurrent cells' first states, by encoder."""
        return {
            self.encoder_of(role): self.encoder.initial_hidden_state(batch_size) for role in ROLES
        }

    def encode(
        self, params: Tree, role: Role, observation: Tree, hidden_states: Tree, is_first: Any = None
    ) -> Any:
        """Runs the role's `Encoder`, on a step or, with `is_first`, on a sequence."""
        name, moments = self.encoder_of(role), statistics.get(params, OBSERVATIONS)
        variables = {"params": params[name]}
        return self.encoder.apply(variables, observation, hidden_states[name], is_first, moments)

    def encode_both(
        self, params: Tree, observation: Tree, hidden_states: Tree, is_first: Any = None
    ) -> tuple[jax.Array, jax.Array, Tree]:
        """Returns the actor's features, the critic's, and the hidden states after them."""
        features, after = {}, {}
        for name, role in {self.encoder_of(role): role for role in ROLES}.items():
            features[name], after[name] = self.encode(
                params, role, observation, hidden_states, is_first
            )
        return features[self.encoder_of("actor")], features[self.encoder_of("critic")], after

    def distribution(self, params: Tree, features: jax.Array, observation: Tree) -> Any:
        legal = self.legal_actions(observation)
        return self.actor.apply({"params": params["actor"]}, features, legal)

    def squash(self, continuous: jax.Array) -> jax.Array:
        """Turns a draw from the distribution's Gaussian into an action."""
        return continuous

    def apply_critic(self, params: Tree, *inputs: jax.Array, **options: Any) -> jax.Array:
        return jnp.asarray(self.critic.apply({"params": params["critic"]}, *inputs, **options))

    def probabilities(self, policy: ActionDistribution) -> jax.Array:
        """Returns the chance of every choice, one branch after another."""
        return self.layout.flat(jnp.exp(policy.log_p))

    def networks(self, params: Tree) -> dict[str, tuple[Network, Tree]]:
        shared = {STATISTICS: params[STATISTICS]} if STATISTICS in params else {}
        return {
            role: (
                Standalone(encoder=self.encoder, head=getattr(self, role)),
                {"encoder": params[self.encoder_of(role)], "head": params[role], **shared},
            )
            for role in ROLES
        }
