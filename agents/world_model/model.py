"""DreamerV3's world model: a recurrent state-space model, with heads for what it is to predict."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from gymnasium.spaces import Space
from jax.lax import stop_gradient

from agents import spaces
from agents.components.actions import Action, ActionLayout
from agents.components.two_hot import TwoHot
from agents.networks.observations import Network, visible
from agents.world_model.layers import Core, Layers
from agents.world_model.observations import Leaf, ObservationDecoder, ObservationEncoder
from replay_memory.records import Tree
from replay_memory.views import zero_where

_UNIFORM_SHARE = 0.01


class Latent(NamedTuple):
    """The paper's h, and its z as one-hot [class, variable] draws, flattened."""

    hidden: jax.Array
    code: jax.Array

    @property
    def features(self) -> jax.Array:
        return jnp.concatenate(self, -1)


@dataclasses.dataclass(frozen=True, kw_only=True)
class WorldModel:
    """h_t = core(h_t-1, z_t-1, a_t-1),  z_t ~ posterior(h_t, encoder(o_t)) or prior(h_t)

    Each of `networks` has its weights in the entry of `params` with its name. The sizes are
    `DreamerAgent`'s. Without a key, z is the likeliest one.
    """

    observation_space: Space[Any]
    layout: ActionLayout
    stack_size: int
    width: int
    num_layers: int
    channels: int
    memory_size: int
    num_blocks: int
    num_latents: int
    num_classes: int
    two_hot: TwoHot

    @functools.cached_property
    def leaves(self) -> tuple[Leaf, ...]:
        own = spaces.leaves(visible(self.observation_space))
        return tuple(Leaf(space, self.stack_size) for space in own)

    @functools.cached_property
    def networks(self) -> Mapping[str, Network]:
        width, code_size = self.width, self.num_classes * self.num_latents
        of_observations = self.leaves, width, self.num_layers, self.channels
        networks = {
            "encoder": ObservationEncoder(*of_observations),
            "core": Core(width, self.num_blocks),
            "posterior": Layers(width, 1, code_size),
            "prior": Layers(width, 2, code_size),
            "decoder": ObservationDecoder(*of_observations, self.num_blocks),
            "reward": Layers(width, 1, self.two_hot.num_bins, output_scale=0.0),
            "continuation": Layers(width, 1, 1),
        }
        if spaces.has_mask(self.observation_space):
            networks["action_mask"] = Layers(width, 1, self.layout.num_logits)
        return networks

    def run(self, params: Tree, name: str, *inputs: Tree) -> Tree:
        return self.networks[name].apply({"params": params[name]}, *inputs)

    def init(self, key: jax.Array) -> dict[str, Tree]:
        latent, action = self.start(1)
        seen = self._inputs(spaces.zeros(self.observation_space, 1, self.stack_size))
        embedding, _ = jax.eval_shape(self.networks["encoder"].init_with_output, key, seen)
        inputs: dict[str, Tree] = {
            "encoder": [seen],
            "core": [*latent, action],
            "posterior": [jnp.concatenate([latent.hidden, jnp.zeros_like(embedding)], -1)],
            "prior": [latent.hidden],
            "decoder": [*latent],
        }
        keys = jax.random.split(key, len(self.networks))
        return {
            name: network.init(key, *inputs.get(name, [latent.features]))["params"]
            for key, (name, network) in zip(keys, self.networks.items(), strict=True)
        }

    def start(self, size: int) -> tuple[Latent, jax.Array]:
        """Returns the latent and the action from before an episode."""
        widths = self.memory_size, self.num_classes * self.num_latents
        action = jnp.zeros((size, self.layout.num_continuous + self.layout.num_logits))
        return Latent(*(jnp.zeros((size, width)) for width in widths)), action

    def as_vector(self, action: Action) -> jax.Array:
        parts = jnp.clip(action.continuous, -1, 1), self.layout.one_hot(action.discrete)
        return jnp.concatenate(parts, -1)

    def embed(self, params: Tree, observation: Tree) -> jax.Array:
        return jnp.asarray(self.run(params, "encoder", self._inputs(observation)))

    def observe(
        self,
        params: Tree,
        before: Latent,
        action: jax.Array,
        embedding: jax.Array,
        is_first: jax.Array,
        key: jax.Array | None,
    ) -> tuple[Latent, jax.Array]:
        """Takes one step with an observation. Also returns the posterior's probabilities."""
        hidden = self.run(params, "core", *zero_where(is_first, (*before, action)))
        q = self._probabilities(params, "posterior", jnp.concatenate([hidden, embedding], -1))
        return Latent(hidden, _draw(q, key)), q

    def imagine(
        self, params: Tree, before: Latent, action: jax.Array, key: jax.Array | None
    ) -> Latent:
        """Takes one step without an observation."""
        hidden = self.run(params, "core", *before, action)
        return Latent(hidden, _draw(self._probabilities(params, "prior", hidden), key))

    def decode(self, params: Tree, latent: Latent) -> list[jax.Array]:
        """Predicts the observation's `targets`."""
        return list(map(Leaf.prediction, self.leaves, self.run(params, "decoder", *latent)))

    def reward(self, params: Tree, features: jax.Array) -> jax.Array:
        return self.two_hot.mean(self.run(params, "reward", features))

    def continuation(self, params: Tree, features: jax.Array) -> jax.Array:
        """Returns the chance that the episode goes on, times the discount."""
        return jax.nn.sigmoid(self.run(params, "continuation", features)[:, 0])

    def legal_actions(self, params: Tree, features: jax.Array) -> jax.Array | None:
        """Predicts the action mask. Each branch keeps at least its likeliest choice."""
        if "action_mask" not in self.networks:
            return None
        logits = self.layout.by_branch(self.run(params, "action_mask", features), -jnp.inf)
        return self.layout.flat(logits >= jnp.minimum(logits.max(-1, keepdims=True), 0))

    def prediction_losses(
        self,
        params: Tree,
        latent: Latent,
        observation: Tree,
        reward: jax.Array,
        continuation: jax.Array,
    ) -> dict[str, jax.Array]:
        """Returns each head's negative log-likelihood of a batch of rows."""

        def binary(name: str, target: jax.Array) -> jax.Array:
            logits = self.run(params, name, latent.features)
            return jnp.asarray(optax.sigmoid_binary_cross_entropy(logits, target)).sum(-1)

        outputs, targets = self.run(params, "decoder", *latent), self.targets(observation)
        losses = {
            "observation": jnp.asarray(sum(map(Leaf.loss, self.leaves, outputs, targets))),
            "reward": self.two_hot.loss(self.run(params, "reward", latent.features), reward),
            "continuation": binary("continuation", continuation[:, None]),
        }
        if (legal := self._mask(observation)) is not None:
            losses["action_mask"] = binary("action_mask", legal)
        return losses

    def divergences(
        self, params: Tree, hidden: jax.Array, q: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        """Returns KL(q || prior) twice: to train the prior, and to train the posterior q."""
        p = self._probabilities(params, "prior", hidden)
        return _divergence(stop_gradient(q), p), _divergence(q, stop_gradient(p))

    def targets(self, observation: Tree) -> list[jax.Array]:
        arrays = spaces.map_leaves(lambda _, x: x, visible(self.observation_space), observation)
        return list(map(Leaf.target, self.leaves, jax.tree.leaves(arrays)))

    def stored(self, latent: Latent) -> dict[str, jax.Array]:
        """Returns a latent as the replay keeps it, with the number of each class."""
        code = latent.code.reshape(*latent.code.shape[:-1], self.num_classes, self.num_latents)
        return {"hidden": latent.hidden, "classes": code.argmax(-2).astype(jnp.uint8)}

    def restored(self, stored: Mapping[str, jax.Array]) -> Latent:
        code = jax.nn.one_hot(stored["classes"], self.num_classes, axis=-2, dtype=jnp.float32)
        return Latent(stored["hidden"], jax.lax.collapse(code, -2))

    def _inputs(self, observation: Tree) -> list[jax.Array]:
        mask = self._mask(observation)
        return self.targets(observation) + ([] if mask is None else [mask])

    def _mask(self, observation: Tree) -> jax.Array | None:
        legal = spaces.legal_actions(self.observation_space, self.stack_size, observation)
        return None if legal is None else legal.astype(jnp.float32)

    def _probabilities(self, params: Tree, name: str, x: jax.Array) -> jax.Array:
        """The variables come last, since a CPU is slow at sums along a short last axis."""
        logits = self.run(params, name, x).reshape(len(x), self.num_classes, self.num_latents)
        return (1 - _UNIFORM_SHARE) * jax.nn.softmax(logits, 1) + _UNIFORM_SHARE / self.num_classes


def _draw(p: jax.Array, key: jax.Array | None) -> jax.Array:
    """Returns one-hot draws from [batch, class, variable] chances, with the chances' gradient."""
    size, classes, variables = p.shape
    if key is None:
        chosen = p.argmax(1)
    else:
        below = jnp.cumsum(stop_gradient(p), 1)[:, :-1]
        chosen = (below <= jax.random.uniform(key, (size, 1, variables))).sum(1)
    one_hot = jax.nn.one_hot(chosen, classes, axis=1, dtype=p.dtype)
    return (one_hot + (p - stop_gradient(p))).reshape(size, -1)


def _divergence(q: jax.Array, p: jax.Array) -> jax.Array:
    return (q * (jnp.log(q) - jnp.log(p))).sum((1, 2))
