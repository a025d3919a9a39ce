"""What actor-critics share: encoders, shared or separate, and their hidden states."""

import abc
import dataclasses
from typing import Any, Literal

import jax
import jax.numpy as jnp

from agents import spaces
from agents.agent import Agent
from agents.components.actions import ActionDistribution
from agents.components.optimizers import Optimizer
from agents.networks import Network
from agents.networks.encoder import Cell, Encoder
from agents.networks.heads import PolicyHead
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
    sequences of `sequence_length` steps. `hidden_states` are those cells' states, by encoder.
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
    def encoder(self) -> Encoder:
        return Encoder(
            torso=self.torso,
            observation_space=self.observation_space,
            stack_size=self.stack_size,
            cell=self.recurrent,
            memory_size=self.memory_size,
        )

    def encoder_of(self, role: Role) -> str:
        return "encoder" if self.share_features_extractor else f"{role}_encoder"

    def init_networks(self, key: jax.Array, *critic_inputs: jax.Array) -> dict[str, Tree]:
        keys = iter(jax.random.split(key, 4))
        inputs = (
            spaces.zeros(self.observation_space, 1, self.stack_size),
            self.encoder.initial_hidden_state(1),
        )
        params = {
            n: init_params(self.encoder, next(keys), *inputs) for n in self.initial_hidden_states(1)
        }
        features, _ = self.encode(params, "actor", inputs[0], self.initial_hidden_states(1))
        params["actor"] = init_params(self.actor, next(keys), features, None)
        params["critic"] = init_params(self.critic, next(keys), features, *critic_inputs)
        return params

    def initial_hidden_states(self, batch_size: int) -> dict[str, Tree]:
        return {
            self.encoder_of(role): self.encoder.initial_hidden_state(batch_size) for role in ROLES
        }

    def encode(
        self, params: Tree, role: Role, observation: Tree, hidden_states: Tree, is_first: Any = None
    ) -> Any:
        """Runs the role's `Encoder`, on a step or, with `is_first`, on a sequence."""
        name = self.encoder_of(role)
        return self.encoder.apply(
            {"params": params[name]}, observation, hidden_states[name], is_first
        )

    def encode_both(
        self, params: Tree, observation: Tree, hidden_states: Tree, is_first: Any = None
    ) -> tuple[jax.Array, jax.Array, Tree]:
        """Returns the actor's features, the critic's, and the hidden_states after them."""
        roles = {self.encoder_of(role): role for role in ROLES}
        encoded = {
            n: self.encode(params, r, observation, hidden_states, is_first)
            for n, r in roles.items()
        }
        for_actor, for_critic = (encoded[self.encoder_of(role)][0] for role in ROLES)
        return for_actor, for_critic, {name: memory for name, (_, memory) in encoded.items()}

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
        moments = {name: params[name] for name in params if name.endswith("_moments")}
        return {
            role: (
                Standalone(encoder=self.encoder, head=getattr(self, role)),
                {"encoder": params[self.encoder_of(role)], "head": params[role], **moments},
            )
            for role in ROLES
        }
