"""Runs a joint learner's networks: dense layers on their concatenated inputs."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from gymnasium.spaces import Space

from agents.components.actions import ActionLayout
from agents.multi_agent.learners.moves import Moves
from agents.networks import modes
from agents.networks.observations import preprocess
from agents.networks.torsos import side_by_side
from replay_memory.records import Tree


class Seen(NamedTuple):
    """A batch of observations as networks read them, and the actions that they allow."""

    features: jax.Array
    legal: jax.Array | None = None


class Nets(NamedTuple):
    """A learner's networks with their parameters. `inputs` follow the network's signature."""

    modules: dict[str, Any]
    signatures: dict[str, str]
    gumbel_temperature: float
    params: Tree
    target_params: Tree = None

    @property
    def target(self) -> "Nets":
        return self._replace(params=self.target_params)

    def q(self, name: str, o: Seen, *inputs: jax.Array) -> jax.Array:
        """Returns [batch] values."""
        q = modes.apply(self.modules[name], self.params, name, o.features, *inputs)
        return jnp.asarray(q)[:, 0]

    def moves(self, name: str, o: Seen, *inputs: jax.Array) -> Moves:
        module = self.modules[name]
        legal = o.legal if self.signatures[name].endswith("a") else None
        features = jnp.concatenate([o.features, *inputs], -1)
        policy = modes.apply(module, self.params, name, features, legal)
        layout = ActionLayout(module.action_space)
        return Moves(layout, policy, self.gumbel_temperature, module.std == "output")


def flatten(space: Space[Any], observation: Tree) -> jax.Array:
    return side_by_side(preprocess(space, 1, observation))
