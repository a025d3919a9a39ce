"""Starts a search's record, or checks that a command continues the one in its folder."""

from pathlib import Path

from agents.errors import InputError, shorten
from runners.searches.planning import Planner
from runners.searches.searching import START
from runners.storage import searches
from runners.storage.searches import FRESH, Search
from runners.sweeps.jobs import Run


def continued(new: Search, planner: Planner) -> Search:
    """Returns the stored search, or `new` if there is none."""
    base_dir = planner.config.base_dir
    if (stored := searches.read(base_dir)) is None:
        return new
    _check_same(base_dir, "--space", stored.space, new.space)
    _check_same(base_dir, "--grid", stored.tasks, new.tasks)
    _check_same(base_dir, "the seeds (--seeds, Runner.seed)", stored.seeds, new.seeds)
    for task in range(len(stored.tasks)):
        points = (planner.points(trial.name, trial.values)[task] for trial in stored.trials)
        planner.check_unchanged(Run(point, stored.seeds[0]) for point in points)
    for point in planner.points(f"{FRESH}/{START}", {}):
        planner.check_unchanged([Run(point, stored.seeds[-1] + 1)])
    rungs = "the rungs (--min_iterations, Runner.num_iterations)"
    _check_same(base_dir, rungs, stored.rungs, new.rungs)
    return stored


def _check_same(base_dir: Path, what: str, old: object, new: object) -> None:
    if old != new:
        raise InputError(
            f"The search in {base_dir} cannot go on with a change of {what} from "
            f"{shorten(str(old))} to {shorten(str(new))}. Undo that, or search in a new --base_dir."
        )
