"""Builds and runs a joint learner's networks: dense layers on their concatenated inputs."""

from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
from gymnasium.spaces import Space

from agents import spaces
from agents.components.actions import ActionLayout
from agents.multi_agent.learners.moves import Moves, width
from agents.networks import Network, ValueNetwork
from agents.networks.heads import PolicyHead
from agents.networks.observations import init_params, preprocess
from agents.networks.torsos import side_by_side
from replay_memory.records import Tree

if TYPE_CHECKING:
    from agents.multi_agent.learners.base import JointLearner


class Seen(NamedTuple):
    """A batch of observations as networks read them, and the actions that they allow."""

    features: jax.Array
    legal: jax.Array | None = None


class Nets(NamedTuple):
    """A learner's networks with their parameters. `inputs` follow the network's signature."""

    learner: "JointLearner"
    params: Tree
    target_params: Tree = None

    @property
    def target(self) -> "Nets":
        return self._replace(params=self.target_params)

    def q(self, name: str, o: Seen, *inputs: jax.Array) -> jax.Array:
        """Returns [batch] values."""
        variables = {"params": self.params[name]}
        return jnp.asarray(_module(self.learner, name).apply(variables, o.features, *inputs))[:, 0]

    def moves(self, name: str, o: Seen, *inputs: jax.Array) -> Moves:
        learner = self.learner
        module: Any = _module(learner, name)
        legal = o.legal if learner.parts[name].signature.endswith("a") else None
        features = jnp.concatenate([o.features, *inputs], -1)
        policy = module.apply({"params": self.params[name]}, features, legal)
        layout = ActionLayout(module.action_space)
        return Moves(layout, policy, learner.gumbel_temperature, module.std == "output")


def flatten(space: Space[Any], observation: Tree) -> jax.Array:
    return side_by_side(preprocess(space, 1, observation))


def init_network(learner: "JointLearner", name: str, key: jax.Array) -> Tree:
    def features(space: Space[Any]) -> int:
        return flatten(space, spaces.zeros(space, 1)).shape[1]

    others: Any = learner.others_observation_space
    widths = {
        "o": features(learner.observation_space),
        "x": sum(map(features, others)),
        "a": width(learner.layout),
        "b": width(ActionLayout(learner.others_action_space)),
    }
    inputs, output = learner.parts[name].signature.split("->")
    example = jnp.zeros((1, sum(widths[letter] for letter in inputs)))
    if output == "q":
        return init_params(_module(learner, name), key, example)
    return init_params(_module(learner, name), key, example, None)


def _module(learner: "JointLearner", name: str) -> Network:
    layers = ValueNetwork.like(learner.network)
    if (output := learner.parts[name].signature[-1]) == "q":
        return layers
    space = learner.action_space if output == "a" else learner.others_action_space
    # A player with discrete actions may still have to model the others' continuous ones.
    head = learner.continuous_heads[0] if learner.head == "gumbel" else learner.head
    return PolicyHead(
        layers=layers, action_space=space, std="output" if head == "gaussian" else "none"
    )
