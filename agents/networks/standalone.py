"""An actor or a critic as one module, from raw observations to the environment's units."""

from typing import Any

import flax.linen as nn
import jax.numpy as jnp

from agents import spaces
from agents.components import statistics
from agents.components.actions import ActionLayout
from agents.components.statistics import OBSERVATIONS, RETURNS
from agents.errors import InputError
from agents.networks.encoder import Encoder
from agents.networks.heads import Critics, PolicyHead
from replay_memory.moments import deviation
from replay_memory.records import Tree


class Standalone(nn.Module, kw_only=True):
    """Gives an actor's best action, V(observation), or each critic's Q(observation, action).

    A recurrent one returns its hidden state as well, and takes it back as `memory`. Without
    `averages_outputs`, a Q critic gives all its outputs.
    """

    encoder: Encoder
    head: nn.Module
    averages_outputs: bool = True

    def __call__(self, observation: Tree, action: Tree = None, memory: Any = None) -> Tree:
        encoder, params = self.encoder, self.variables["params"]
        legal = spaces.legal_actions(encoder.observation_space, encoder.stack_size, observation)
        features, memory = encoder(
            observation, memory, moments=statistics.get(params, OBSERVATIONS)
        )
        if isinstance(head := self.head, PolicyHead):
            best = head(features, legal).mode()
            if head.std != "free":
                best = best._replace(continuous=jnp.tanh(best.continuous))
            tree = ActionLayout(head.action_space).join(best)
            output = spaces.to_environment(head.action_space, tree)
        elif isinstance(head, Critics):
            if action is None:
                raise InputError("This critic takes observations and actions.")
            layout = ActionLayout(head.action_space)
            continuous, discrete = layout.split(spaces.from_environment(head.action_space, action))
            output = head(features, continuous, layout.one_hot(discrete))
            output = output.mean(-1) if self.averages_outputs else output
        else:
            output = head(features)
            if moments := statistics.get(params, RETURNS):
                output = output.at[:, 0].multiply(deviation(moments))
        return (output, memory) if encoder.cell else output
