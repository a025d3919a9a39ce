"""Optimizers as frozen descriptions, which compare equal and whose rate can be read back."""

import abc
import copy
import dataclasses
from typing import Annotated

import jax
import jax.numpy as jnp
import optax

from agents.components.schedules import Schedule, value_at
from agents.components.statistics import weights_of, with_weights
from agents.settings import (
    Fixed,
    Limit,
    Natural,
    NonNegative,
    Positive,
    Range,
    Settings,
    Traced,
    configurable,
)
from replay_memory.records import Tree, cast_like

Decay = Annotated[float, Range(lambda x: 0 <= x < 1, "of 0 or more and below 1")]
_SMALL_LEAF = 16_384
# Lets weights that start at zero move.
_LEAST_WEIGHT_NORM = 1e-3


class Optimizer(Settings, abc.ABC):
    learning_rate: Traced[NonNegative | Schedule]

    @abc.abstractmethod
    def transformation(self, learning_rate: jax.Array | float) -> optax.GradientTransformation:
        """Returns the optax transformation at one rate."""

    def transformation_at(self, step: jax.Array) -> optax.GradientTransformation:
        return self.transformation(value_at(self.learning_rate, step))

    def without_decay(self, *names: str) -> "Optimizer":
        """Returns the optimizer with no weight decay on these entries of the parameters."""
        return self

    def init(self, params: Tree) -> optax.OptState:
        return self.transformation(0.0).init(weights_of(params))

    def apply(
        self,
        params: Tree,
        gradients: Tree,
        state: optax.OptState,
        step: jax.Array,
        max_gradient_norm: float | None = None,
        scales: Tree = None,
    ) -> tuple[Tree, optax.OptState, jax.Array]:
        """Takes one step. Returns the parameters, the state and the norm before clipping.

        It leaves `params["statistics"]` as it is. `scales` has a factor on each weight's rate.
        """
        weights, gradients = weights_of(params), weights_of(gradients)
        norm = _global_norm(gradients)
        if max_gradient_norm is not None:
            scale = max_gradient_norm / jnp.maximum(norm, max_gradient_norm)
            gradients = jax.tree.map(lambda leaf: leaf * scale, gradients)
        updates, new_state = self.transformation_at(step).update(gradients, state, weights)
        if scales is not None:
            updates = jax.tree.map(jnp.multiply, updates, scales)
        params = with_weights(params, optax.apply_updates(weights, updates))
        return params, cast_like(state, new_state), norm


def _global_norm(tree: Tree) -> jax.Array:
    """Small leaves are joined first, since a kernel for each would cost more than their sums."""
    leaves = [leaf.ravel() for leaf in jax.tree.leaves(tree)]
    small = [leaf for leaf in leaves if leaf.size <= _SMALL_LEAF]
    parts = [leaf for leaf in leaves if leaf.size > _SMALL_LEAF]
    parts += [jnp.concatenate(small)] if small else []
    # The barrier keeps XLA from storing the squares in order to share them with the optimizer.
    return jnp.sqrt(sum(jnp.vdot(part, part) for part in map(jax.lax.optimization_barrier, parts)))


@configurable
class Adam(Optimizer):
    """Adam (Kingma and Ba 2015)."""

    learning_rate: Traced[NonNegative | Schedule] = 3e-4
    beta1: Decay = 0.9
    beta2: Decay = 0.999
    epsilon: Traced[Positive] = 1e-8

    def transformation(self, learning_rate: jax.Array | float) -> optax.GradientTransformation:
        return optax.adam(learning_rate, self.beta1, self.beta2, self.epsilon)


@configurable
class AdamW(Adam):
    """Adam with decoupled weight decay (Loshchilov and Hutter 2019).

    Each update also takes `learning_rate * weight_decay` of a weight away. Without `decay_biases`,
    that spares every vector, such as a bias or a norm's scale. It always spares SAC's temperature.
    """

    weight_decay: Traced[NonNegative] = 0.01
    decay_biases: bool = True

    _spared = frozenset[str]()

    def without_decay(self, *names: str) -> Optimizer:
        optimizer = copy.copy(self)
        optimizer.set_field("_spared", self._spared.union(names))
        return optimizer

    def transformation(self, learning_rate: jax.Array | float) -> optax.GradientTransformation:
        def decays(path: Tree, leaf: jax.Array) -> bool:
            is_spared = any(jax.tree_util.DictKey(name) in path[:1] for name in self._spared)
            return not is_spared and (self.decay_biases or leaf.ndim > 1)

        return optax.adamw(
            *(learning_rate, self.beta1, self.beta2, self.epsilon),
            weight_decay=self.weight_decay,
            mask=lambda weights: jax.tree.map_with_path(decays, weights),
        )


@configurable
class RAdam(Adam):
    """Rectified Adam (Liu et al. 2020), which needs no warm-up of the rate."""

    def transformation(self, learning_rate: jax.Array | float) -> optax.GradientTransformation:
        return optax.radam(learning_rate, self.beta1, self.beta2, self.epsilon)


@configurable
class RMSProp(Optimizer):
    """RMSProp as in TensorFlow 1, with epsilon under the root.

    The mean square starts at `initial_scale`: 1 in TensorFlow, and 0 in optax.
    """

    learning_rate: Traced[NonNegative | Schedule] = 2.5e-4
    decay: Decay = 0.95
    momentum: Fixed[Decay] = 0.0
    epsilon: Traced[Positive] = 1e-5
    centered: Fixed[bool] = True
    initial_scale: Fixed[NonNegative] = 1.0

    def transformation(self, learning_rate: jax.Array | float) -> optax.GradientTransformation:
        return optax.rmsprop(
            learning_rate,
            decay=self.decay,
            eps=self.epsilon,
            initial_scale=self.initial_scale,
            eps_in_sqrt=True,
            centered=self.centered,
            momentum=self.momentum or None,
        )


@configurable
class LaProp(Optimizer):
    """LaProp (Ziyin et al. 2020), after adaptive gradient clipping (Brock et al. 2021).

    It is Adam with the order swapped: each gradient is normalised before it joins the momentum.

    Attributes:
        max_gradient_ratio: The largest norm of an array's gradient, as a share of the array's own.
        warmup_updates: The updates over which the rate rises from zero.
    """

    learning_rate: Traced[NonNegative | Schedule] = 4e-5
    beta1: Decay = 0.9
    beta2: Decay = 0.999
    epsilon: Traced[Positive] = 1e-20
    max_gradient_ratio: Traced[Positive | None] = 0.3
    warmup_updates: Annotated[Natural, Limit(1_000_000_000)] = 1_000

    def transformation(self, learning_rate: jax.Array | float) -> optax.GradientTransformation:
        def rate(count: Tree) -> jax.Array:
            return learning_rate * jnp.minimum((count + 1) / max(self.warmup_updates, 1), 1.0)

        return optax.chain(
            optax.stateless_with_tree_map(self._clipped),
            optax.scale_by_rms(self.beta2, self.epsilon, eps_in_sqrt=False, bias_correction=True),
            optax.ema(self.beta1),
            optax.scale_by_learning_rate(rate),
        )

    def _clipped(self, gradient: Tree, weight: Tree) -> Tree:
        """Optax's own clips each unit by itself."""
        if self.max_gradient_ratio is None:
            return gradient
        size = jnp.maximum(_global_norm(weight), _LEAST_WEIGHT_NORM)
        return gradient / jnp.maximum(_global_norm(gradient) / (self.max_gradient_ratio * size), 1)


@dataclasses.dataclass(frozen=True)
class PlainAdam(Optimizer):
    """Adam at a rate that its user computes. No binding reaches it."""

    rate: Tree = 0.0

    def transformation(self, learning_rate: jax.Array | float) -> optax.GradientTransformation:
        return optax.adam(learning_rate)

    def transformation_at(self, step: jax.Array) -> optax.GradientTransformation:
        return self.transformation(self.rate)


@dataclasses.dataclass(frozen=True)
class OfOneEntry(Optimizer):
    """Trains one entry of the parameters, with a state that is laid out as that entry is."""

    optimizer: Optimizer
    name: str

    def transformation(self, learning_rate: jax.Array | float) -> optax.GradientTransformation:
        return self._inside(self.optimizer.transformation(learning_rate))

    def transformation_at(self, step: jax.Array) -> optax.GradientTransformation:
        return self._inside(self.optimizer.transformation_at(step))

    def _inside(self, inner: optax.GradientTransformation) -> optax.GradientTransformation:
        def update(updates: Tree, state: Tree, params: Tree = None) -> Tree:
            updates, state = inner.update(updates[self.name], state, params[self.name])
            return {self.name: updates}, state

        return optax.GradientTransformation(lambda params: inner.init(params[self.name]), update)


@dataclasses.dataclass(frozen=True)
class _Partition(Optimizer):
    rest: Optimizer
    own: Optimizer
    names: tuple[str, ...]

    def transformation(self, learning_rate: jax.Array | float) -> optax.GradientTransformation:
        return self._join(*(part.transformation(learning_rate) for part in (self.rest, self.own)))

    def transformation_at(self, step: jax.Array) -> optax.GradientTransformation:
        return self._join(self.rest.transformation_at(step), self.own.transformation_at(step))

    def _join(self, rest: Tree, own: Tree) -> optax.GradientTransformation:
        def labels(weights: Tree) -> dict[str, str]:
            return {name: "own" if name in self.names else "rest" for name in weights}

        return optax.partition({"rest": rest, "own": own}, labels)


def partition(optimizer: Optimizer, own: Optimizer | None, *names: str) -> Optimizer:
    """Returns an optimizer that hands the parameters of these names to `own`, if there is one."""
    return optimizer if own is None else _Partition(optimizer, own, names)
