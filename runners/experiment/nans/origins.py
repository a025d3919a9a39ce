"""Follows one NaN or infinity back through a traced program, to the operation that made it.

It follows a single element, and asks at each operation which of the inputs' elements it came from.
So it passes by any NaN that is computed and then discarded, as by a `where`.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core
from numpy.typing import NDArray

from runners.experiment.nans import locations

_CALLS = ("jit", "closed_call", "remat2", "checkpoint", "custom_jvp_call", "custom_vjp_call")
# It stands in for a number that is not finite, and lies in the domain of nearly every function.
_HARMLESS = 0.37


class Place(NamedTuple):
    """An element of one of several arrays."""

    array: int
    element: tuple[int, ...]


def not_finite(array: Any) -> NDArray[np.bool_]:
    is_float = jnp.issubdtype(jax.typeof(array).dtype, jnp.floating)
    return ~np.isfinite(np.asarray(array)) if is_float else np.zeros(np.shape(array), bool)


class Origins:
    """Each method takes a place among some results, and returns the input that it came from.

    It returns None once the search has ended.

    Attributes:
        of_nan: The operation that made the NaN, if one was found.
        of_infinity: The operation that made the infinity, or the one that led to the NaN.
    """

    def __init__(self) -> None:
        self.of_nan: locations.Operation | None = None
        self.of_infinity: locations.Operation | None = None
        self._compiled = functools.cache(_with_every_value)

    def run(self, program: core.ClosedJaxpr, inputs: Sequence[Any]) -> list[Any]:
        values = self._compiled(program)(inputs)
        return [_read(values, own) for own in program.jaxpr.outvars]

    def in_program(
        self, program: core.ClosedJaxpr, inputs: Sequence[Any], place: Place
    ) -> Place | None:
        jaxpr, values = program.jaxpr, self._compiled(program)(inputs)
        makers = {own: equation for equation in jaxpr.eqns for own in equation.outvars}
        variable, element = jaxpr.outvars[place.array], place.element
        while isinstance(variable, core.Var) and (equation := makers.get(variable)):
            operands = [_read(values, own) for own in equation.invars]
            result = Place(equation.outvars.index(variable), element)
            if (source := self._in_equation(equation, operands, result)) is None:
                return None
            variable, element = equation.invars[source.array], source.element
            if isinstance(variable, core.Literal) or variable in jaxpr.constvars:
                self._blame(equation, np.asarray(operands[source.array])[element])
        return Place(jaxpr.invars.index(variable), element) if variable in jaxpr.invars else None

    def _in_equation(self, equation: Any, inputs: list[Any], place: Place) -> Place | None:
        name, params = equation.primitive.name, equation.params
        if name == "cond":
            source = self.in_program(params["branches"][int(inputs[0])], inputs[1:], place)
            return source and source._replace(array=source.array + 1)
        if name in ("scan", "while"):
            return self._in_loop(equation, inputs, place)
        called = params.get("jaxpr") or params.get("call_jaxpr")
        if name in _CALLS and not locations.is_of_jax(called):
            is_closed = isinstance(called, core.ClosedJaxpr)
            return self.in_program(
                called if is_closed else core.ClosedJaxpr(called, ()), inputs, place
            )
        return self._in_operation(equation, inputs, place)

    def _in_loop(self, equation: Any, inputs: list[Any], place: Place) -> Place | None:
        """It keeps only the carries, and looks into the turns that the element came through."""
        loop = _Loop.of(equation, inputs)
        first, count = loop.first_carry, loop.num_carries
        carries, body = [inputs[first : first + count]], jax.jit(core.jaxpr_as_fun(loop.body))

        def arguments(turn: int) -> list[Any]:
            rows = (own[loop.rows[turn]] for own in inputs[first + count :])
            return [*inputs[loop.first_constant : first], *carries[turn], *rows]

        while loop.goes_on(len(carries) - 1, carries[-1]):
            carries.append(body(*arguments(len(carries) - 1))[:count])
        turns = len(carries) - 1
        if place.array >= count:
            turns = loop.rows.index(place.element[0]) + 1
            place = place._replace(element=place.element[1:])
        while turns:
            turns -= 1
            if place.array < count and not_finite(carries[turns][place.array])[place.element]:
                continue
            if (source := self.in_program(loop.body, arguments(turns), place)) is None:
                return None
            array = loop.first_constant + source.array
            if array < first:
                return Place(array, source.element)
            if array >= first + count:
                return Place(array, (loop.rows[turns], *source.element))
            place = Place(array - first, source.element)
        return Place(first + place.array, place.element)

    def _in_operation(self, equation: Any, inputs: list[Any], place: Place) -> Place | None:
        """Repeats it with ever fewer of the inputs' NaNs, or else infinities, left in them."""
        operation, masks = jax.jit(_alone(equation, inputs)), list(map(not_finite, inputs))
        flawed = {i: np.asarray(own) for i, own in enumerate(inputs) if masks[i].any()}

        def result_with(kept: NDArray[np.int64]) -> Any:
            mended = list(inputs)
            for index, array in flawed.items():
                own, elements = array.copy(), kept[kept[:, 0] == index, 1]
                own[masks[index]] = _HARMLESS
                own.flat[elements] = array.flat[elements]
                mended[index] = own
            return np.asarray(operation(*mended)[place.array])[place.element]

        def find(test: Callable[[Any], Any]) -> NDArray[np.int64]:
            found = [(i, np.flatnonzero(test(array))) for i, array in flawed.items()]
            rows = (np.stack([np.full_like(at, i), at], 1) for i, at in found)
            return np.vstack([np.zeros((0, 2), np.int64), *rows])

        nans, infinities = find(np.isnan), find(np.isinf)
        result, suspects = result_with(np.vstack([nans, infinities])), nans
        if not np.isfinite(result_with(nans[:0])) or not flawed:
            self._blame(equation, result)
            return None
        if not len(nans) or np.isfinite(result_with(nans)):
            if np.isnan(result):
                self._blame(equation, result)
            suspects = infinities if len(infinities) else nans
        while half := len(suspects) // 2:
            is_in_first = not np.isfinite(result_with(suspects[:half]))
            suspects = suspects[:half] if is_in_first else suspects[half:]
        index, position = suspects[0].tolist()
        return Place(index, tuple(map(int, np.unravel_index(position, flawed[index].shape))))

    def _blame(self, equation: Any, number: Any) -> None:
        if np.isinf(number):
            self.of_infinity = locations.Operation.of(equation)
        else:
            self.of_nan = locations.Operation.of(equation)


class _Loop(NamedTuple):
    """Its inputs are those of any condition, its constants, its carries, and what it scans."""

    body: core.ClosedJaxpr
    first_constant: int
    first_carry: int
    num_carries: int
    rows: Sequence[int]
    goes_on: Callable[[int, list[Any]], bool]

    @classmethod
    def of(cls, equation: Any, inputs: list[Any]) -> "_Loop":
        params = equation.params
        if equation.primitive.name == "scan":
            rows = range(params["length"])[:: -1 if params["reverse"] else 1]
            if "ft_in" in params:  # As in the newest JAX.
                first, count, _ = map(len, params["ft_in"].unpack())
            else:
                first, count = params["num_consts"], params["num_carry"]
            return cls(params["jaxpr"], 0, first, count, rows, lambda turn, _: turn < len(rows))
        own, holds = params["cond_nconsts"], jax.jit(core.jaxpr_as_fun(params["cond_jaxpr"]))
        first = own + params["body_nconsts"]

        def goes_on(turn: int, carries: list[Any]) -> bool:
            return bool(holds(*inputs[:own], *carries)[0].any())

        return cls(params["body_jaxpr"], own, first, len(inputs) - first, (), goes_on)


def _read(values: dict[Any, Any], variable: Any) -> Any:
    if isinstance(variable, core.Literal):
        return np.asarray(variable.val, variable.aval.dtype)  # type: ignore[attr-defined]
    return values[variable]


def _with_every_value(program: core.ClosedJaxpr) -> Callable[[Sequence[Any]], dict[Any, Any]]:
    """One compiled call is much quicker than one for each operation."""
    jaxpr = program.jaxpr
    made = list(itertools.chain.from_iterable(own.outvars for own in jaxpr.eqns))
    compiled = jax.jit(core.jaxpr_as_fun(program.replace(jaxpr=_rewired(jaxpr, outvars=made))))
    variables = [*jaxpr.constvars, *jaxpr.invars, *made]
    return lambda inputs: dict(
        zip(variables, [*program.consts, *inputs, *compiled(*inputs)], strict=True)
    )


def _alone(equation: Any, inputs: list[Any]) -> Callable[..., Any]:
    """An operation may take one variable twice, or a literal, so each input gets a new one."""
    blank = jax.make_jaxpr(lambda *_: None)(*inputs).jaxpr
    own = equation.replace(invars=blank.invars)
    jaxpr = _rewired(blank, eqns=[own], outvars=own.outvars, effects=own.effects)
    return core.jaxpr_as_fun(core.ClosedJaxpr(jaxpr, ()))


def _rewired(jaxpr: Any, **fields: Any) -> Any:
    return jaxpr.replace(debug_info=jaxpr.debug_info._replace(result_paths=None), **fields)
