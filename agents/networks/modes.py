"""Runs Flax modules in training mode or in evaluation mode.

A module is in training mode while `differentiate` takes the gradient of its weights. Then it gets
`train=True` and a key for dropout, and its batch statistics move. So acting, evaluation and target
networks change nothing, and no method between the loss and the module has to pass a flag on.

What marks those weights is the tangent that JAX carries with them. It goes wherever they go,
through `jit` or a cast, and ends at `stop_gradient`.
"""

import contextvars
import dataclasses
import functools
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import get_opaque_trace_state

from agents.components import parts, statistics
from agents.components.statistics import BATCH_STATS
from agents.errors import InputError
from agents.networks import threaded
from agents.networks.flags import Watch
from replay_memory.records import Tree, cast_like

# Keeps the masks apart from whatever else a loss draws with its key.
_DROPOUT_STREAM = (1 << 31) + 1
Path = tuple[str, ...]


class _Passes(NamedTuple):
    """What passes in training mode hand on. Only a network's first moves its statistics."""

    key: jax.Array
    count: Any
    batch_stats: dict[Path, jax.Array]
    has_moved: dict[Path, Any]


@dataclasses.dataclass
class _Loss:
    """A loss that is being evaluated. Python keeps its `passes`, unless they are threaded."""

    passes: _Passes
    with_dropout: Collection[str]
    frozen: Collection[str]
    is_threaded: bool
    trace: Any = dataclasses.field(default_factory=get_opaque_trace_state)
    has_modes: bool = False
    has_wrapped_pass: bool = False


class _NeedsThreading(Exception):
    """A loss has dropout or batch statistics, and runs a network inside `jit` or the like."""


_loss = contextvars.ContextVar[_Loss | None]("loss", default=None)
# Keeps `jit` from reusing, within a loss, what it traced outside one.
_jit_context = jax.make_user_context(None)


def differentiate(
    objective: Callable[[Tree], tuple[jax.Array, Any]],
    params: Tree,
    key: jax.Array,
    names: Collection[str] | None = None,
    with_dropout: Collection[str] = (),
    frozen: Collection[str] = (),
) -> tuple[tuple[jax.Array, Any], Tree, Tree]:
    """Is `jax.value_and_grad(objective, has_aux=True)(params)`, with networks in training mode.

    Args:
        objective: Maps all the parameters to a loss and any other outputs.
        params: An agent's parameters.
        key: Draws the dropout masks.
        names: The entries of `params` to take gradients of. By default, all the weights.
        with_dropout: Entries that are in training mode in every pass, as targets too, unless they
            keep batch statistics.
        frozen: The paths of parts that get no gradient, and stay in evaluation mode.

    Returns:
        The loss with the other outputs, the gradients, and `params` with new batch statistics.
    """
    before = statistics.get(params, BATCH_STATS) or {}
    flat = flatten_dict(before)
    first = _Passes(key, 0, flat, dict.fromkeys(flat, False))

    def unless_frozen(path: str, leaf: jax.Array) -> jax.Array:
        is_frozen = any(parts.is_within(path, part) for part in frozen)
        return jax.lax.stop_gradient(leaf) if is_frozen else leaf

    def evaluate(weights: Tree, is_threaded: bool) -> tuple[_Passes, Any]:
        weights = parts.map_with_path(unless_frozen, weights) if frozen else weights
        whole = statistics.with_weights(params, weights) if names is None else {**params, **weights}
        token = _loss.set(loss := _Loss(first, with_dropout, frozen, is_threaded))
        try:
            with _jit_context((is_threaded, tuple(with_dropout), tuple(frozen))):
                result = objective(whole)
        finally:
            _loss.reset(token)
        return loss.passes, result

    def run(weights: Tree) -> tuple[jax.Array, tuple[Any, Tree]]:
        try:
            passes, (loss, outputs) = evaluate(weights, is_threaded=False)
        except _NeedsThreading:
            counted = first._replace(count=jnp.uint32(0))
            passes, (loss, outputs) = threaded.run(lambda: evaluate(weights, True)[1], counted)
        return loss, (outputs, unflatten_dict(passes.batch_stats))

    weights = statistics.weights_of(params) if names is None else {n: params[n] for n in names}
    (loss, (outputs, moved)), gradients = jax.value_and_grad(run, has_aux=True)(weights)
    if before:
        params = statistics.put(params, BATCH_STATS, moved)
    return (loss, outputs), gradients, params


def apply(
    module: nn.Module, params: Tree, name: str | None, /, *inputs: Any, **options: Any
) -> Any:
    """Applies the module whose weights are `params[name]`, or all of `params` without a name."""
    batch_stats = statistics.get(params, BATCH_STATS) or {}
    weights, batch_stats = (params[name], batch_stats.get(name)) if name else (params, batch_stats)
    variables = {"params": weights, **({BATCH_STATS: batch_stats} if batch_stats else {})}
    loss = _loss.get()
    watch = Watch(name, loss.frozen if loss else ())
    in_mode = functools.partial(watch.apply, module, variables, *inputs)
    if loss is None:
        return in_mode(**options)

    def train(key: jax.Array) -> tuple[Any, Tree]:
        rngs = {**options.get("rngs", {}), "dropout": key}
        output, changed = in_mode(**{**options, "rngs": rngs}, mutable=[BATCH_STATS])
        return output, cast_like(batch_stats or {}, changed.get(BATCH_STATS, {}))

    def evaluate(_: jax.Array | None = None) -> tuple[Any, Tree]:
        return in_mode(**options), batch_stats or {}

    always_trains = name in loss.with_dropout and not batch_stats
    paths = [(name, *path) if name else path for path in flatten_dict(batch_stats or {})]
    if loss.is_threaded:
        is_training = _has_tangent(weights)[0] | always_trains
        # Under `vmap`, each slice of these gets a key.
        arrays = [x for x in jax.tree.leaves((weights, inputs)) if isinstance(x, jax.Array)]
        (key,) = threaded.request(_next_key, [is_training, *arrays], [loss.passes.key])
        output, moved = jax.lax.cond(is_training, train, evaluate, key)
        (is_kept,) = threaded.request(
            _keeping(paths), [is_training, *flatten_dict(moved).values()], [is_training]
        )
        # JAX would drop a request on which no output depends.
        return jax.tree.map(lambda x: jnp.where(is_kept, x, x), output)

    is_wrapped = get_opaque_trace_state() != loss.trace
    if not is_wrapped and (always_trains or _has_tangent(weights)[1]):
        loss.passes, (key,) = _next_key(loss.passes, [True])
        output, moved = train(key)
        loss.passes, _ = _keeping(paths)(loss.passes, [True, *flatten_dict(moved).values()])
    else:
        output, _ = evaluate()
    loss.has_modes |= watch.has_modes
    loss.has_wrapped_pass |= is_wrapped
    if loss.has_modes and loss.has_wrapped_pass:
        raise _NeedsThreading
    return output


def init_params(module: nn.Module, key: jax.Array, *inputs: Tree) -> Tree:
    """Returns a module's weights as a plain tree, with any batch statistics in "statistics"."""
    with nn.intercept_methods(Watch()):
        variables = dict(module.init(key, *inputs))
    params, batch_stats = variables.pop("params", {}), variables.pop(BATCH_STATS, None)
    if variables:
        raise InputError(
            f"The network keeps {', '.join(variables)} beside its parameters, which agents do not "
            f"carry. Keep its state in the collection {BATCH_STATS!r}."
        )
    return statistics.put(params, BATCH_STATS, batch_stats) if batch_stats else params


def _has_tangent(weights: Tree) -> tuple[jax.Array, bool]:
    """Answers as an array, and as a bool. Inside `jit` or the like, JAX only knows it later."""
    answers = []

    @jax.custom_jvp
    def probe(_: Tree) -> Any:
        return 0.0

    def with_tangents(_: Tree, tangents: Tree) -> Any:
        answers.append(not all(isinstance(x, SymbolicZero) for x in jax.tree.leaves(tangents)))
        return jnp.asarray(float(answers[-1])), jnp.asarray(0.0)

    probe.defjvp(with_tangents, symbolic_zeros=True)
    return probe(weights) > 0, any(answers)


def _next_key(passes: _Passes, operands: threaded.Arrays) -> tuple[_Passes, threaded.Arrays]:
    count = passes.count + operands[0]
    key = jax.random.fold_in(passes.key, np.uint32(_DROPOUT_STREAM) + count)
    return passes._replace(count=count), [key]


def _keeping(paths: list[Path]) -> threaded.Step:
    def keep(passes: _Passes, operands: threaded.Arrays) -> tuple[_Passes, threaded.Arrays]:
        is_training, *values = operands
        batch_stats, has_moved = dict(passes.batch_stats), dict(passes.has_moved)
        for path, value in zip(paths, values, strict=True):
            is_first = is_training > has_moved[path]
            batch_stats[path] = jnp.where(is_first, value, batch_stats[path])
            has_moved[path] |= is_training
        return passes._replace(batch_stats=batch_stats, has_moved=has_moved), [is_training]

    return keep
