"""Refuses a learner step that writes to a part of the ring which the loop does not hand on."""

from typing import Any

import jax
from jax.extend import core

from agents.agent import LearnerOutput
from agents.errors import InputError
from replay_memory.records import Tree
from replay_memory.ring import WRITABLE

_COMPUTED = 0
_INNER_PROGRAMS = ("jaxpr", "call_jaxpr", "body_jaxpr")


def refuse_lost_writes(learn: Any, *arguments: Tree) -> LearnerOutput:
    """Traces a jitted function of (..., buffer_state, key, step). Returns its result's shapes."""
    traced = learn.trace(*arguments)
    program, (leaves, structure) = traced.jaxpr.jaxpr, jax.tree.flatten(arguments)
    *_, given, _, _ = jax.tree.unflatten(structure, range(-len(leaves), 0))
    output: Any = jax.tree.unflatten(
        jax.tree.structure(traced.out_info), range(len(program.outvars))
    )
    before, after = _fixed_parts(given), _fixed_parts(output.buffer_state)
    for path in sorted(before.keys() | after.keys()):
        sources = _sources(program, program.outvars[after[path]]) if path in after else None
        if sources != {before.get(path)}:
            raise InputError(
                f"A learner step returns a ring with another {path}, and that write would be lost: "
                "learning may change only priorities and annotations. Declare the array in the "
                "replay's `annotations`, and write it with replay_memory.set_annotations."
            )
    shapes: LearnerOutput = traced.out_info
    return shapes


def _fixed_parts(buffer_state: Tree) -> dict[str, int]:
    leaves = jax.tree.leaves_with_path(buffer_state)
    parts = {jax.tree_util.keystr(path, simple=True, separator="."): own for path, own in leaves}
    return {path: own for path, own in parts.items() if path.partition(".")[0] not in WRITABLE}


def _sources(program: Any, variable: Any) -> set[int]:
    """Returns the inputs that a variable may merely hand on, counted back from the last, at -1."""
    if isinstance(variable, core.Literal):
        return {_COMPUTED}
    if variable in program.invars:
        return {program.invars.index(variable) - len(program.invars)}
    maker = next((own for own in program.eqns if variable in own.outvars), None)
    places = _handed_on(maker, maker.outvars.index(variable)) if maker else set()
    if maker is None or not places or _COMPUTED in places:
        return {_COMPUTED}
    return {source for place in places for source in _sources(program, maker.invars[place])}


def _handed_on(equation: Any, result: int) -> set[int]:
    """Returns the operands that one result of an operation may be, as `_sources` counts them."""
    name, params = equation.primitive.name, equation.params
    if name == "select_n":
        return set(range(1 - len(equation.invars), 0))
    if name in ("copy", "optimization_barrier", "sharding_constraint", "stop_gradient"):
        return {result - len(equation.invars)}
    inner = params.get("branches") or [params[key] for key in _INNER_PROGRAMS if key in params]
    programs = [getattr(own, "jaxpr", own) for own in inner]
    return {place for own in programs for place in _sources(own, own.outvars[result])}
