"""What actor-critics share: encoders, shared or separate, and their hidden states."""

import abc
import dataclasses
from typing import Any, ClassVar, Literal, NamedTuple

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


class RoleNetworks(NamedTuple):
    """A role's `torso` reads observations. Its `layers` read the features, and give its outputs."""

    torso: Network
    layers: ValueNetwork


def _reads_images(network: Network | None) -> bool:
    return isinstance(network, ImageTorso | MultiInput)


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
    roles: ClassVar[tuple[Role, ...]] = ROLES

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_critic_only()
        for role in ROLES:
            if _reads_images(bound := self.network_of(role)):
                self.set_field(f"{role}_network", choose_network(bound, self.space_of(role)))
        if self.share_features_extractor and (reason := self.why_not_shared):
            raise InputError(
                f"{type(self).__name__}.{reason} gives the actor and the critic different "
                "encoders. Set share_features_extractor to False."
            )

    @abc.abstractmethod
    def default_networks(self, has_own_layers: bool) -> RoleNetworks:
        """Returns what `network` gives a role, which may have been bound layers of its own."""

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
        return next((f"{r}_network" for r in ROLES if _reads_images(self.network_of(r))), None)

    @property
    def notices(self) -> list[str]:
        bound = {f"{role}_network": self.network_of(role) for role in ROLES}
        heads = {name: network for name, network in bound.items() if not _reads_images(network)}
        return [text for name, head in heads.items() for text in self.unused_bounds(name, head)]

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

    def network_of(self, role: Role) -> Network | None:
        return self.actor_network if role == "actor" else self.critic_network

    def networks_of(self, role: Role) -> RoleNetworks:
        """A role's own network replaces the torso if it reads images, and otherwise the layers."""
        if (bound := self.network_of(role)) is None:
            return self.default_networks(has_own_layers=False)
        if _reads_images(bound):
            return self.default_networks(has_own_layers=False)._replace(torso=bound)
        return self.default_networks(has_own_layers=True)._replace(layers=ValueNetwork.like(bound))

    def encoder_module(self, role: Role) -> Encoder:
        return Encoder(
            torso=self.networks_of(role).torso,
            observation_space=self.space_of(role),
            stack_size=self.stack_size,
            normalizer=self.normalizer,
            cell=self.cell,
        )

    @property
    def encoder(self) -> Encoder:
        """The critic's, which sees the whole observation."""
        return self.encoder_module(self.roles[-1])

    def encoder_of(self, role: Role) -> str:
        return "encoder" if self.share_features_extractor else f"{role}_encoder"

    def init_networks(self, key: jax.Array, *critic_inputs: jax.Array) -> dict[str, Tree]:
        keys = iter(jax.random.split(key, 4))
        observation = self.blank_observation()
        networks = {
            name: modes.init_params(self.encoder_module(role), next(keys), observation, None)
            for name, role in self._roles_by_encoder().items()
        }
        features, _ = self.encode_all(statistics.gather(networks), observation, None)
        for role in self.roles:
            inputs = critic_inputs if role == "critic" else (None,)
            head = getattr(self, role)
            networks[role] = modes.init_params(head, next(keys), features[role], *inputs)
        return self.encoder.with_statistics(statistics.gather(networks))

    def initial_hidden_states(self, batch_size: int) -> dict[str, Tree]:
        """Returns the recurrent cells' first states, by encoder."""
        return {
            name: self.encoder.initial_hidden_state(batch_size) for name in self._roles_by_encoder()
        }

    def stored_hidden_states(self, hidden_states: dict[str, Tree]) -> dict[str, Tree]:
        return {name: self.stored_hidden_state(state) for name, state in hidden_states.items()}

    def encode(
        self, params: Tree, role: Role, observation: Tree, hidden_states: Tree, is_first: Any = None
    ) -> Any:
        """Runs the role's `Encoder`, on a step or, with `is_first`, on a sequence.

        `hidden_states` are by encoder, or None for the first ones.
        """
        name, moments = self.encoder_of(role), statistics.get(params, OBSERVATIONS)
        inputs = observation, hidden_states and hidden_states[name], is_first, moments
        return modes.apply(self.encoder_module(role), params, name, *inputs)

    def embed(self, params: Tree, observation: Tree, role: Role = "critic") -> jax.Array:
        role = role if role in self.roles else self.roles[0]
        module, name = self.encoder_module(role), self.encoder_of(role)
        inputs = observation, statistics.get(params, OBSERVATIONS)
        return jnp.asarray(modes.apply(module, params, name, *inputs, method="embed"))

    def encode_all(
        self, params: Tree, observation: Tree, hidden_states: Tree, is_first: Any = None
    ) -> tuple[dict[Role, jax.Array], Tree]:
        """Returns each role's features, and the hidden states after them."""
        features, after = {}, {}
        for name, role in self._roles_by_encoder().items():
            features[name], after[name] = self.encode(
                params, role, observation, hidden_states, is_first
            )
        return {role: features[self.encoder_of(role)] for role in self.roles}, after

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
            for role in self.roles
        }

    def _roles_by_encoder(self) -> dict[str, Role]:
        return {self.encoder_of(role): role for role in self.roles}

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
