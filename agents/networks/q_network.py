"""The head of every value agent: plain, noisy, dueling, distributional or implicit."""

import functools
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp

from agents import spaces
from agents.components import statistics
from agents.components.statistics import OBSERVATIONS
from agents.networks import modes
from agents.networks.dense import Dense, NoisyDense
from agents.networks.encoder import Encoder
from agents.networks.recurrence import unroll
from agents.networks.torsos import INITIALIZERS, Torso
from replay_memory.records import History, Tree
from replay_memory.views import zero_where


class QNetworkCarry(NamedTuple):
    """What a recurrent Q-network knows of an episode. An input that it does not read is empty."""

    memories: Any  # The hidden state, under the name that it has in every agent.
    previous_action: jax.Array  # One-hot.
    previous_reward: jax.Array


class RecurrentInputs(NamedTuple):
    """A batch of observations as a recurrent Q-network reads them.

    `carry` is that from before each observation. With a `history`, it is that from before each
    sequence, and the observations are the transitions' first ones or, with `is_next`, their last.
    """

    observation: Tree
    carry: QNetworkCarry
    history: History | None = None
    is_next: bool = False


class QNetwork(Encoder, kw_only=True):
    """An encoder with its head, from observations to [batch, action, output].

    With `fractions` of shape [batch, n], the outputs are those n quantiles of the return
    (Dabney et al. 2018). Dueling is that of Wang et al. 2016. With `head_size`, the head has a
    hidden layer: one for each dueling stream, or one in all with `shares_head_layer`.

    It extends `Encoder`, and does not hold one, because noise and fractions reach into the torso's
    layers. With a recurrent cell they come after it. A call then returns the hidden state as well,
    and takes it back as `memory`, beside the `previous` action (one-hot) and reward that it reads.
    """

    num_actions: int
    num_outputs: int = 1
    dueling: bool = False
    noise_scale: float | None = None
    embedding_dim: int = 64
    head_size: int | None = None
    shares_head_layer: bool = False
    burn_in: int = 0
    reads_action: bool = False
    reads_reward: bool = False

    @nn.compact
    def __call__(
        self,
        observation: Tree,
        fractions: jax.Array | None = None,
        memory: jax.Array | None = None,
        previous: jax.Array | None = None,
    ) -> Any:
        moments = statistics.get(self.variables.get("params", {}), OBSERVATIONS)
        if not self.cell:
            condition = None if fractions is None else functools.partial(self._condition, fractions)
            x, _ = self.encode(observation, moments=moments, dense=self._dense, condition=condition)
            return self._head(x)
        if previous is None:
            previous = _previous(self.initial_carry(spaces.batch_size(observation)))
        x, memory = self.encode(observation, memory, None, moments, previous)
        return self._head(x if fractions is None else self._condition(fractions, x)), memory

    @nn.compact
    def up_to_head(self, *inputs: Any) -> tuple[jax.Array, Any]:
        return self.encode(*inputs)

    @nn.compact
    def head_alone(self, x: jax.Array, fractions: jax.Array | None = None) -> jax.Array:
        return self._head(x if fractions is None else self._condition(fractions, x))

    @nn.nowrap
    def run(
        self, params: Tree, key: jax.Array | None, observation: Tree, *inputs: Any
    ) -> jax.Array:
        """Applies the network, with noise if it is noisy and gets a key."""
        options: dict[str, Any] = {"rngs": {} if key is None else {"noise": key}}
        if not self.cell:
            return jnp.asarray(modes.apply(self, params, None, observation, *inputs, **options))
        if not isinstance(observation, RecurrentInputs):
            observation = RecurrentInputs(
                observation, self.initial_carry(spaces.batch_size(observation))
            )
        x = self._recall(params, observation)
        return jnp.asarray(
            modes.apply(self, params, None, x, *inputs, method="head_alone", **options)
        )

    @nn.nowrap
    def initial_carry(self, size: int) -> QNetworkCarry:
        action = jnp.zeros((size, self.num_actions if self.reads_action else 0))
        return QNetworkCarry(
            self.initial_hidden_state(size), action, jnp.zeros((size, int(self.reads_reward)))
        )

    @nn.nowrap
    def carry_after(self, hidden: Any, action: jax.Array, reward: jax.Array) -> QNetworkCarry:
        one_hot = jax.nn.one_hot(action, self.num_actions if self.reads_action else 0)
        return QNetworkCarry(hidden, one_hot, reward[..., None][..., : int(self.reads_reward)])

    @nn.nowrap
    def advance(
        self,
        params: Tree,
        observation: Tree,
        carry: QNetworkCarry,
        is_first: jax.Array | None = None,
    ) -> Any:
        """Returns the features and the hidden state, after one step or, with `is_first`, many."""
        moments = statistics.get(params, OBSERVATIONS)
        inputs = observation, carry.memories, is_first, moments, _previous(carry)
        return modes.apply(self, params, None, *inputs, method="up_to_head")

    @nn.nowrap
    def _recall(self, params: Tree, given: RecurrentInputs) -> Any:
        """Returns the features that the head reads."""
        if (history := given.history) is None:
            return self.advance(params, given.observation, given.carry)[0]
        after = self.carry_after(None, history.action, history.reward)
        before = jax.tree.map(
            lambda first, rest: jnp.concatenate([first[:, None], rest[:, :-1]], 1),
            given.carry._replace(memories=None),
            after,
        )

        def encode(inputs: Tree, hidden: Tree, is_first: jax.Array) -> Any:
            observation, carry = inputs
            return self.advance(params, observation, carry._replace(memories=hidden), is_first)

        inputs = history.observation, zero_where(history.is_first, before)
        features, hidden = unroll(encode, inputs, given.carry.memories, history, self.burn_in)
        if not given.is_next:
            return features
        last = jax.tree.map(lambda leaf: jax.lax.collapse(leaf, 0, 2)[history.last], after)
        return self.advance(params, given.observation, last._replace(memories=hidden))[0]

    @nn.nowrap
    def _dense(self, *arguments: Any, **keywords: Any) -> Any:
        if self.noise_scale is None:
            return Dense(*arguments, **keywords)
        return NoisyDense(*arguments, noise_scale=self.noise_scale, **keywords)  # type: ignore[misc]

    @nn.nowrap
    def _kernel_init(self) -> Any:
        is_ours = isinstance(self.torso, Torso)
        return self.torso.kernel_init if is_ours else INITIALIZERS["xavier_uniform"]

    @nn.nowrap
    def _condition(self, fractions: jax.Array, x: jax.Array) -> jax.Array:
        cosines = jnp.cos(jnp.pi * jnp.arange(1, self.embedding_dim + 1) * fractions[..., None])
        embedding = Dense(
            x.shape[-1], kernel_init=self._kernel_init(), name="embedding", parent=self
        )
        return x[:, None] * nn.relu(embedding(cosines))

    @nn.nowrap
    def _head(self, x: jax.Array) -> jax.Array:
        """`x` is [batch, feature], or [batch, fraction, feature]."""
        dense = functools.partial(self._dense, kernel_init=self._kernel_init())

        def hidden(name: str) -> jax.Array:
            return nn.relu(dense(self.head_size, name=name)(x)) if self.head_size else x

        def output(x: jax.Array, actions: int, name: str) -> jax.Array:
            has_bias = getattr(self.torso, "head_has_bias", True)
            y: jax.Array = dense(actions * self.num_outputs, use_bias=has_bias, name=name)(x)
            return y.reshape(len(y), actions, -1) if y.ndim == 2 else y.swapaxes(1, 2)

        shared = hidden("hidden")
        q = output(shared, self.num_actions, "head")
        if not self.dueling:
            return q
        value = output(
            shared if self.shares_head_layer else hidden("value_hidden"), 1, "value_head"
        )
        return value + q - q.mean(1, keepdims=True)


def _previous(carry: QNetworkCarry) -> jax.Array:
    return jnp.concatenate([carry.previous_action, carry.previous_reward], -1)
