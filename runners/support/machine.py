"""The memory and the cores that this process may use, within Slurm's or a container's limits."""

import contextlib
import math
import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

import jax

from replay_memory.records import Tree

# The variables by which XLA and the BLAS libraries size their thread pools.
THREAD_COUNTS = ("NPROC", "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")
_MEMBERSHIP, _CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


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
    """Returns bytes, or infinity."""
    names = ("memory.max", "memory.limit_in_bytes")
    limits = [n for group in _groups("memory") for name in names for n in _numbers(group / name)]
    if hasattr(os, "sysconf"):
        limits.append(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"))
    return min(limits, default=math.inf)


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


def core_limit() -> float:
    """Returns the CPU time allowed, in cores, or infinity. A cpuset shows in the affinity."""
    limits = [math.inf]
    for group in _groups("cpu"):
        version_1 = _numbers(group / "cpu.cfs_quota_us") + _numbers(group / "cpu.cfs_period_us")
        match _numbers(group / "cpu.max") or version_1:
            case [quota, period] if quota > 0:
                limits.append(quota / period)
    return min(limits)


def _groups(controller: str) -> Iterator[Path]:
    """Yields the process's control group and its ancestors. A container may see only the last."""
    lines: list[str] = []
    with contextlib.suppress(OSError):
        lines = _MEMBERSHIP.read_text(errors="surrogateescape").splitlines()
    for line in lines:
        _, controllers, path = line.split(":", 2)
        # Version 2 has one hierarchy, and names no controller.
        if not controllers or controller in controllers.split(","):
            mount = _CGROUPS / controller if controllers else _CGROUPS
            own = PurePosixPath(path.lstrip("/"))
            yield from (mount / group for group in (own, *own.parents))


def _numbers(file: Path) -> list[int]:
    """Returns none if the file is missing, or says "max"."""
    try:
        return [int(word) for word in file.read_text().split()]
    except (OSError, ValueError):
        return []
