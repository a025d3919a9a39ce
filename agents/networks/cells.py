"""The protocol of a recurrent cell, and the two gated ones."""

from collections.abc import Mapping
from typing import ClassVar

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.interpreters.partial_eval import dce_jaxpr

from agents.components import precision
from agents.errors import InputError
from agents.networks.dense import Dense, product
from agents.networks.torsos import configurable_network
from agents.settings import Settings, Size
from replay_memory.records import Tree
from replay_memory.views import zero_where

Shape = tuple[int, ...]


class Cell(nn.Module, Settings, kw_only=True):
    """Carries a hidden state from step to step. It is float32, and zero when an episode starts.

    A subclass defines `__call__` or `sequence`, and gets the other.

    Attributes:
        size: Its width. By default, the agent's `memory_size`.
    """

    size: Size | None = None

    def __post_init__(self) -> None:
        Settings.__post_init__(self)
        bases = type(self).__mro__
        if not any(
            {"__call__", "sequence"} & vars(own).keys() for own in bases[: bases.index(Cell)]
        ):
            raise InputError(
                f"{type(self).__name__} needs a method __call__(self, state, inputs), which "
                "returns the next state and the outputs."
            )
        super().__post_init__()

    @property
    def width(self) -> int:
        assert self.size is not None, "Outside an agent, a cell needs its size."
        return self.size

    @property
    def state_shape(self) -> Shape | Mapping[str, Shape]:
        """That of one environment's state, or a dict of them."""
        return (self.width,)

    @property
    def window(self) -> int:
        """If above 0, the state's first axis is that many earlier steps, the oldest first.

        Then agents store no whole state, but rebuild it from those steps.
        """
        return 0

    @property
    def burn_in(self) -> int:
        """The earlier steps from which an agent with a replay rebuilds such a state."""
        return self.window

    @nn.nowrap
    def initial_state(self, batch_size: int) -> Tree:
        if isinstance(shape := self.state_shape, Mapping):
            return {name: jnp.zeros((batch_size, *own)) for name, own in shape.items()}
        return jnp.zeros((batch_size, *shape))

    def __call__(self, state: Tree, inputs: jax.Array) -> tuple[Tree, jax.Array]:
        """Takes one step of [batch, feature] inputs. Returns the next state and the outputs."""
        both = self.sequence(state, inputs[:, None], jnp.zeros((len(inputs), 1), bool))
        state, outputs = jax.tree.map(lambda leaf: leaf.squeeze(1), both)
        return state, outputs

    def sequence(
        self, state: Tree, inputs: jax.Array, is_first: jax.Array
    ) -> tuple[Tree, jax.Array]:
        """Takes [batch, time, feature] inputs. Returns the state after each, and the outputs.

        The state is zeroed before each step that `is_first` marks.
        """

        def step(cell: Cell, state: Tree, row: tuple[jax.Array, jax.Array]) -> Tree:
            inputs, is_first = row
            state, outputs = cell(zero_where(is_first, state), inputs)
            return state, (state, outputs)

        over_time = nn.scan(
            step,
            variable_broadcast=True,
            split_rngs={"params": False, "dropout": True},
            in_axes=1,
            out_axes=1,
        )
        _, (states, outputs) = over_time(self, state, (inputs, is_first))
        return states, outputs


def check_cell(cell: Cell, state: Tree, inputs: jax.Array) -> None:
    """Refuses a user's cell that returns the wrong things, or that cannot forget an episode."""
    name, key = type(cell).__name__, jax.random.key(0)
    result, _ = jax.eval_shape(cell.init_with_output, key, state, inputs)
    if not (isinstance(result, tuple) and len(result) == 2):
        raise InputError(f"{name} must return a pair: the next state, and the outputs.")
    given, wanted = (jax.tree.map(lambda leaf: leaf.shape, own) for own in (result[0], state))
    if given != wanted:
        raise InputError(
            f"{name} must first return the next state, of shape {wanted}, but it gave {given}. For "
            "another state, set state_shape."
        )

    def outputs(is_first: jax.Array) -> Tree:
        steps = jnp.stack([inputs, inputs], 1)
        return cell.init_with_output(key, state, steps, is_first, method="sequence")[0]

    program = jax.make_jaxpr(outputs)(jnp.zeros((len(inputs), 2), bool)).jaxpr
    if not any(dce_jaxpr(program, [True] * len(program.outvars))[1]):
        raise InputError(
            f"{name}.sequence ignores is_first, so its state would run on into the next episode. "
            "Zero the state before each step that is_first marks."
        )


class GatedCell(Cell, kw_only=True):
    """Projects all the inputs of a sequence at once. Its weights lie directly in the encoder."""

    num_gates: ClassVar[int]

    @nn.nowrap
    def advance(self, state: jax.Array, drive: jax.Array, kernel: jax.Array) -> jax.Array:
        """Returns the next state, whose last `size` numbers are the output."""
        raise NotImplementedError

    @nn.compact
    def __call__(self, state: jax.Array, inputs: jax.Array) -> tuple[jax.Array, jax.Array]:
        state = self.advance(state, *self._drive_and_kernel(inputs))
        return state, state[..., -self.width :]

    @nn.compact
    def sequence(
        self, state: jax.Array, inputs: jax.Array, is_first: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        drives, kernel = self._drive_and_kernel(inputs)

        def step(state: jax.Array, row: tuple[jax.Array, jax.Array]) -> Tree:
            drive, is_first = row
            state = self.advance(zero_where(is_first, state), drive, kernel)
            return state, state

        states = jax.lax.scan(step, state, (drives.swapaxes(0, 1), is_first.T))[1].swapaxes(0, 1)
        return states, states[..., -self.width :]

    @nn.nowrap
    def _drive_and_kernel(self, inputs: jax.Array) -> tuple[jax.Array, jax.Array]:
        shape = self.width, self.num_gates * self.width
        drive = Dense(shape[1], name="cell_input")(inputs)
        return drive, self.param("cell_kernel", nn.initializers.orthogonal(), shape)


@configurable_network
class LSTM(GatedCell, kw_only=True):
    """The long short-term memory of Hochreiter and Schmidhuber 1997, with a forget bias of 1.

    c = sigmoid(f + 1) c + sigmoid(i) tanh(g),  h = sigmoid(o) tanh(c)
    """

    num_gates: ClassVar[int] = 4

    @property
    def state_shape(self) -> Shape:
        return (2 * self.width,)

    @nn.nowrap
    def advance(self, state: jax.Array, drive: jax.Array, kernel: jax.Array) -> jax.Array:
        c, h = jnp.split(state, 2, -1)
        enter, candidate, forget, leave = jnp.split(drive + _recurrent_product(h, kernel), 4, -1)
        c = nn.sigmoid(forget + 1) * c + nn.sigmoid(enter) * jnp.tanh(candidate)
        return jnp.concatenate([c, nn.sigmoid(leave) * jnp.tanh(c)], -1)


@configurable_network
class GRU(GatedCell, kw_only=True):
    """The gated recurrent unit of Cho et al. 2014.

    h = z h + (1 - z) tanh(W x + r U h),  with gates z and r of both x and h
    """

    num_gates: ClassVar[int] = 3

    @nn.nowrap
    def advance(self, state: jax.Array, drive: jax.Array, kernel: jax.Array) -> jax.Array:
        x_r, x_z, x_n = jnp.split(drive, 3, -1)
        h_r, h_z, h_n = jnp.split(_recurrent_product(state, kernel), 3, -1)
        keep = nn.sigmoid(x_z + h_z)
        return keep * state + (1 - keep) * jnp.tanh(x_n + nn.sigmoid(x_r + h_r) * h_n)


def _recurrent_product(h: jax.Array, kernel: jax.Array) -> jax.Array:
    return product(h, kernel) if precision.is_bfloat16() else h @ kernel
