"""Checks a search's space before any run starts, and that a command continues the stored search."""

import math
from collections.abc import Iterator, Mapping, Sequence

from agents.errors import InputError, shorten
from runners.searches.spaces import Choice, Space
from runners.storage import searches
from runners.storage.searches import FRESH, START, Search
from runners.sweeps import axes
from runners.sweeps.grid import Point
from runners.sweeps.jobs import CheckedPoint
from runners.sweeps.places import Place
from runners.sweeps.planner import Planner

Values = Mapping[str, str]
_FEWEST_RUNS_IN_BATCH = 3


def points(tasks: Sequence[Point], name: str, values: Values) -> list[Point]:
    """Returns a trial's point on each task. `name` is the folder that holds them."""
    return [
        Point(f"{name}/{task.name}" if task.bindings else name, task.bindings + _bind(values))
        for task in tasks
    ]


def check_space(planner: Planner, space: Space, tasks: Sequence[Point]) -> tuple[int, float]:
    """Builds the user's own settings, and each end and item of the space.

    Returns the iterations of a whole run, and the number of programs that the trials need.
    """
    in_grid = {binding.partition(" = ")[0] for binding in tasks[0].bindings}
    if both := sorted(in_grid & space.keys()):
        raise InputError(f"Both --grid and --space name {shorten(both[0])}. Remove one.")
    lengths = [planner.check(Point(START, task.bindings)).iterations for task in tasks]
    if not all(lengths):
        raise InputError("A search needs runs that train. Raise Runner.num_iterations from 0.")
    examples = {name: _examples(planner, space, tasks, name) for name in space}
    planner.share_programs([checked for own in examples.values() for checked in own])
    planner.tell_notices()
    counts = {name: {c.program_for(planner.paths) for c in own} for name, own in examples.items()}
    return max(lengths), math.prod(space[name].size for name in space if len(counts[name]) > 1)


def runs_in_batch(planner: Planner, place: Place, trials_alike: int, seeds: int) -> int:
    """All batches have one size, so that each program is compiled once.

    On a CPU a larger one is no faster for each run, and would leave more places idle.
    """
    for_gpus = max(trials_alike // place.workers, 1)
    trials = for_gpus if place.has_gpus else min(trials_alike, -(-_FEWEST_RUNS_IN_BATCH // seeds))
    parts = -(-trials * seeds // min(needs.largest_batch(place.memory) for needs in planner.needs))
    return -(-trials * seeds // parts)


def continued(new: Search, planner: Planner, tasks: Sequence[Point]) -> Search:
    """Returns the stored search, or `new` if there is none."""
    if (stored := searches.read(planner.base_dir)) is None:
        return new
    for what, old, now in (
        ("--space", stored.space, new.space),
        ("--grid", stored.tasks, new.tasks),
        ("the seeds (--seeds, Runner.seed)", stored.seeds, new.seeds),
        ("the rungs (--min_iterations, Runner.num_iterations)", stored.rungs, new.rungs),
    ):
        if old != now:
            raise InputError(
                f"The search in {planner.base_dir} cannot go on with a change of {what} from "
                f"{shorten(str(old))} to {shorten(str(now))}. Undo that, or use a new --base_dir."
            )
    trials: dict[str, Values] = {own.name: own.values for own in stored.trials}
    trials[f"{FRESH}/{START}"] = {}
    for name, values in trials.items():
        for point in points(tasks, name, values):
            if (planner.base_dir / point.name).exists():
                planner.check(point, traces=False)
    return stored


def _examples(
    planner: Planner, space: Space, tasks: Sequence[Point], name: str
) -> list[CheckedPoint]:
    """Checks each example of a setting's values, where they make a difference."""
    texts = space[name].examples()
    for context in _contexts(space, tasks, name):
        found = [planner.check(Point(START, context + _bind({name: text}))) for text in texts]
        if len(texts) == 1 or axes.differ(own.spec for own in found):
            return found
    raise InputError(
        f"--space names {shorten(name)}, but no run would use it, or its values are all the "
        "same. See which settings a run uses with runners.train --dry_run."
    )


def _contexts(space: Space, tasks: Sequence[Point], name: str) -> Iterator[tuple[str, ...]]:
    """A setting may count only on some tasks, or only with one item of another's list."""
    yield from (task.bindings for task in tasks)
    for other, dimension in space.items():
        if other != name and isinstance(dimension, Choice):
            for item in dimension.items:
                yield tasks[0].bindings + _bind({other: item})


def _bind(values: Values) -> tuple[str, ...]:
    return tuple(f"{name} = {text}" for name, text in values.items())
