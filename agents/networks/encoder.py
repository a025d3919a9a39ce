"""From observations to the features that a head reads, with an optional recurrent cell."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from gymnasium.spaces import Space

from agents.components import statistics
from agents.components.statistics import OBSERVATIONS
from agents.networks import observations
from agents.networks.cells import Cell, GatedCell, check_cell
from agents.networks.normalizers import Normalizer
from agents.networks.torsos import features, run_network
from replay_memory.records import Tree


class Encoder(nn.Module, kw_only=True):
    """The stack below every head: an optional normalizer, a torso, and an optional recurrent cell.

    The cell's output joins the torso's features.
    """

    torso: observations.Network
    observation_space: Space[Any]
    stack_size: int
    normalizer: Normalizer | None = None
    cell: Cell | None = None

    @nn.nowrap
    def initial_hidden_state(self, batch_size: int) -> Tree:
        return self.cell.initial_state(batch_size) if self.cell else None

    @nn.nowrap
    def with_statistics(self, params: Tree) -> Tree:
        """Returns an agent's parameters with the normalizer's first statistics, if there is one."""
        if self.normalizer is None:
            return params
        moments = self.normalizer.init(self.observation_space, self.stack_size)
        return statistics.put(params, OBSERVATIONS, moments)

    @nn.nowrap
    def update_statistics(self, params: Tree, rollout: Tree) -> Tree:
        """Returns the parameters once the normalizer has taken in [time, env] observations."""
        if self.normalizer is None:
            return params
        before = statistics.get(params, OBSERVATIONS)
        moments = self.normalizer.add(self.observation_space, self.stack_size, before, rollout)
        return statistics.put(params, OBSERVATIONS, moments)

    @nn.compact
    def __call__(
        self, observation: Tree, hidden: Any, is_first: Any = None, moments: Tree = None
    ) -> tuple[jax.Array, Any]:
        return self.encode(observation, hidden, is_first, moments)

    def embed(self, observation: Tree, moments: Tree = None) -> jax.Array:
        """Returns the torso's output, in the shape that it has."""
        return run_network(self.torso, self._inputs(observation, moments))

    @nn.nowrap
    def encode(
        self,
        observation: Tree,
        hidden: Any = None,
        is_first: jax.Array | None = None,
        moments: Tree = None,
        previous: jax.Array | None = None,
        **torso_options: Any,
    ) -> tuple[jax.Array, Any]:
        """Returns the features and the hidden state after them, from inside a compact method.

        With `is_first`, the observation and both results have a time axis after the batch axis.
        A `hidden` state of None is the first one.
        `moments` are the observations' statistics. Without them, nothing is standardised.
        `previous` is a further input of the cell.
        """
        if is_first is not None:
            observation = jax.tree.map(lambda leaf: jax.lax.collapse(leaf, 0, 2), observation)
        x = features(self.torso, self._inputs(observation, moments), **torso_options)
        x = x if is_first is None else x.reshape(*is_first.shape, -1)
        return self._recur(x, hidden, is_first, previous) if self.cell else (x, None)

    @nn.nowrap
    def _inputs(self, observation: Tree, moments: Tree) -> Tree:
        space, stack_size = self.observation_space, self.stack_size
        if self.normalizer and moments:
            return self.normalizer.inputs(space, stack_size, moments, observation)
        return observations.preprocess(space, stack_size, observation)

    @nn.nowrap
    def _recur(
        self, x: jax.Array, hidden: Tree, is_first: jax.Array | None, previous: jax.Array | None
    ) -> tuple[jax.Array, Tree]:
        cell = self.cell
        assert cell is not None
        if isinstance(cell, GatedCell):
            nn.share_scope(self, cell)
        hidden = cell.initial_state(len(x)) if hidden is None else hidden
        inputs = x if previous is None else jnp.concatenate([x, previous], -1)
        if is_first is None:
            if self.is_initializing() and not type(cell).__module__.startswith("agents."):
                check_cell(cell.clone(parent=None), hidden, inputs)
            hidden, outputs = cell(hidden, inputs)
        else:
            hidden, outputs = cell.sequence(hidden, inputs, is_first)
        return jnp.concatenate([x, outputs], -1), hidden
