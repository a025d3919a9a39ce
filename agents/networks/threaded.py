"""Threads a state through a function that has none in its signature, whatever JAX wraps it in.

Python's own side effects happen once, while JAX traces. These happen as often, and in the order, as
if each `jit`, `checkpoint`, `scan`, `vmap` and `cond` were plain Python.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core
from jax.extend.core import primitives
from jax.interpreters import batching

from agents.errors import InputError
from replay_memory.records import Tree

Arrays = Sequence[Any]
# Maps the state and some arrays to the next state and other arrays.
Step = Callable[[Tree, Arrays], tuple[Tree, Arrays]]

_step_p = core.Primitive("threaded_step")
_step_p.multiple_results = True
_step_p.def_abstract_eval(lambda *_, step, results: results)


def request(step: Step, operands: Arrays, results_like: Arrays = ()) -> Arrays:
    """Has the surrounding `run` take a step. No gradient flows through it."""
    results = tuple(jax.core.ShapedArray(x.shape, x.dtype) for x in results_like)
    return list(_step_p.bind(*jax.lax.stop_gradient(operands), step=step, results=results))


def run(function: Callable[[], Tree], state: Tree) -> tuple[Tree, Tree]:
    """Returns the state after all the steps that the function requests, and its result."""
    traced, shapes = jax.make_jaxpr(function, return_shape=True)()
    state, leaves = _evaluate(traced, state, ())
    return state, jax.tree.unflatten(jax.tree.structure(shapes), leaves)


def _evaluate(traced: Any, state: Tree, arguments: Arrays) -> tuple[Tree, Arrays]:
    jaxpr, constants = getattr(traced, "jaxpr", traced), getattr(traced, "consts", ())
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *arguments], strict=True))

    def read(variables: Sequence[Any]) -> Arrays:
        return [v.val if isinstance(v, core.Literal) else values[v] for v in variables]

    for equation in jaxpr.eqns:
        if _has_steps(equation):
            state, results = _thread(equation, state, read(equation.invars))
        else:
            inputs = list({v: None for v in equation.invars if not isinstance(v, core.Literal)})
            alone = jaxpr.replace(
                constvars=[], invars=inputs, outvars=equation.outvars, eqns=[equation]
            )
            results = jax.core.eval_jaxpr(alone, (), *read(inputs))
        values.update(zip(equation.outvars, results, strict=True))
    return state, read(jaxpr.outvars)


def _has_steps(equation: Any) -> bool:
    inner = (own for jaxpr in core.jaxprs_in_params(equation.params) for own in jaxpr.eqns)
    return equation.primitive is _step_p or any(map(_has_steps, inner))


def _thread(equation: Any, state: Tree, operands: Arrays) -> Any:
    settings = equation.params

    def step_of(traced: Any) -> Step:
        return lambda state, arguments: _evaluate(traced, state, arguments)

    match equation.primitive.name:
        case _step_p.name:
            return settings["step"](state, operands)
        case primitives.jit_p.name:
            return _evaluate(settings["jaxpr"], state, operands)
        case "remat2" if not settings["differentiated"]:
            again = jax.checkpoint(step_of(settings["jaxpr"]), policy=settings["policy"])
            return again(state, operands)
        case primitives.cond_p.name:
            branches = [step_of(branch) for branch in settings["branches"]]
            return jax.lax.switch(operands[0], branches, state, operands[1:])
        case primitives.scan_p.name:
            return _scan(equation, state, operands)
    name = equation.primitive.name.replace("remat2", "the gradient of a jax.checkpoint")
    raise InputError(
        f"A loss runs a network with dropout or batch statistics inside {name}, where it cannot be "
        "put in training mode. Call the network outside that, or under jax.jit, jax.vmap, lax.scan "
        "or lax.cond."
    )


def _scan(equation: Any, state: Tree, operands: Arrays) -> tuple[Tree, Arrays]:
    """The operands are constants, the carry and what is scanned. Only the last lose an axis."""
    body = equation.params["jaxpr"]

    def count_whole(outer: Sequence[Any], inner: Sequence[Any]) -> int:
        return sum(v.aval.shape == own.shape for v, own in zip(outer, inner, strict=True))

    carried = count_whole(equation.outvars, body.out_avals)
    whole = count_whole(equation.invars, body.in_avals)
    constants, carry = operands[: whole - carried], operands[whole - carried : whole]

    def turn(before: Tree, slices: Arrays) -> Tree:
        state, results = _evaluate(body, before[0], [*constants, *before[1], *slices])
        return (state, results[:carried]), results[carried:]

    options = {name: equation.params[name] for name in ("length", "reverse", "unroll")}
    (state, carry), stacked = jax.lax.scan(turn, (state, carry), operands[whole:], **options)
    return state, [*carry, *stacked]


def _step_for_each(operands: Arrays, axes: Arrays, *, step: Step, results: Arrays) -> Any:
    """Under `vmap`, the slices take their steps in turn."""
    size = next(x.shape[axis] for x, axis in zip(operands, axes, strict=True) if axis is not None)

    def in_turn(state: Tree, operands: Arrays) -> Any:
        def turn(state: Tree, index: jax.Array) -> Any:
            pairs = zip(operands, axes, strict=True)
            return step(
                state, [x if axis is None else jnp.take(x, index, axis) for x, axis in pairs]
            )

        return jax.lax.scan(turn, state, jnp.arange(size))

    stacked = [jax.ShapeDtypeStruct((size, *x.shape), x.dtype) for x in results]
    return request(in_turn, operands, stacked), [0] * len(results)


batching.primitive_batchers[_step_p] = _step_for_each
