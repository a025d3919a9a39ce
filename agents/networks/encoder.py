"""From observations to the features that a head reads, with an optional recurrent cell."""

from collections.abc import Callable
from typing import Any, Literal

import flax.linen as nn
import jax
import jax.numpy as jnp
from gymnasium.spaces import Space

from agents.components import precision, statistics
from agents.components.statistics import OBSERVATIONS
from agents.networks import observations
from agents.networks.dense import Dense, product
from agents.networks.normalizers import Normalizer
from agents.networks.torsos import features, run_network
from replay_memory.records import History, Tree
from replay_memory.views import zero_where

Cell = Literal["lstm", "gru"]


class Encoder(nn.Module, kw_only=True):
    """The stack below every head: an optional normalizer, a torso, and an optional recurrent cell.

    The cell's output joins the torso's features. Its hidden state is one [batch, size] array.
    """

    torso: observations.Network
    observation_space: Space[Any]
    stack_size: int
    normalizer: Normalizer | None = None
    cell: Cell | None = None
    memory_size: int = 0

    @nn.nowrap
    def initial_hidden_state(self, batch_size: int) -> jax.Array | None:
        size = self.memory_size * (2 if self.cell == "lstm" else 1)
        return jnp.zeros((batch_size, size)) if self.cell else None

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
        self,
        x: jax.Array,
        hidden: jax.Array,
        is_first: jax.Array | None,
        previous: jax.Array | None,
    ) -> tuple[jax.Array, jax.Array]:
        advance, gates = (_lstm, 4) if self.cell == "lstm" else (_gru, 3)
        width = gates * self.memory_size
        cell_input = x if previous is None else jnp.concatenate([x, previous], -1)
        drive = Dense(width, name="cell_input")(cell_input)
        kernel = self.param("cell_kernel", nn.initializers.orthogonal(), (self.memory_size, width))

        def step(hidden: jax.Array, inputs: tuple[jax.Array, jax.Array]) -> Tree:
            drive, is_first = inputs
            hidden = advance(kernel, zero_where(is_first, hidden), drive)
            return hidden, hidden

        if is_first is None:
            hidden = advance(kernel, hidden, drive)
        else:
            _, by_time = jax.lax.scan(step, hidden, (drive.swapaxes(0, 1), is_first.T))
            hidden = by_time.swapaxes(0, 1)
        return jnp.concatenate([x, hidden[..., -self.memory_size :]], -1), hidden


def unroll(
    encode: Callable[[slice, Tree], tuple[jax.Array, jax.Array]],
    history: History,
    stored: jax.Array,
    burn_in: int,
) -> tuple[jax.Array, jax.Array]:
    """Returns the features at each transition's first step, and the hidden state after its last.

    `encode` runs a stretch of the history's steps from a hidden state, at first the `stored` one.
    No gradient flows through the burn-in.
    """
    if burn_in:
        burnt = jax.lax.stop_gradient(encode(slice(burn_in), stored))
        _, hidden_states = burnt
        learnt = encode(slice(burn_in, None), hidden_states[:, -1])
        sequences = jax.tree.map(lambda *parts: jnp.concatenate(parts, 1), burnt, learnt)
    else:
        sequences = encode(slice(None), stored)
    features, hidden_states = (jax.lax.collapse(leaf, 0, 2) for leaf in sequences)
    return features[history.first], hidden_states[history.last]


def _recurrent_product(h: jax.Array, kernel: jax.Array) -> jax.Array:
    return product(h, kernel) if precision.is_bfloat16() else h @ kernel


def _lstm(kernel: jax.Array, hidden: jax.Array, drive: jax.Array) -> jax.Array:
    """Hochreiter and Schmidhuber 1997, with a forget bias of 1."""
    c, h = jnp.split(hidden, 2, -1)
    enter, candidate, forget, leave = jnp.split(drive + _recurrent_product(h, kernel), 4, -1)
    c = nn.sigmoid(forget + 1) * c + nn.sigmoid(enter) * jnp.tanh(candidate)
    return jnp.concatenate([c, nn.sigmoid(leave) * jnp.tanh(c)], -1)


def _gru(kernel: jax.Array, h: jax.Array, drive: jax.Array) -> jax.Array:
    """Cho et al. 2014."""
    (x_r, x_z, x_n), (h_r, h_z, h_n) = (
        jnp.split(drive, 3, -1),
        jnp.split(_recurrent_product(h, kernel), 3, -1),
    )
    keep = nn.sigmoid(x_z + h_z)
    return keep * h + (1 - keep) * jnp.tanh(x_n + nn.sigmoid(x_r + h_r) * h_n)
