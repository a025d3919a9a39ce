"""Searches for hyperparameters. The same command resumes a search, and more --trials extend it.

  python -m runners.search --gin_files=configs/classic/ppo_cartpole.gin --trials=48 --seeds=3 \\
      --space='Adam.learning_rate=log(1e-5, 1e-2)' --space='PPOAgent.num_epochs=[2, 4, 8]' \\
      --base_dir=runs/search
"""

import contextlib
import math
import os
from collections.abc import Sequence
from pathlib import Path

from absl import flags

from agents.errors import InputError, format_number, notice
from agents.settings import Count, normalise
from runners.searches import checking, choosing, outputs, spaces
from runners.searches.searching import Budget, Searching
from runners.searches.training import Training
from runners.storage import folder, searches
from runners.support import command, output
from runners.sweeps import grid as grids
from runners.sweeps import places
from runners.sweeps.planner import Planner

__all__ = ["search"]


def search(
    gin_files: Sequence[str | os.PathLike[str]] = (),
    gin_bindings: Sequence[str] = (),
    base_dir: str | os.PathLike[str] | None = None,
    *,
    space: Sequence[str] = (),
    trials: int = 48,
    seeds: int = 3,
    grid: Sequence[str] = (),
    batch_size: int = 12,
    min_iterations: int | None = None,
    finalists: int = 3,
    fresh_seeds: int = 6,
    drop_trials: Sequence[int] = (),
    processes: int | None = None,
    ray_address: str | None = None,
    ray_cpus: float = 1,
    ray_gpus: float = 0,
    dry_run: bool = False,
    allow_code_change: bool = False,
) -> Path:
    """Takes the command's flags, and returns the search's folder."""
    choosing.require_optuna()
    seeds = normalise("--seeds", Count, seeds)
    min_iterations = normalise("--min_iterations", Count | None, min_iterations)
    where = places.Placement(processes, ray_address, ray_cpus, ray_gpus)
    dimensions, tasks = spaces.read(space), grids.points(grid, seeds)
    budget = Budget(trials, batch_size, finalists, fresh_seeds)
    budget = _checked(budget, dimensions, seeds, len(tasks))
    planner = Planner(gin_files, gin_bindings, base_dir, "search", (), allow_code_change)
    _check_dropped(drop_trials, searches.read(planner.base_dir))
    iterations, num_programs = checking.check_space(planner, dimensions, tasks)
    with output.forgiving(), contextlib.ExitStack() as closing:
        place, at_once = where.open(planner, closing), min(budget.batch_size, budget.trials)
        alike = max(int(at_once // num_programs), 1)
        new = searches.Search(
            space={name: str(own) for name, own in dimensions.items()},
            tasks=[task.label for task in tasks],
            seeds=list(range(planner.first_seed, planner.first_seed + seeds)),
            rungs=choosing.rungs(iterations, min_iterations),
            runs_in_batch=checking.runs_in_batch(planner, place, alike, seeds),
        )
        claim = None if dry_run else closing.enter_context(folder.claim(planner.base_dir))
        record = checking.continued(new, planner, tasks)
        # It is the same in every round, so that the processes keep their cores and programs.
        runs = at_once * seeds * len(tasks)
        share = min(place.workers, -(-runs // record.runs_in_batch) if planner.is_vmapped else runs)
        plan = outputs.describe_plan(record, budget.trials, share, planner.is_vmapped)
        print(f"{plan} The search is in {planner.base_dir}", flush=True)
        if claim:
            training = Training(record, tasks, planner, place, share, claim)
            Searching(dimensions, budget, training).run(drop_trials)
    return planner.base_dir


def _check_dropped(numbers: Sequence[int], stored: searches.Search | None) -> None:
    count = len(stored.trials) if stored else 0
    for number in normalise("--drop_trials", tuple[int, ...], numbers):
        if not 0 <= number < count:
            raise InputError(
                f"--drop_trials={number} names no trial: the search has {count}, numbered from 0."
            )


def _checked(budget: Budget, space: spaces.Space, seeds: int, tasks: int) -> Budget:
    budget = Budget(*(normalise(f"--{k}", Count, v) for k, v in budget._asdict().items()))
    if (size := math.prod(own.size for own in space.values())) < budget.trials:
        notice(f"the space has only {size:,} different points, so the search has that many trials.")
        budget = budget._replace(trials=int(size))
    fresh = (min(budget.finalists, budget.trials) + 1) * budget.fresh_seeds
    if (count := tasks * (budget.trials * seeds + fresh)) > grids.MOST_RUNS:
        raise InputError(
            f"That is {format_number(count)} runs, and the limit is {grids.MOST_RUNS:,}. Use fewer "
            "trials, seeds or tasks."
        )
    return budget


if __name__ == "__main__":
    # Importing it defines its flags, which a script that only calls `search` may not want.
    from runners import train

    flags.adopt_module_key_flags(train)
    flags.DEFINE_multi_string(
        "space", [], "NAME=log(A, B), uniform(A, B), int(A, B) or [A, B, C]. Repeatable."
    )
    flags.DEFINE_integer("trials", 48, "How many settings to try. Default: 48.")
    flags.DEFINE_integer("seeds", 3, "Seeds of each trial, counted from Runner.seed. Default: 3.")
    flags.DEFINE_multi_string("grid", [], "A name and a list: each trial's tasks. Repeatable.")
    flags.DEFINE_integer("batch_size", 12, "Trials that train at the same time. Default: 12.")
    flags.DEFINE_integer("min_iterations", None, "Before a trial may stop. Default: a ninth.")
    flags.DEFINE_integer("finalists", 3, "Trials to train again on fresh seeds. Default: 3.")
    flags.DEFINE_integer("fresh_seeds", 6, "How many of those seeds. Default: 6.")
    flags.DEFINE_multi_integer("drop_trials", [], "A trial's number, to fail it. Repeatable.")
    places.define_flags()
    command.run(
        lambda: command.call_with_flags(search, gin_bindings=train.bindings_in_flags()), __doc__
    )
