"""Trains a grid of settings on several seeds. The same command resumes and extends a sweep.

  python -m runners.sweep --gin_files=configs/classic/dqn_cartpole.gin --seeds=10 \\
      --grid='DQNAgent.update_horizon=[1, 3]' --base_dir=runs/horizon
"""

import contextlib
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from absl import flags

from agents.settings import Count, normalise
from runners.run_spec.spec import STOPPING
from runners.storage import sweeps
from runners.support import command, output
from runners.sweeps import grid as grids
from runners.sweeps import places, sweeping
from runners.sweeps.planner import Planner

__all__ = ["sweep"]


def sweep(
    gin_files: Sequence[str | os.PathLike[str]] = (),
    gin_bindings: Sequence[str] = (),
    base_dir: str | os.PathLike[str] | None = None,
    *,
    seeds: int = 1,
    grid: Sequence[str] = (),
    points: Sequence[Mapping[str, Any] | Sequence[str]] | None = None,
    processes: int | None = None,
    ray_address: str | None = None,
    ray_cpus: float = 1,
    ray_gpus: float = 0,
    dry_run: bool = False,
    allow_code_change: bool = False,
) -> Path:
    """Takes the command's flags, and returns the sweep's folder.

    Each of `points` is a dict of values by gin name, or a list of bindings. Each is trained with
    every combination of `grid`.
    """
    seeds = normalise("--seeds", Count, seeds)
    where = places.Placement(processes, ray_address, ray_cpus, ray_gpus)
    all_points = grids.points(grid, seeds, points)
    planner = Planner(gin_files, gin_bindings, base_dir, "sweep", STOPPING, allow_code_change)
    sweeps.read_batches(planner.base_dir)
    runs = sweeping.check(planner, all_points, seeds)
    with output.forgiving(), contextlib.ExitStack() as closing:
        sweeping.carry_out(planner, runs, where.open(planner, closing), dry_run)
    return planner.base_dir


if __name__ == "__main__":
    # Importing it defines its flags, which a script that only calls `sweep` may not want.
    from runners import train

    flags.adopt_module_key_flags(train)
    flags.DEFINE_integer("seeds", 1, "How many seeds, counted from Runner.seed. Default: 1.")
    flags.DEFINE_multi_string("grid", [], "A name and its values, as above. Repeatable.")
    places.define_flags()
    command.run(
        lambda: command.call_with_flags(sweep, gin_bindings=train.bindings_in_flags(), points=None),
        __doc__,
    )
