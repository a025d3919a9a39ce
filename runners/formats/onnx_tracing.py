"""Traces a function into plain primitives with a symbolic batch size.

Networks call `len(x)`, which a symbolic size does not allow. So they are traced on one row, and
only the resulting primitives are batched. None of the agent's code runs under jax2onnx's patches.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.extend import core
from jax.interpreters.partial_eval import dce_jaxpr

from agents.errors import InputError

_CALLS = ("jit", "closed_call", "custom_jvp_call", "custom_vjp_call", "remat2")
_POOLS: dict[str, tuple[Callable[..., jax.Array], float]] = {
    "reduce_window_max": (lax.max, -np.inf),
    "reduce_window_min": (lax.min, np.inf),
    "reduce_window_sum": (lax.add, 0.0),
}


def for_any_batch(function: Callable[..., Any], example: Sequence[Any]) -> core.ClosedJaxpr:
    """`function` maps arrays to a list of arrays. `example` is a batch of one."""
    traced = jax.make_jaxpr(function)(*example)
    live, _ = dce_jaxpr(traced.jaxpr, [True] * len(traced.out_avals), instantiate=True)

    def on_row(*row: jax.Array) -> list[jax.Array]:
        outputs = _evaluate(live, traced.consts, [x[None] for x in row])
        return [lax.squeeze(y, [0]) for y in outputs]

    (batch,) = jax.export.symbolic_shape("batch")
    inputs = [jax.ShapeDtypeStruct((batch, *x.shape[1:]), x.dtype) for x in traced.in_avals]
    return jax.make_jaxpr(jax.vmap(on_row))(*inputs)


def _evaluate(jaxpr: core.Jaxpr, constants: Sequence[Any], inputs: Sequence[Any]) -> list[Any]:
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *inputs], strict=True))

    def read(atom: Any) -> Any:
        return atom.val if isinstance(atom, core.Literal) else values[atom]

    for equation in jaxpr.eqns:
        # One without results, such as a debug print, cannot change an action.
        if equation.outvars:
            results = _apply(equation.primitive, list(map(read, equation.invars)), equation.params)
            values.update(zip(equation.outvars, map(_constant_if_empty, results), strict=True))
    return list(map(read, jaxpr.outvars))


def _constant_if_empty(x: Any) -> Any:
    """ONNX cannot reshape an array that has a symbolic size and no elements."""
    return x if np.size(x) else np.zeros(x.shape, x.dtype)


def _apply(primitive: core.Primitive, operands: list[Any], params: dict[str, Any]) -> Any:
    if primitive.name in _CALLS:
        body = params["jaxpr" if "jaxpr" in params else "call_jaxpr"]
        return _evaluate(getattr(body, "jaxpr", body), getattr(body, "consts", ()), operands)
    if primitive.name == "concatenate":
        operands = [operand for operand in operands if operand.size] or operands
    if not any(isinstance(operand, jax.core.Tracer) for operand in operands):
        # What only the parameters decide, such as a spectral norm, is stored and not recomputed.
        with jax.ensure_compile_time_eval():
            results = primitive.bind(*operands, **params)
    elif primitive.name in _POOLS:
        results = _pool(*_POOLS[primitive.name], *operands, **params)
    elif primitive.name == "dot_general" and _is_row_times_matrix(operands, params):
        # Batched, this is a plain matrix product. With the row's own axis it would be an Einsum.
        params = {**params, "dimension_numbers": (((0,), (0,)), ((), ()))}
        results = primitive.bind(lax.squeeze(operands[0], [0]), operands[1], **params)[None]
    elif primitive.name == "pad":
        results = _pad(operands[0], operands[1], params["padding_config"])
    else:
        results = primitive.bind(*operands, **params)
    return results if primitive.multiple_results else [results]


def _is_row_times_matrix(operands: list[Any], params: dict[str, Any]) -> bool:
    is_row = operands[0].shape[:-1] == (1,)
    return is_row and params["dimension_numbers"] == (((1,), (0,)), ((), ()))


def _pool(
    combine: Callable[..., jax.Array], neutral: float, x: jax.Array, **params: Any
) -> jax.Array:
    """Pools by strided slices: ONNX Runtime rejects what jax2onnx makes of a `reduce_window`."""
    sizes, strides = params["window_dimensions"], params["window_strides"]
    gaps = [dilation - 1 for dilation in params["base_dilation"]]
    padding = [(*edges, gap) for edges, gap in zip(params["padding"], gaps, strict=True)]
    x = _pad(x, np.array(neutral, x.dtype), padding)
    for axis, (size, stride) in enumerate(zip(sizes, strides, strict=True)):
        if (size, stride) != (1, 1):
            starts = [index * params["window_dilation"][axis] for index in range(size)]
            length = x.shape[axis] - starts[-1]
            taps = [lax.slice_in_dim(x, start, start + length, stride, axis) for start in starts]
            x = functools.reduce(combine, taps)
    return x


def _pad(x: jax.Array, value: Any, padding: Sequence[tuple[int, int, int]]) -> jax.Array:
    """Pads edges by concatenation: jax2onnx's own `pad` fails on a symbolic size."""
    if any(min(low, high) < 0 or gap for low, high, gap in padding):
        raise InputError("Its network pads between elements, or by less than 0. Pad only edges.")
    for axis, (*widths, _) in enumerate(padding):
        if any(widths):
            shapes = [(*x.shape[:axis], width, *x.shape[axis + 1 :]) for width in widths]
            before, after = (lax.broadcast(value, shape) for shape in shapes)
            x = lax.concatenate([part for part in (before, x, after) if part.size], axis)
    return x
