"""Cells whose recurrence is linear, so that all their products cover a whole sequence at once."""

import functools
import math
from collections.abc import Callable
from typing import Annotated, Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from agents.components import control
from agents.networks.cells import Cell, Shape
from agents.networks.dense import Dense, product
from agents.networks.torsos import configurable_network
from agents.settings import MOST_LAYERS, Count, Limit, NonNegative
from replay_memory.records import Tree

Multiply = Callable[[jax.Array, jax.Array], jax.Array]
Layers = Annotated[Count, MOST_LAYERS]
_STEP_SIZES = 0.001, 0.1
# A pole that crossed zero would make the state grow without bound in a long episode.
_HIGHEST_POLE = -1e-4


def linear_recurrence(
    a: jax.Array,
    b: jax.Array,
    state: jax.Array,
    is_first: jax.Array,
    times: Multiply = jnp.multiply,
) -> jax.Array:
    """Returns h[t] = a[t] h[t - 1] + b[t] as [batch, time, size]. Where `is_first`, a[t] is 0."""
    a = jnp.where(is_first[..., None], 0.0, a)
    if b.shape[1] == 1:
        return times(a, state[:, None]) + b
    return (associative_scan if control.on_accelerator() else plain_scan)(a, b, state, times)


def plain_scan(a: jax.Array, b: jax.Array, state: jax.Array, times: Multiply) -> jax.Array:
    def step(h: jax.Array, row: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        h = times(row[0], h) + row[1]
        return h, h

    return jax.lax.scan(step, state, (a.swapaxes(0, 1), b.swapaxes(0, 1)))[1].swapaxes(0, 1)


def associative_scan(a: jax.Array, b: jax.Array, state: jax.Array, times: Multiply) -> jax.Array:
    """Does more work than `plain_scan`, in a number of rounds that is logarithmic in the time."""

    def compose(earlier: Tree, later: Tree) -> Tree:
        return times(later[0], earlier[0]), times(later[0], earlier[1]) + later[1]

    b = b.at[:, 0].add(times(a[:, 0], state))
    return jnp.asarray(jax.lax.associative_scan(compose, (a, b), axis=1)[1])


class LinearCell(Cell, kw_only=True):
    """A linear embedding of the inputs, and then `num_layers` blocks with a state each."""

    num_layers: Layers = 1

    @property
    def state_shape(self) -> Shape:
        return self.num_layers, self.width

    @nn.nowrap
    def block(self, name: str) -> nn.Module:
        """Returns a module with the arguments and the results of `sequence`."""
        raise NotImplementedError

    @nn.compact
    def sequence(
        self, state: jax.Array, inputs: jax.Array, is_first: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        x, states = Dense(self.width, name="embedding")(inputs), []
        for layer in range(self.num_layers):
            h, x = self.block(f"block_{layer}")(state[:, layer], x, is_first)
            states.append(h)
        return jnp.stack(states, 2), x


@configurable_network
class MinGRU(LinearCell, kw_only=True):
    """minGRU (Feng et al. 2024, "Were RNNs All We Needed?"), with a gate on its output.

        z = sigmoid(W_z u - bias),  c = W_c u,  c' = c + 1/2 if c >= 0, else sigmoid(c)
        h = (1 - z) h + z c'
        output = p h + (1 - p) u,  p = sigmoid(W_p u)

    Attributes:
        num_layers: Each has these equations.
        largest_bias: The units' fixed biases are spread evenly from 0 to this, so that some
            start out remembering for about exp(largest_bias) steps. The paper has none.
    """

    largest_bias: NonNegative = 5.0

    @nn.nowrap
    def block(self, name: str) -> nn.Module:
        return MinGRUBlock(self.largest_bias, name=name)


class MinGRUBlock(nn.Module):
    largest_bias: float

    @nn.compact
    def __call__(self, state: jax.Array, u: jax.Array, is_first: jax.Array) -> Tree:
        width = u.shape[-1]
        z, c, p = jnp.split(Dense(3 * width, use_bias=False, name="gates")(u), 3, -1)
        z = nn.sigmoid(z - np.linspace(0, self.largest_bias, width, dtype=np.float32))
        candidate, p = jnp.where(c >= 0, c + 0.5, nn.sigmoid(c)), nn.sigmoid(p)
        h = linear_recurrence(1 - z, z * candidate, state, is_first)
        return h, p * h + (1 - p) * u


@configurable_network
class S5(LinearCell, kw_only=True):
    """The state-space layer S5 (Smith et al. 2023), with the resets of Lu et al. 2023.

        h = exp(step poles) h + (exp(step poles) - 1) / poles B u,  in complex numbers
        y = gelu(2 Re(C h) + D u)
        output = u + (W_1 y) sigmoid(W_2 y)

    The poles start as those of the HiPPO matrix, and the steps between 0.001 and 0.1.

    Attributes:
        num_layers: Each has these equations.
        num_poles: The complex numbers in a layer's state. By default, half of `size`.
    """

    num_poles: Annotated[Count, Limit(2_048)] | None = None

    @property
    def state_shape(self) -> Shape:
        return self.num_layers, 2 * (self.num_poles or math.ceil(self.width / 2))

    @nn.nowrap
    def block(self, name: str) -> nn.Module:
        return S5Block(name=name)


class S5Block(nn.Module):
    """Complex numbers lie along a last axis: all the real parts, and then the imaginary ones."""

    @nn.compact
    def __call__(self, state: jax.Array, u: jax.Array, is_first: jax.Array) -> Tree:
        width, count = u.shape[-1], state.shape[-1] // 2
        real = self.param("poles_real", nn.initializers.constant(-0.5), (count,))
        imaginary = self.param("poles_imaginary", lambda _: jnp.float32(_hippo(count)[0]))
        step = jnp.exp(self.param("log_step", _log_steps, count))
        to_state = self.param("to_state", _to_state, width, count)
        from_state = self.param("from_state", _from_state, width, count)
        skip = self.param("skip", nn.initializers.normal(1.0), (width,))

        real = jnp.minimum(real, _HIGHEST_POLE)
        decay, angle = jnp.exp(step * real), step * imaginary
        a = jnp.concatenate([decay * jnp.cos(angle), decay * jnp.sin(angle)])
        inverse = jnp.concatenate([real, -imaginary]) / jnp.tile(real**2 + imaginary**2, 2)
        b = product(u, complex_product(complex_product(a, inverse) - inverse, to_state))
        h = linear_recurrence(a, b, state, is_first, complex_product)
        y = nn.gelu(2 * product(h, from_state) + skip * u)
        value, gate = jnp.split(Dense(2 * width, name="output")(y), 2, -1)
        return h, u + value * nn.sigmoid(gate)


def complex_product(x: jax.Array, y: jax.Array) -> jax.Array:
    (a, b), (c, d) = jnp.split(x, 2, -1), jnp.split(y, 2, -1)
    return jnp.concatenate([a * c - b * d, a * d + b * c], -1)


@functools.cache
def _hippo(count: int) -> tuple[NDArray[Any], NDArray[Any]]:
    """Returns one of each conjugate pair of the normal HiPPO matrix's frequencies and vectors."""
    roots = np.sqrt(2 * np.arange(2 * count) + 1)
    lower = np.tril(-0.5 * np.outer(roots, roots), -1)
    frequencies, vectors = np.linalg.eigh(-1j * (lower - lower.T))
    return frequencies[:count], vectors[:, :count].astype(np.complex64)


def _log_steps(key: jax.Array, count: int) -> jax.Array:
    low, high = np.log(_STEP_SIZES)
    return jax.random.uniform(key, (count,), jnp.float32, low, high)


def _to_state(key: jax.Array, width: int, count: int) -> jax.Array:
    b = nn.initializers.lecun_normal()(key, (width, 2 * count), jnp.float32)
    b = b @ _hippo(count)[1].conj()
    return jnp.hstack([b.real, b.imag])


def _from_state(key: jax.Array, width: int, count: int) -> jax.Array:
    """Its product with a state is Re(C h)."""
    parts = nn.initializers.lecun_normal()(key, (2 * count, 2 * width), jnp.float32)
    c = _hippo(count)[1].T @ (parts[:, :width] + 1j * parts[:, width:])
    return jnp.vstack([c.real, -c.imag])
