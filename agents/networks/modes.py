"""Runs Flax modules in training mode or in evaluation mode.

A module is in training mode while `differentiate` takes the gradient of its weights. Then it gets
`train=True` and a key for dropout, and its batch statistics move. So acting, evaluation and target
networks change nothing, and no method between the loss and the module has to pass a flag on.
"""

import contextvars
import dataclasses
from collections.abc import Callable, Collection
from typing import Any

import flax.errors
import flax.linen as nn
import jax

from agents.components import statistics
from agents.components.statistics import BATCH_STATS
from agents.errors import InputError
from replay_memory.records import Tree, cast_like

# Keeps the masks apart from whatever else a loss draws with its key.
_DROPOUT_STREAM = (1 << 31) + 1


@dataclasses.dataclass
class _Objective:
    """One evaluation of a loss. `batch_stats` are those after each network's first pass."""

    trained: dict[int, jax.Array]
    key: jax.Array
    with_dropout: Collection[str]
    batch_stats: Tree = dataclasses.field(default_factory=dict)
    passes: int = 0

    def next_key(self) -> jax.Array:
        self.passes += 1
        return jax.random.fold_in(self.key, _DROPOUT_STREAM + self.passes)


_objective = contextvars.ContextVar[_Objective | None]("objective", default=None)


def differentiate(
    objective: Callable[[Tree], tuple[jax.Array, Any]],
    params: Tree,
    key: jax.Array,
    names: Collection[str] | None = None,
    with_dropout: Collection[str] = (),
) -> tuple[tuple[jax.Array, Any], Tree, Tree]:
    """Is `jax.value_and_grad(objective, has_aux=True)(params)`, with networks in training mode.

    Args:
        objective: Maps all the parameters to a loss and any other outputs.
        params: An agent's parameters.
        key: Draws the dropout masks.
        names: The entries of `params` to take gradients of. By default, all the weights.
        with_dropout: Entries that are in training mode in every pass, as targets too, unless they
            keep batch statistics.

    Returns:
        The loss with the other outputs, the gradients, and `params` with new batch statistics.
    """

    def join(weights: Tree) -> Tree:
        return statistics.with_weights(params, weights) if names is None else {**params, **weights}

    def run(weights: Tree) -> tuple[jax.Array, tuple[Any, Tree]]:
        present = _Objective({id(x): x for x in jax.tree.leaves(weights)}, key, with_dropout)
        token = _objective.set(present)
        try:
            loss, outputs = objective(join(weights))
        finally:
            _objective.reset(token)
        return loss, (outputs, present.batch_stats)

    weights = statistics.weights_of(params) if names is None else {n: params[n] for n in names}
    (loss, (outputs, moved)), gradients = jax.value_and_grad(run, has_aux=True)(weights)
    if moved:
        before = statistics.get(params, BATCH_STATS)
        params = statistics.put(params, BATCH_STATS, cast_like(before, {**before, **moved}))
    return (loss, outputs), gradients, params


def apply(
    module: nn.Module, params: Tree, name: str | None, /, *inputs: Any, **options: Any
) -> Any:
    """Applies the module whose weights are `params[name]`, or all of `params` without a name."""
    batch_stats = statistics.get(params, BATCH_STATS) or {}
    weights, batch_stats = (params[name], batch_stats.get(name)) if name else (params, batch_stats)
    variables = {"params": weights, **({BATCH_STATS: batch_stats} if batch_stats else {})}
    objective = _objective.get()
    is_training = objective is not None and (
        any(id(leaf) in objective.trained for leaf in jax.tree.leaves(weights))
        or (name in objective.with_dropout and not batch_stats)
    )
    with nn.intercept_methods(_drop_out_only_with_a_key):
        if objective is None or not is_training:
            return _evaluate(module, variables, *inputs, **options)
        options["rngs"] = {**options.get("rngs", {}), "dropout": objective.next_key()}
        if not batch_stats:
            return module.apply(variables, *inputs, **options)
        output, changed = module.apply(variables, *inputs, mutable=[BATCH_STATS], **options)
    moved = {name: changed[BATCH_STATS]} if name else changed[BATCH_STATS]
    objective.batch_stats = {**moved, **objective.batch_stats}
    return output


def is_training(module: nn.Module) -> bool:
    """Tells a module, while it is being applied, which mode it is in."""
    return module.has_rng("dropout")


def init_params(module: nn.Module, key: jax.Array, *inputs: Tree) -> Tree:
    """Returns a module's weights as a plain tree, with any batch statistics in "statistics"."""
    with nn.intercept_methods(_drop_out_only_with_a_key):
        variables = dict(module.init(key, *inputs))
    params, batch_stats = variables.pop("params", {}), variables.pop(BATCH_STATS, None)
    if variables:
        raise InputError(
            f"The network keeps {', '.join(variables)} beside its parameters, which agents do not "
            f"carry. Keep its state in the collection {BATCH_STATS!r}."
        )
    return statistics.put(params, BATCH_STATS, batch_stats) if batch_stats else params


def _evaluate(module: nn.Module, variables: Tree, /, *inputs: Any, **options: Any) -> Any:
    try:
        return module.apply(variables, *inputs, **options)
    except flax.errors.ModifyScopeVariableError:
        raise InputError(
            "The network changes its batch statistics while it acts. Give its __call__ a keyword "
            "`train`, and write nn.BatchNorm(use_running_average=not train)."
        ) from None


def _drop_out_only_with_a_key(call: Any, arguments: Any, keywords: Any, context: Any) -> Any:
    """Lets a module that takes no `train` use `nn.Dropout` too."""
    layer = context.module
    if not (isinstance(layer, nn.Dropout) and context.method_name == "__call__"):
        return call(*arguments, **keywords)
    if not is_training(layer):
        return arguments[0] if arguments else keywords["inputs"]
    if layer.deterministic is None and len(arguments) < 2:
        keywords = {"deterministic": False, **keywords}
    return call(*arguments, **keywords)
