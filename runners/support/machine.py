"""The memory, cores and files that this process may use, within Slurm's or a container's limits."""

import contextlib
import math
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

import jax

from agents.errors import InputError
from replay_memory.records import Tree

# The variables by which XLA and the BLAS libraries size their thread pools.
THREAD_COUNTS = ("NPROC", "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")
_MEMBERSHIP, _CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
_MEMORY_SHARE_VARIABLES = "XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION"
_DEFAULT_MEMORY_SHARE = 0.75
# MacOS refuses more than 10,240, even where it says that there is no limit.
_WANTED_OPEN_FILES = 8192


def size_of(shapes: Tree) -> int:
    """Returns the bytes that arrays of these shapes take."""
    return sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in jax.tree.leaves(shapes))


def shares_memory() -> bool:
    """Returns whether the device's memory is the host's."""
    return jax.default_backend() == "cpu"


def available() -> float:
    if statistics := jax.local_devices()[0].memory_stats():
        return int(statistics["bytes_limit"])
    return host_memory()


def host_memory() -> float:
    """Returns bytes, or infinity."""
    names = ("memory.max", "memory.limit_in_bytes")
    limits = [n for group in _groups("memory") for name in names for n in _numbers(group / name)]
    if hasattr(os, "sysconf"):
        limits.append(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"))
    return min(limits, default=math.inf)


def free_host_memory() -> float:
    """Returns the bytes that this process and other programs leave, where Linux tells them."""
    own = _kilobytes("/proc/self/status", "RssAnon") or 0
    return min(host_memory() - own, _kilobytes("/proc/meminfo", "MemAvailable") or math.inf)


def held_on_device() -> int:
    """Returns the bytes that this process has taken of an accelerator. JAX gives none back."""
    statistics = jax.local_devices()[0].memory_stats() or {}
    return max(statistics.get("pool_bytes", 0), statistics.get("bytes_in_use", 0))


def free_device_memory() -> float:
    """Returns the bytes that other processes can have of a device."""
    if shares_memory():
        return free_host_memory()
    given = filter(None, map(os.environ.get, _MEMORY_SHARE_VARIABLES))
    whole = available() / float(next(given, _DEFAULT_MEMORY_SHARE))
    return min(available(), whole - held_on_device())


def has_cpu_backend() -> bool:
    """JAX_PLATFORMS may leave it out."""
    return "cpu" in (jax.config.values["jax_platforms"] or "cpu")


def check_callbacks(feature: str, other_cure: str) -> None:
    """JAX hands a callback its arrays on the CPU."""
    if not has_cpu_backend():
        platforms = jax.config.values["jax_platforms"]
        raise InputError(
            f"{feature} calls Python from compiled code, which needs JAX's CPU backend, but "
            f"JAX_PLATFORMS={platforms} leaves that out. Set JAX_PLATFORMS={platforms},cpu. "
            f"{other_cure}"
        )


def can_copy_to_host(tree: Tree) -> bool:
    return has_cpu_backend() and size_of(tree) < host_memory() / 4


def copy_to_host(tree: Tree) -> Tree:
    """Computing with the copy leaves an accelerator free."""
    # Arrays that name their device would need programs of their own.
    cpu = None if jax.default_backend() == "cpu" else jax.local_devices(backend="cpu")[0]
    return jax.block_until_ready(jax.device_put(tree, cpu, may_alias=False))


def cores() -> list[int]:
    """Returns the cores that this process may run on."""
    every = range(os.cpu_count() or 1)
    return sorted(os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else every)


def usable_cores() -> int:
    return max(int(min(thread_count(), core_limit())), 1)


def thread_count() -> int:
    """Returns how many cores XLA's kernels use."""
    limit = os.environ.get("NPROC", "")
    return min(len(cores()), int(limit)) if limit.isdecimal() else len(cores())


def core_limit() -> float:
    """Returns the CPU time allowed, in cores, or infinity. A cpuset shows in the affinity."""
    limits = [math.inf]
    for group in _groups("cpu"):
        version_1 = _numbers(group / "cpu.cfs_quota_us") + _numbers(group / "cpu.cfs_period_us")
        match _numbers(group / "cpu.max") or version_1:
            case [quota, period] if quota > 0:
                limits.append(quota / period)
    return min(limits)


def open_file_limit() -> int:
    """First raises it, as far as a process may. Child processes inherit that."""
    if sys.platform == "win32":
        return _WANTED_OPEN_FILES
    import resource

    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    soft, hard = (_WANTED_OPEN_FILES if own == resource.RLIM_INFINITY else own for own in limits)
    if soft < (wanted := min(hard, _WANTED_OPEN_FILES)):
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, limits[1]))
    return max(soft, wanted)


def _kilobytes(file: str, name: str) -> int | None:
    """Returns a line of such a file in bytes, if the system has it."""
    with contextlib.suppress(OSError):
        text = Path(file).read_text(errors="surrogateescape")
        if found := re.search(rf"^{name}:\s*(\d+) kB", text, re.MULTILINE):
            return 1024 * int(found[1])
    return None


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
