"""The memory and the cores that this process may use."""

import math
import os

import jax

from replay_memory.records import Tree
from runners.support import cgroups

# The variables by which XLA and the BLAS libraries size their thread pools.
THREAD_COUNTS = ("NPROC", "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")


def size_of(shapes: Tree) -> int:
    """Returns the bytes that arrays of these shapes take."""
    return sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in jax.tree.leaves(shapes))


def shares_memory() -> bool:
    """Returns whether the device's memory is the host's."""
    return jax.default_backend() == "cpu"


def available() -> float:
    if statistics := jax.devices()[0].memory_stats():
        return int(statistics["bytes_limit"])
    return host_memory()


def host_memory() -> float:
    limits = [cgroups.memory_limit()]
    if hasattr(os, "sysconf"):
        limits.append(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"))
    return min(limits)


def can_copy_to_host(tree: Tree) -> bool:
    has_cpu_backend = "cpu" in (jax.config.values["jax_platforms"] or "cpu")
    return has_cpu_backend and size_of(tree) < host_memory() / 4


def copy_to_host(tree: Tree) -> Tree:
    """Computing with the copy leaves an accelerator free."""
    copy = jax.device_put(tree, jax.local_devices(backend="cpu")[0], may_alias=False)
    return jax.block_until_ready(copy)


def cores() -> list[int]:
    """Returns the cores that this process may run on."""
    every = range(os.cpu_count() or 1)
    return sorted(os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else every)
