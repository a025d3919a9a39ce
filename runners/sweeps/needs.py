"""What a sweep's runs take of a machine: memory, processes and open files."""

from typing import NamedTuple

import numpy as np

from agents.errors import InputError
from runners.drivers.host import HostDriver
from runners.experiment import memory_checks
from runners.experiment.building import imitation
from runners.experiment.experiment import Experiment
from runners.support import machine

# Python with JAX and this library, before it trains.
PROCESS_BYTES = 200_000_000
_LARGEST_BATCH = 256
# Nothing tells how much memory an environment on the host takes.
_LARGEST_HOST_BATCH = 16
# Runs are opened apart before they move into their batch, and updates need room too.
_COPIES = 2.5
# A run keeps its lock, its folder and TensorBoard's file open. A plan leaves room for hooks too.
_FILES_OF_A_RUN, _FILES_OF_A_PROCESS = 3, 16
_PLANNED_FILES_OF_A_RUN, _PLANNED_FILES_OF_A_PROCESS = 4, 64


class Needs(NamedTuple):
    """What one run takes. Sizes are in bytes."""

    size: int = 1  # Of its state and its JAX environments, on the device.
    processes: int = 1
    is_vmapped: bool = False
    host_size: int = 0  # Of observations that lie on the host, and of demonstrations being read.
    temporaries: int = 0  # Of an update, on an accelerator.
    dataset: int = 0  # It is read on the host, and a batch's runs share it on the device.
    is_on_host: bool = False

    @property
    def on_device(self) -> int:
        return self.size + self.temporaries + self.dataset

    def in_host_memory(self, is_on_cpu: bool, num_runs: int = 1) -> int:
        """Returns the bytes of a job of that many runs."""
        of_runs = self.size if num_runs == 1 else int(_COPIES * num_runs * self.size)
        of_processes = self.processes * PROCESS_BYTES
        return of_processes + self.host_size + self.dataset + (of_runs if is_on_cpu else 0)

    def largest_batch(self, memory: float) -> int:
        for_memory = (memory - self.dataset) / (_COPIES * self.size + self.temporaries)
        files = machine.open_file_limit() - _PLANNED_FILES_OF_A_PROCESS
        largest = _LARGEST_HOST_BATCH if self.is_on_host else _LARGEST_BATCH
        return int(np.clip(min(for_memory, files / _PLANNED_FILES_OF_A_RUN), 1, largest))


def needs_of(built: Experiment, is_vmapped: bool) -> Needs:
    settings, loop = built.settings, built.driver.loop
    if settings.num_devices > 1:
        raise InputError(
            "A sweep or a search gives each run one device, and uses all that there are. Unbind "
            "Runner.num_devices."
        )
    workers = -(-settings.num_envs // settings.envs_per_worker)
    with built.own_gin_config():
        return Needs(
            size=machine.size_of(loop.shapes) + memory_checks.size_of_environments(built.driver),
            processes=workers if settings.worker_processes else 1,
            is_vmapped=is_vmapped,
            host_size=memory_checks.size_on_host(loop) + imitation.size_while_read(built.agent),
            temporaries=0 if machine.shares_memory() else memory_checks.temporaries(loop),
            dataset=memory_checks.size_of_dataset(loop),
            is_on_host=isinstance(built.driver, HostDriver),
        )


def check_open_files(num_runs: int) -> None:
    """A batch that was formed under a higher limit cannot be split, or its runs would change."""
    if num_runs * _FILES_OF_A_RUN + _FILES_OF_A_PROCESS > (limit := machine.open_file_limit()):
        wanted = num_runs * _PLANNED_FILES_OF_A_RUN + _PLANNED_FILES_OF_A_PROCESS
        raise InputError(
            f"{num_runs} of these runs share a batch, which needs more than this process's limit "
            f"of {limit:,} open files. Raise that, as with `ulimit -n {wanted}`."
        )
