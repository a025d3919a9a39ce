"""Trains a grid of settings on several seeds. The same command resumes and extends a sweep.

  python -m runners.sweep --gin_files=configs/classic/dqn_cartpole.gin --seeds=10 \\
      --grid='DQNAgent.update_horizon=[1, 3]' --base_dir=runs/horizon
"""

import contextlib
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import gin
from absl import flags

from agents.settings import Count, NonNegative, Positive, normalise
from runners import run_experiment
from runners.storage import folder
from runners.support import command, output
from runners.sweeps import batches, plan, sweeping
from runners.sweeps import grid as grids
from runners.sweeps.cluster import Cluster
from runners.sweeps.jobs import SweepConfig
from runners.sweeps.pool import Pool

__all__ = ["sweep"]


def sweep(
    gin_files: Sequence[str | os.PathLike[str]] = (),
    gin_bindings: Sequence[str] = (),
    base_dir: str | os.PathLike[str] | None = None,
    *,
    seeds: int = 1,
    grid: Sequence[str] = (),
    processes: int | None = None,
    ray_address: str | None = None,
    ray_cpus: float = 1,
    ray_gpus: float = 0,
    dry_run: bool = False,
) -> Path:
    """Takes the command's flags, and returns the sweep's folder. It replaces gin's config."""
    seeds = normalise("--seeds", Count, seeds)
    processes = normalise("--processes", Count | None, processes)
    needs = (
        normalise("--ray_cpus", Positive, ray_cpus),
        normalise("--ray_gpus", NonNegative, ray_gpus),
    )
    points = grids.points(grid, seeds)
    # This process only checks the runs, and several others may share a GPU.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    run_experiment.load_gin_configs(gin_files, gin_bindings)
    bound = gin.get_bindings(run_experiment.TrainRunner).get("base_dir")
    path = folder.local(str(base_dir or bound or folder.new_folder("sweep")))
    batches.read_batches(path)
    config = SweepConfig(os.getcwd(), path, tuple(map(str, gin_files)), tuple(gin_bindings))
    checked = plan.check(config, points, seeds)
    with output.forgiving(), contextlib.ExitStack() as closing:
        place = (
            Cluster(checked, ray_address, *needs, closing)
            if ray_address
            else Pool(checked, processes)
        )
        sweeping.carry_out(checked, place, dry_run)
    return path


def _main() -> None:
    own = ("seeds", "grid", "processes", "ray_address", "ray_cpus", "ray_gpus", "dry_run")
    given = flags.FLAGS
    options: dict[str, Any] = {name: given[name].value for name in own}
    sweep(given.gin_files, train.bindings_in_flags(), given.base_dir, **options)


if __name__ == "__main__":
    # Importing it defines its flags, which a script that only calls `sweep` may not want.
    from runners import train

    flags.adopt_module_key_flags(train)
    flags.DEFINE_integer("seeds", 1, "How many seeds, counted from Runner.seed. Default: 1.")
    flags.DEFINE_multi_string("grid", [], "A name and its values, as above. Repeatable.")
    flags.DEFINE_integer("processes", None, "Jobs at a time. Default: as cores and memory allow.")
    flags.DEFINE_string("ray_address", None, "A running Ray cluster to send the runs to.")
    flags.DEFINE_float("ray_cpus", 1, "CPUs for each run or batch there. Default: 1.")
    flags.DEFINE_float("ray_gpus", 0, "GPUs for each; may be a fraction. Default: 0.")
    command.run(_main, __doc__)
