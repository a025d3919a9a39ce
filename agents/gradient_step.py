"""The one gradient step, and the settings for fine-tuning that it follows."""

from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import jax

from agents.components import parts, statistics
from agents.components.optimizers import Optimizer
from agents.errors import InputError
from agents.networks.modes import differentiate
from replay_memory.records import Tree

Objective = Callable[[Tree], tuple[jax.Array, Any]]


class WeightRules(NamedTuple):
    """What an agent asks of every step. Parts are named by their whole paths."""

    frozen: tuple[str, ...] = ()
    scales: Mapping[str, float] = {}
    after_optimizer: Callable[[Tree], Tree] = lambda weights: weights

    @classmethod
    def find(
        cls, owner: str, params: Tree, frozen: Collection[str], scales: Mapping[str, float]
    ) -> "WeightRules":
        """Looks up the parts that an agent's settings name."""
        if not (frozen or scales):
            return cls()
        paths = parts.shapes(params)
        rules = cls(
            tuple(part for name in frozen for part in parts.find(f"{owner}.frozen", name, paths)),
            {
                part: scales[name]
                for name in sorted(scales, key=len)
                for part in parts.find(f"{owner}.learning_rate_scales", name, paths)
            },
        )
        if all(map(rules.is_frozen, paths)):
            raise InputError(f"{owner}.frozen leaves no weight to train. Take a part out of it.")
        return rules

    def is_frozen(self, path: str) -> bool:
        return any(parts.is_within(path, part) for part in self.frozen)

    def scales_of(self, weights: Tree) -> Tree:
        """Returns the factor on each array's learning rate. The innermost part's counts."""

        def scale(path: str, _: jax.Array) -> float:
            around = [part for part in self.scales if parts.is_within(path, part)]
            return self.scales[max(around, key=len)] if around else 1.0

        return parts.map_with_path(scale, weights) if self.scales else None

    def keep_frozen(self, before: Tree, after: Tree) -> Tree:
        """Returns the parameters `after`, with the frozen parts as they were `before`."""

        def choose(path: str, old: jax.Array, new: jax.Array) -> jax.Array:
            return old if self.is_frozen(path) else new

        return parts.map_with_path(choose, before, after) if self.frozen else after


class Descent(NamedTuple):
    params: Tree
    optimizer_state: Tree
    outputs: Any
    gradient_norm: jax.Array


_NO_RULES = WeightRules()


def descend(
    objective: Objective,
    params: Tree,
    optimizer: Optimizer,
    optimizer_state: Tree,
    key: jax.Array,
    step: jax.Array,
    *,
    names: Collection[str] | None = None,
    with_dropout: Collection[str] = (),
    max_gradient_norm: float | None = None,
    rules: WeightRules = _NO_RULES,
) -> Descent:
    """Moves the entries `names` of the parameters, or all the weights, down the objective.

    The other arguments are those of `differentiate` and of `Optimizer.apply`.
    """
    (_, outputs), gradients, moved = differentiate(
        objective, params, key, names, with_dropout, rules.frozen
    )
    weights = statistics.weights_of(params) if names is None else {n: params[n] for n in names}
    weights, optimizer_state, norm = optimizer.apply(
        weights, gradients, optimizer_state, step, max_gradient_norm, rules.scales_of(weights)
    )
    weights = rules.after_optimizer(weights)
    moved = statistics.with_weights(moved, weights) if names is None else {**moved, **weights}
    return Descent(rules.keep_frozen(params, moved), optimizer_state, outputs, norm)
