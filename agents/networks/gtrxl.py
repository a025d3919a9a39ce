"""A transformer over the latest steps of an episode, as a cell."""

import functools
from typing import Annotated, Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from agents.components.actions import ILLEGAL
from agents.errors import InputError
from agents.networks.cells import Cell, Shape
from agents.networks.dense import Dense
from agents.networks.torsos import configurable_network
from agents.settings import MOST_LAYERS, Count, Limit, Real
from replay_memory.records import Tree
from replay_memory.views import zero_where


@configurable_network
class GTrXL(Cell, kw_only=True):
    """The gated Transformer-XL (Parisotto et al. 2020). Each layer computes:

        score_ij = ((q_i + alpha) k_j + (q_i + beta) W_R rho(i - j + 1)) / sqrt(head size)
        x = gate(x, relu(W_O softmax_j(score) v)),  with q, k and v from layer_norm(x)
        x = gate(x, relu(W_2 gelu(W_1 layer_norm(x))))
        gate(x, y) = (1 - z) x + z tanh(W_g y + U_g (r x))
        r = sigmoid(W_r y + U_r x),  z = sigmoid(W_z y + U_z x - bias)

    Attributes:
        num_layers: With n of them, an output depends on n times `context_length` earlier steps.
        num_heads: They divide `size` among them.
        context_length: A step attends to itself, and to this many before it in its episode.
        gate_bias: The bias starts here, so that a layer first passes most of its input on.
    """

    num_layers: Annotated[Count, MOST_LAYERS] = 1
    num_heads: Count = 2
    context_length: Annotated[Count, Limit(100_000)] = 64
    gate_bias: Real = 2.0

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.size and self.size % self.num_heads:
            raise InputError(
                f"GTrXL.num_heads = {self.num_heads} does not divide its size, {self.size}. Change "
                "that, or the agent's memory_size."
            )

    @property
    def window(self) -> int:
        return self.context_length

    @property
    def burn_in(self) -> int:
        return self.num_layers * self.context_length

    @property
    def state_shape(self) -> dict[str, Shape]:
        """Each layer's inputs at the earlier steps, and a 1 for each that is in this episode."""
        return {"inputs": (self.window, self.num_layers, self.width), "valid": (self.window,)}

    @nn.compact
    def sequence(
        self, state: Tree, inputs: jax.Array, is_first: jax.Array
    ) -> tuple[Tree, jax.Array]:
        length, earlier = is_first.shape[1], jax.lax.stop_gradient(state["inputs"])
        episode = jnp.cumsum(is_first, 1, jnp.float32)
        episode_of_keys = jnp.concatenate([state["valid"] - 1, episode], 1)
        episodes, block = self._blocks(episode_of_keys), min(length, self.window)
        distance = self.window + np.arange(block)[:, None] - np.arange(self.window + block)
        is_near = (distance >= 0) & (distance <= self.window)
        is_visible = (episodes[:, self.window :, None] == episodes[:, None]) & is_near

        x, layer_inputs = Dense(self.width, name="embedding")(inputs), []
        for index in range(self.num_layers):
            layer_inputs.append(jnp.concatenate([earlier[:, :, index], x], 1))
            layer = TransformerLayer(self.num_heads, self.gate_bias, name=f"layer_{index}")
            x = layer(self._blocks(layer_inputs[-1]), is_visible)
            x = x.reshape(len(inputs), -1, self.width)[:, :length]

        valid = self._windows(episode_of_keys) == episode[..., None]
        windows = zero_where(~valid, self._windows(jnp.stack(layer_inputs, 2)))
        return {"inputs": windows, "valid": valid.astype(jnp.float32)}, x

    @nn.nowrap
    def _blocks(self, steps: jax.Array) -> jax.Array:
        """Cuts a long sequence into windows, each behind the one before, so its cost is linear."""
        (batch, count, *rest), window = steps.shape, self.window
        if count <= 2 * window:
            return steps
        padded = jnp.pad(steps, [(0, 0), (0, -count % window), *[(0, 0)] * len(rest)])
        cut = padded.reshape(batch, -1, window, *rest)
        return jax.lax.collapse(jnp.concatenate([cut[:, :-1], cut[:, 1:]], 2), 0, 2)

    @nn.nowrap
    def _windows(self, steps: jax.Array) -> jax.Array:
        """Returns, for each step after the state's, the `window` of steps that ends with it."""
        length = steps.shape[1] - self.window
        if length == 1:
            return steps[:, None, 1:]
        return steps[:, 1 + np.arange(length)[:, None] + np.arange(self.window)]


class TransformerLayer(nn.Module):
    num_heads: int
    gate_bias: float

    @nn.compact
    def __call__(self, steps: jax.Array, is_visible: jax.Array) -> jax.Array:
        """`is_visible` is [batch, query, step]. The queries are the last of the steps."""
        x, width = steps[:, -is_visible.shape[1] :], steps.shape[-1]
        attention = RelativeAttention(self.num_heads, name="attention")
        y = attention(nn.LayerNorm(name="attention_norm")(steps), is_visible)
        x = Gate(self.gate_bias, name="attention_gate")(x, nn.relu(y))
        y = nn.gelu(Dense(width, name="dense_0")(nn.LayerNorm(name="dense_norm")(x)))
        return Gate(self.gate_bias, name="dense_gate")(x, nn.relu(Dense(width, name="dense_1")(y)))


class RelativeAttention(nn.Module):
    num_heads: int

    @nn.compact
    def __call__(self, steps: jax.Array, is_visible: jax.Array) -> jax.Array:
        (batch, length, count), width = is_visible.shape, steps.shape[-1]
        heads = self.num_heads, width // self.num_heads
        init = nn.initializers.lecun_normal(in_axis=0, out_axis=(1, 2))
        key, value, position = (
            self.param(name, init, (width, *heads)) for name in ("key", "value", "position")
        )
        alpha, beta = (self.param(name, nn.initializers.zeros, heads) for name in ("alpha", "beta"))
        query = Dense(width, name="query")(steps[:, -length:]).reshape(batch, length, *heads)

        # Each einsum takes its cheapest order. For one step that projects the query in place of
        # the keys, so acting needs no cache of them, which every update would make stale.
        by_content = jnp.einsum("bthe,dhe,bsd->bhts", query + alpha, key, steps)
        codes = _sinusoids(np.arange(count - length + 1, 0, -1), width)
        by_distance = jnp.einsum("bthe,nhe->bhtn", query + beta, jnp.tensordot(codes, position, 1))
        scores = (by_content + _banded(by_distance)) * heads[1] ** -0.5
        weights = nn.softmax(jnp.where(is_visible[:, None], scores, ILLEGAL))
        y = jnp.einsum("bhts,bsd,dhe->bthe", weights, steps, value)
        return Dense(width, name="output")(y.reshape(batch, length, width))


class Gate(nn.Module):
    first_bias: float

    @nn.compact
    def __call__(self, x: jax.Array, y: jax.Array) -> jax.Array:
        width, linear = x.shape[-1], functools.partial(Dense, use_bias=False)
        y_r, y_z, y_g = jnp.split(linear(3 * width, name="of_output")(y), 3, -1)
        x_r, x_z = jnp.split(linear(2 * width, name="of_input")(x), 2, -1)
        bias = self.param("bias", nn.initializers.constant(self.first_bias), (width,))
        r, z = nn.sigmoid(y_r + x_r), nn.sigmoid(y_z + x_z - bias)
        return (1 - z) * x + z * jnp.tanh(y_g + linear(width, name="of_reset")(r * x))


def _sinusoids(positions: NDArray[Any], width: int) -> NDArray[np.float32]:
    angles = positions[:, None] * 10_000 ** (-np.arange(0, width, 2) / width)
    return np.hstack([np.sin(angles), np.cos(angles)])[:, :width].astype(np.float32)


def _banded(rows: jax.Array) -> jax.Array:
    """Moves row t of the last two axes t places to the right, among zeros."""
    *leading, length, count = rows.shape
    if length == 1:
        return rows
    padded = jnp.pad(rows, [*[(0, 0)] * (len(leading) + 1), (0, length)]).reshape(*leading, -1)
    return padded[..., :-length].reshape(*leading, length, count + length - 1)
