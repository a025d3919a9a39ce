"""Stretches of vector steps whose learner steps are known while they are traced.

After warm-up, the learner steps that are due repeat in a cycle. A stretch is a fixed number of such
cycles, so all its loops have a known length, and an accelerator runs it without the host.
"""

import functools
import itertools
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np

from replay_memory.records import Tree
from runners.core.clock import LEARNER_STEPS
from runners.core.loop import Loop

_SHORTEST, _LONGEST, _LONGEST_CYCLE = 64, 256, 2048
# Each part of a cycle is another copy of the loop's body to compile.
_MOST_PARTS = 4
# Any warm-up has ended by this vector step.
_LATE = 1 << 40


class Part(NamedTuple):
    """So many vector steps in a row, each of which makes so many learner steps due."""

    length: int
    due: int


class Stretch(NamedTuple):
    """A cycle begins at each vector step that is a multiple of its length."""

    cycle: tuple[Part, ...]
    cycles: int

    @property
    def cycle_length(self) -> int:
        return sum(part.length for part in self.cycle)

    @property
    def length(self) -> int:
        return self.cycle_length * self.cycles

    def fits(self, counters: Tree) -> bool:
        """A user's own `Memory` may take up its cycle only late."""
        lengths, due = zip(*self.cycle, strict=True)
        cycles = counters[:, LEARNER_STEPS].reshape(-1, self.cycle_length)
        return bool((cycles == np.repeat(due, lengths)).all())


def choose(loop: Loop, iteration_length: int, longest: int) -> Stretch | None:
    """Returns the stretch that leaves least of an iteration over, if there is a simple cycle."""
    if (period := _period(loop)) is None or period > iteration_length:
        return None
    due = _due_from(loop, _LATE - _LATE % period, period).tolist()
    cycle = tuple(Part(len(list(same)), count) for count, same in itertools.groupby(due))
    if len(cycle) > _MOST_PARTS:
        return None
    available = iteration_length // period
    fewest = min(-(-_SHORTEST // period), available)
    options = range(fewest, max(min(longest, _LONGEST) // period, fewest) + 1)
    return Stretch(cycle, min(options, key=lambda cycles: (available % cycles, -cycles)))


def take_steps(
    vector_step: Callable[[int | None, Tree], Tree],
    goes_on: Callable[[Tree], jax.Array],
    carry: Tree,
    stretch: Stretch | None,
) -> Tree:
    """Takes whole stretches, or else single steps, for which `vector_step` gets None as `due`."""
    if stretch is None:
        return jax.lax.while_loop(goes_on, functools.partial(vector_step, None), carry)

    def repeat(count: int, body: Callable[[Tree], Tree], carry: Tree) -> Tree:
        return jax.lax.fori_loop(0, count, lambda _, own: body(own), carry)

    def cycle(carry: Tree) -> Tree:
        for length, due in stretch.cycle:
            carry = repeat(length, functools.partial(vector_step, due), carry)
        return carry

    return jax.lax.while_loop(goes_on, functools.partial(repeat, stretch.cycles, cycle), carry)


def _period(loop: Loop) -> int | None:
    due = _due_from(loop, _LATE, 2 * _LONGEST_CYCLE)
    periods = range(1, _LONGEST_CYCLE + 1)
    found = (period for period in periods if np.array_equal(due[period:], due[:-period]))
    return next(found, None) if due.any() else None


def _due_from(loop: Loop, vector_step: int, length: int) -> Tree:
    return loop.step_counters(vector_step * loop.num_envs, length)[:, LEARNER_STEPS]
