"""What actor-critics share: encoders, shared or separate, and their hidden states."""

import abc
import dataclasses
from typing import Any, ClassVar, Literal

import jax
import jax.numpy as jnp
from gymnasium.spaces import Dict, Space

from agents import spaces
from agents.components import statistics
from agents.components.actions import ActionDistribution
from agents.components.optimizers import Optimizer
from agents.components.statistics import OBSERVATIONS
from agents.errors import InputError, suggest
from agents.network_agent import NetworkAgent
from agents.networks import MultiInput, Network, ValueNetwork, choose_network, modes
from agents.networks.encoder import Encoder
from agents.networks.heads import PolicyHead, ignored_bounds
from agents.networks.normalizers import VectorNormalizer
from agents.networks.standalone import Standalone
from agents.networks.torsos import ImageTorso
from agents.settings import Fixed, Positive, Stateful
from replay_memory.moments import DEFAULT_CLIP
from replay_memory.records import Tree

Role = Literal["actor", "critic"]
ROLES: tuple[Role, Role] = ("actor", "critic")


@dataclasses.dataclass(frozen=True, kw_only=True)
class ActorCritic(NetworkAgent):
    """The parameters are two heads, "actor" and "critic", and the encoders below them.

    Attributes:
        actor_network: The actor's own hidden layers. They read the encoder's features, and the
            agent adds the output layer. A built-in network for images is the encoder instead.
        critic_network: The same for the critic. A Q critic's reads the action too.
        actor_optimizer: By default, `optimizer`.
        critic_only: Keys of a Dict observation that the actor never sees.
        observation_clip: Normalised observations are clipped at this many deviations.
    """

    optimizer: Optimizer
    network: Fixed[Network | None] = None
    actor_network: Fixed[Network | None] = None
    critic_network: Fixed[Network | None] = None
    actor_optimizer: Stateful[Optimizer | None] = None
    critic_only: Fixed[tuple[str, ...]] = ()
    share_features_extractor: Fixed[bool | None] = None
    observation_clip: Fixed[Positive] = DEFAULT_CLIP

    encoder_names: ClassVar[tuple[str, ...]] = ("encoder", "actor_encoder", "critic_encoder")

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_critic_only()
        for role in ROLES:
            if own := self.own_torso(role):
                self._resolve(f"{role}_network", choose_network(own, self.space_of(role)))
        if self.share_features_extractor and (reason := self.why_not_shared):
            raise InputError(
                f"{type(self).__name__}.{reason} gives the actor and the critic different "
                "encoders. Set share_features_extractor to False."
            )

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
    def why_not_shared(self) -> str | None:
        """The setting that rules out a shared encoder, if there is one."""
        if self.critic_only:
            return "critic_only"
        return next((f"{role}_network" for role in ROLES if self.own_torso(role)), None)

    @property
    def notices(self) -> list[str]:
        heads = {f"{role}_network": self.own_layers(role) for role in ROLES}
        return [text for name, own in heads.items() for text in self.unused_bounds(name, own)]

    def unused_bounds(self, setting: str, layers: Network | None) -> list[str]:
        # A binding on `MLP` reaches `network` as well, where the bounds do apply.
        if getattr(layers, "input_low", ()) == getattr(self.network, "input_low", ()):
            return []
        return ignored_bounds(f"{type(self).__name__}.{setting}", layers)

    @property
    def normalizer(self) -> VectorNormalizer | None:
        return VectorNormalizer(clip=self.observation_clip) if self.normalize_observations else None

    @property
    def actor_observation_space(self) -> Space[Any]:
        space: Any = self.observation_space
        if not self.critic_only:
            return self.observation_space
        return Dict({key: part for key, part in space.items() if key not in self.critic_only})

    def space_of(self, role: Role) -> Space[Any]:
        return self.actor_observation_space if role == "actor" else self.observation_space

    def own_torso(self, role: Role) -> Network | None:
        """Returns the role's own network if that reads images."""
        own = self.actor_network if role == "actor" else self.critic_network
        return own if isinstance(own, ImageTorso | MultiInput) else None

    def own_layers(self, role: Role) -> Network | None:
        """Returns the role's own network if that reads features."""
        own = self.actor_network if role == "actor" else self.critic_network
        return None if self.own_torso(role) else own

    def torso_of(self, role: Role) -> Network:
        return self.own_torso(role) or self.torso

    def layers_of(self, role: Role, default: ValueNetwork) -> ValueNetwork:
        own = self.own_layers(role)
        return default if own is None else ValueNetwork.like(own)

    def encoder_module(self, role: Role) -> Encoder:
        return Encoder(
            torso=self.torso_of(role),
            observation_space=self.space_of(role),
            stack_size=self.stack_size,
            normalizer=self.normalizer,
            cell=self.recurrent,
            memory_size=self.memory_size if self.recurrent else 0,
        )

    @property
    def encoder(self) -> Encoder:
        """The critic's, which sees the whole observation."""
        return self.encoder_module("critic")

    def encoder_of(self, role: Role) -> str:
        return "encoder" if self.share_features_extractor else f"{role}_encoder"

    def init_networks(self, key: jax.Array, *critic_inputs: jax.Array) -> dict[str, Tree]:
        keys = iter(jax.random.split(key, 4))
        observation = self.blank_observation()
        hidden = self.initial_hidden_states(1)
        networks = {
            name: modes.init_params(
                self.encoder_module(role), next(keys), observation, hidden[name]
            )
            for name, role in self._roles_by_encoder().items()
        }
        for_actor, for_critic, _ = self.encode_both(
            statistics.gather(networks), observation, hidden
        )
        networks["actor"] = modes.init_params(self.actor, next(keys), for_actor, None)
        networks["critic"] = modes.init_params(self.critic, next(keys), for_critic, *critic_inputs)
        return self.encoder.with_statistics(statistics.gather(networks))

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
        inputs = observation, hidden_states[name], is_first, moments
        return modes.apply(self.encoder_module(role), params, name, *inputs)

    def embed(self, params: Tree, observation: Tree, role: Role = "critic") -> jax.Array:
        module, name = self.encoder_module(role), self.encoder_of(role)
        inputs = observation, statistics.get(params, OBSERVATIONS)
        return jnp.asarray(modes.apply(module, params, name, *inputs, method="embed"))

    def encode_both(
        self, params: Tree, observation: Tree, hidden_states: Tree, is_first: Any = None
    ) -> tuple[jax.Array, jax.Array, Tree]:
        """Returns the actor's features, the critic's, and the hidden states after them."""
        features, after = {}, {}
        for name, role in self._roles_by_encoder().items():
            features[name], after[name] = self.encode(
                params, role, observation, hidden_states, is_first
            )
        return features[self.encoder_of("actor")], features[self.encoder_of("critic")], after

    def distribution(self, params: Tree, features: jax.Array, observation: Tree) -> Any:
        legal = self.legal_actions(observation)
        return modes.apply(self.actor, params, "actor", features, legal)

    def squash(self, continuous: jax.Array) -> jax.Array:
        """Turns a draw from the distribution's Gaussian into an action."""
        return continuous

    def apply_critic(self, params: Tree, *inputs: jax.Array, **options: Any) -> jax.Array:
        return jnp.asarray(modes.apply(self.critic, params, "critic", *inputs, **options))

    def probabilities(self, policy: ActionDistribution) -> jax.Array:
        """Returns the chance of every choice, one branch after another."""
        return self.layout.flat(jnp.exp(policy.log_p))

    def networks(self, params: Tree) -> dict[str, tuple[Network, Tree]]:
        return {
            role: (
                Standalone(encoder=self.encoder_module(role), head=getattr(self, role)),
                statistics.renamed(params, encoder=self.encoder_of(role), head=role),
            )
            for role in ROLES
        }

    def _roles_by_encoder(self) -> dict[str, Role]:
        return {self.encoder_of(role): role for role in ROLES}

    def _check_critic_only(self) -> None:
        if not self.critic_only:
            return
        name, space = f"{type(self).__name__}.critic_only", self.observation_space
        if not isinstance(space, Dict):
            raise InputError(
                f"{name} lists keys of a Dict, but the observation is {space}. Unbind it."
            )
        keys = set(space) - {spaces.MASK}
        for key in set(self.critic_only) - keys:
            raise InputError(f"{name} has {key!r}, which cannot be hidden. {suggest(key, keys)}")
        if keys <= set(self.critic_only):
            raise InputError(f"{name} leaves the actor nothing to see. Take a key out of it.")
