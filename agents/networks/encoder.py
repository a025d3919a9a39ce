"""From observations to the features that a head reads, with an optional recurrent cell."""

from typing import Any, Literal

import flax.linen as nn
import jax
import jax.numpy as jnp
from gymnasium.spaces import Space

from agents.networks import observations
from agents.networks.dense import Dense
from agents.networks.torsos import features
from replay_memory.records import Tree
from replay_memory.views import zero_where

Cell = Literal["lstm", "gru"]


class Encoder(nn.Module, kw_only=True):
    """A torso and, with `cell`, a recurrent layer whose output joins the torso's features.

    The hidden is one [batch, size] array, or None without a cell.
    """

    torso: observations.Network
    observation_space: Space[Any]
    stack_size: int
    cell: Cell | None = None
    memory_size: int = 0

    @nn.nowrap
    def initial_hidden_state(self, batch_size: int) -> jax.Array | None:
        size = self.memory_size * (2 if self.cell == "lstm" else 1)
        return jnp.zeros((batch_size, size)) if self.cell else None

    @nn.compact
    def __call__(
        self, observation: Tree, hidden: Any, is_first: jax.Array | None = None
    ) -> tuple[jax.Array, Any]:
        """Returns the features and the hidden after them.

        With `is_first`, the observation and both results have a time axis after the batch axis.
        """
        if is_first is not None:
            observation = jax.tree.map(lambda leaf: jax.lax.collapse(leaf, 0, 2), observation)
        inputs = observations.preprocess(self.observation_space, self.stack_size, observation)
        x = features(self.torso, inputs)
        x = x if is_first is None else x.reshape(*is_first.shape, -1)
        if self.cell is None:
            return x, None
        advance, gates = (_lstm, 4) if self.cell == "lstm" else (_gru, 3)
        shape = (self.memory_size, gates * self.memory_size)
        drive = Dense(shape[1], name="cell_input")(x)
        kernel = self.param("cell_kernel", nn.initializers.orthogonal(), shape)

        def step(hidden: jax.Array, inputs: tuple[jax.Array, jax.Array]) -> Tree:
            return (advance(kernel, zero_where(inputs[1], hidden), inputs[0]),) * 2

        if is_first is None:
            hidden = advance(kernel, hidden, drive)
        else:
            hidden = jax.lax.scan(step, hidden, (drive.swapaxes(0, 1), is_first.T))[1]
            hidden = hidden.swapaxes(0, 1)
        return jnp.concatenate([x, hidden[..., -self.memory_size :]], -1), hidden


def _lstm(kernel: jax.Array, hidden: jax.Array, drive: jax.Array) -> jax.Array:
    """Hochreiter and Schmidhuber 1997, with a forget bias of 1."""
    c, h = jnp.split(hidden, 2, -1)
    enter, candidate, forget, leave = jnp.split(drive + h @ kernel, 4, -1)
    c = nn.sigmoid(forget + 1) * c + nn.sigmoid(enter) * jnp.tanh(candidate)
    return jnp.concatenate([c, nn.sigmoid(leave) * jnp.tanh(c)], -1)


def _gru(kernel: jax.Array, h: jax.Array, drive: jax.Array) -> jax.Array:
    """Cho et al. 2014."""
    (x_r, x_z, x_n), (h_r, h_z, h_n) = jnp.split(drive, 3, -1), jnp.split(h @ kernel, 3, -1)
    keep = nn.sigmoid(x_z + h_z)
    return keep * h + (1 - keep) * jnp.tanh(x_n + nn.sigmoid(x_r + h_r) * h_n)
