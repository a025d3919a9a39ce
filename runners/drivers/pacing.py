"""Sizes compiled chunks so that each hands back control after about `CHUNK_SECONDS`.

After warm-up, the learner steps that are due repeat in a cycle. A stretch is a fixed number of such
cycles, so all its loops have a known length, and an accelerator runs it without the host.
"""

import functools
import itertools
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np
from numpy.typing import NDArray

from agents.components import control
from replay_memory.records import Tree
from runners.core.clock import LEARNER_STEPS
from runners.core.loop import Loop
from runners.support.stopwatch import Stopwatch

_SHORTEST, _LONGEST, _LONGEST_CYCLE = 64, 256, 2048
# Each segment of a cycle is another copy of the loop's body to compile.
_MOST_SEGMENTS = 4
# Any warm-up has ended by this vector step.
_LATE = 1 << 40
# Often enough for signals and the progress bar.
CHUNK_SECONDS = 0.25
LONGEST_CHUNK = 2048
# A chunk reports on every step of every environment, and this bounds that report.
_MOST_REPORTED_STEPS = 1 << 18


class Segment(NamedTuple):
    """So many vector steps in a row, each of which makes so many learner steps due."""

    length: int
    due: int


class Stretch(NamedTuple):
    """A cycle begins at each vector step that is a multiple of its length."""

    cycle: tuple[Segment, ...]
    cycles: int

    @property
    def cycle_length(self) -> int:
        return sum(segment.length for segment in self.cycle)

    @property
    def length(self) -> int:
        return self.cycle_length * self.cycles

    def fits(self, counters: Tree) -> bool:
        """A user's own `Memory` may take up its cycle only late."""
        lengths, due = zip(*self.cycle, strict=True)
        cycles = counters[:, LEARNER_STEPS].reshape(-1, self.cycle_length)
        return bool((cycles == np.repeat(due, lengths)).all())


def choose_stretch(loop: Loop, iteration_length: int, longest: int) -> Stretch | None:
    """Returns the stretch that leaves least of an iteration over, if there is a simple cycle."""
    if (period := _period(loop)) is None or period > iteration_length:
        return None
    due = _due_from(loop, _LATE - _LATE % period, period).tolist()
    cycle = tuple(Segment(len(list(same)), count) for count, same in itertools.groupby(due))
    if len(cycle) > _MOST_SEGMENTS:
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


class Plan(NamedTuple):
    """A chunk's step counters, always equally many, its length, and what it is made of."""

    counters: NDArray[np.uint32]
    length: int
    stretch: Stretch | None


class Pacer:
    """Lengths are in vector steps. `num_runs` counts the runs that share each chunk.

    Attributes:
        affordable: The length that the last chunk's time allows. Plans depend on no other timing.
    """

    def __init__(self, loop: Loop, num_runs: int = 1) -> None:
        self._loop, self.affordable = loop, 4
        fitting = _MOST_REPORTED_STEPS // (num_runs * loop.num_envs)
        self._longest = int(np.clip(fitting, 1, LONGEST_CHUNK))
        self._stretch: Stretch | None = None

    def expect_iterations_of(self, steps: int) -> None:
        """On an accelerator, chooses the stretch that suits them."""
        if control.on_accelerator():
            length = steps // self._loop.num_envs
            self._stretch = choose_stretch(self._loop, length, self._longest)
            self._longest = max(self._longest, self._stretch.length if self._stretch else 0)

    def begin(self, step: int, wanted: int) -> Plan:
        """Which program takes a step depends on where its iteration ends, and not on timing."""
        self._stopwatch = Stopwatch()
        counters = self._loop.step_counters(step, self._longest)
        length = min(wanted, self.affordable, self._longest)
        if self._loop.learns and not self._has_learnt(step):
            # Warm-up says nothing about the speed of learning, so a chunk ends where that starts.
            if len(due := np.flatnonzero(counters[:length, LEARNER_STEPS])):
                length, self.affordable = int(due[0]) + 1, 1
        elif stretch := self._stretch:
            if to_next_cycle := -(step // self._loop.num_envs) % stretch.cycle_length:
                length = min(length, to_next_cycle)
            elif wanted >= stretch.length:
                whole = max(length // stretch.length, 1) * stretch.length
                if stretch.fits(counters[:whole]):
                    return Plan(counters, whole, stretch)
        return Plan(counters, length, None)

    def end(self, length: int) -> None:
        affordable = int(length * CHUNK_SECONDS / self._stopwatch.seconds) + 1
        self.affordable = min(affordable, 8 * self.affordable)

    def _has_learnt(self, step: int) -> bool:
        return bool(self._loop.learner_steps_by(np.array(step)))
