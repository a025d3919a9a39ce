"""The limits that Slurm or a container puts on this process, through Linux's control groups."""

import contextlib
import math
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

_MEMBERSHIP, _ROOT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def memory_limit() -> float:
    """Returns bytes, or infinity."""
    names = ("memory.max", "memory.limit_in_bytes")
    limits = [_numbers(group / name) for group in _groups("memory") for name in names]
    return min((limit[0] for limit in limits if limit), default=math.inf)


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
    """Yields the process's own group and its ancestors. A container may see only the last."""
    lines: list[str] = []
    with contextlib.suppress(OSError):
        lines = _MEMBERSHIP.read_text(errors="surrogateescape").splitlines()
    for line in lines:
        _, controllers, path = line.split(":", 2)
        # Version 2 has one hierarchy, and names no controller.
        if not controllers or controller in controllers.split(","):
            mount = _ROOT / controller if controllers else _ROOT
            own = PurePosixPath(path.lstrip("/"))
            yield from (mount / group for group in (own, *own.parents))


def _numbers(file: Path) -> list[int]:
    """Returns none if the file is missing, or says "max"."""
    try:
        return [int(word) for word in file.read_text().split()]
    except (OSError, ValueError):
        return []
