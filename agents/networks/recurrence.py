"""Recovers, for learning, the hidden states that a cell had or would have while it acted."""

from collections.abc import Callable
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp

from agents.networks.cells import GRU, LSTM, Cell
from agents.networks.gtrxl import GTrXL
from agents.networks.linear_cells import S5, MinGRU
from replay_memory.records import History, Tree
from replay_memory.views import zero_where

CellName = Literal["lstm", "gru", "s5", "min_gru", "gtrxl"]
CELLS: dict[str, type[Cell]] = {
    "lstm": LSTM,
    "gru": GRU,
    "s5": S5,
    "min_gru": MinGRU,
    "gtrxl": GTrXL,
}


def unroll(
    encode: Callable[[Tree, Tree, jax.Array], tuple[jax.Array, Tree]],
    inputs: Tree,
    state: Tree,
    history: History,
    burn_in: int,
) -> tuple[jax.Array, Tree]:
    """Returns the features at each transition's first step, and the hidden state after its last.

    `encode(inputs, state, is_first)` runs [sequence, time] steps, and returns their features and
    hidden states. No gradient flows through the first `burn_in` steps.
    """

    def run(steps: slice, state: Tree) -> tuple[jax.Array, Tree]:
        given, is_first = jax.tree.map(lambda leaf: leaf[:, steps], (inputs, history.is_first))
        return encode(given, state, is_first)

    def pick(steps: Tree, position: jax.Array) -> Tree:
        if burn_in:
            position = position - (position // history.is_first.shape[1] + 1) * burn_in
        return jax.tree.map(lambda leaf: jax.lax.collapse(leaf, 0, 2)[position], steps)

    if burn_in:
        _, states = run(slice(burn_in), state)
        state = jax.lax.stop_gradient(jax.tree.map(lambda leaf: leaf[:, -1], states))
    features, states = run(slice(burn_in, None), state)
    return pick(features, history.first), pick(states, history.last)


class Windows(NamedTuple):
    """A rollout's hidden states, for a cell with a `window`.

    Leaves lead with [time, env], and begin `window - 1` steps before the rollout. `newest` is the
    last entry of the state from before each step, so the entries before it lie in earlier rows.
    """

    newest: Tree
    ended: jax.Array

    def at(self, row: jax.Array, window: int) -> Tree:
        """Returns the [env, window, ...] states from before one row of the rollout."""
        newest, ended = jax.tree.map(
            lambda leaf: jax.lax.dynamic_slice_in_dim(leaf, row, window).swapaxes(0, 1), self
        )
        is_of_earlier_episode = jax.lax.cummax(jnp.int8(ended).at[:, -1].set(0), 1, reverse=True)
        return zero_where(is_of_earlier_episode > 0, newest)
