"""Where jobs run: the options that sweeps and searches share."""

import contextlib
import os
import sys
from typing import Any, NamedTuple

from absl import flags

from agents.settings import Count, NonNegative, Positive, normalise
from runners.sweeps.cluster import Cluster
from runners.sweeps.planner import Planner
from runners.sweeps.pool import Pool

Place = Pool | Cluster


class Placement(NamedTuple):
    processes: int | None
    ray_address: str | None
    ray_cpus: float
    ray_gpus: float

    def checked(self) -> "Placement":
        # This process only checks the runs, and several others may share a GPU.
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
        return self._replace(
            processes=normalise("--processes", Count | None, self.processes),
            ray_cpus=normalise("--ray_cpus", Positive, self.ray_cpus),
            ray_gpus=normalise("--ray_gpus", NonNegative, self.ray_gpus),
        )

    def open(self, planner: Planner, closing: contextlib.ExitStack) -> Place:
        if self.ray_address:
            return Cluster(planner.needs, self.ray_address, self.ray_cpus, self.ray_gpus, closing)
        return closing.enter_context(contextlib.closing(Pool(planner.needs, self.processes)))


def define_flags() -> None:
    own: dict[str, Any] = {"module_name": sys.argv[0]}
    processes = "Jobs at a time. Default: as cores and memory allow."
    flags.DEFINE_integer("processes", None, processes, **own)
    edited = "Go on although your own modules have changed."
    flags.DEFINE_bool("allow_code_change", False, edited, **own)
    flags.DEFINE_string("ray_address", None, "A running Ray cluster to send the runs to.", **own)
    flags.DEFINE_float("ray_cpus", 1, "CPUs for each run or batch there. Default: 1.", **own)
    flags.DEFINE_float("ray_gpus", 0, "GPUs for each; may be a fraction. Default: 0.", **own)
