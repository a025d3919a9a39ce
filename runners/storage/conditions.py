"""What decides a run's arithmetic, beside its settings: the machine, libraries and their options.

run.json holds them, so that a run that resumes under others can say which have changed.
"""

import contextlib
import functools
import importlib.metadata
import os
import platform
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import jax

from agents.errors import notice
from runners.support import machine, process_settings

Conditions = dict[str, Any]

_ALWAYS_USED = ("levodopa", "jax", "jaxlib", "flax", "optax", "numpy", "gymnasium")
# By the name of the module.
_SIMULATORS = {
    "ale_py": "ale-py",
    "Box2D": "box2d",
    "brax": "brax",
    "craftax": "craftax",
    "envpool": "envpool",
    "jumanji": "jumanji",
    "mujoco_playground": "playground",
    "pgx": "pgx",
    "xminigrid": "xminigrid",
    "cv2": "opencv-python-headless",
    "dm_control": "dm-control",
    "gymnax": "gymnax",
    "mpe2": "mpe2",
    "mujoco": "mujoco",
    "pettingzoo": "pettingzoo",
    "pybullet": "pybullet",
}
_JAX_OPTIONS = (
    "jax_enable_x64",
    "jax_default_matmul_precision",
    "jax_default_prng_impl",
    "jax_threefry_partitionable",
    "jax_disable_jit",
    "jax_disable_most_optimizations",
)
# A virtual machine's name for its processor can stand for several generations.
_PROCESSOR_FIELDS = ("model name", "cpu family", "model", "CPU implementer", "CPU part")
_UNSET = "(unset)"


def describe(own_packages: Sequence[str], batch_size: int) -> Conditions:
    """Returns entries of run.json."""
    libraries = [*_ALWAYS_USED, "gin-config", *_SIMULATORS.values(), *own_packages]
    versions = {name: version for name in libraries if (version := _version(name))}
    cores = len(machine.cores())
    # A pool of one thread a core is also what an unset variable gives.
    threads = {name: os.environ.get(name) for name in ("PJRT_NPROC", *machine.THREAD_COUNTS)}
    return {
        "versions": {"python": platform.python_version(), **versions},
        "device": jax.devices()[0].device_kind,
        "conditions": {
            "processor": _processor(),
            "cores": cores,
            **{name: None if count == str(cores) else count for name, count in threads.items()},
            "XLA_FLAGS": " ".join(process_settings.own_xla_flags()) or None,
            **{name: jax.config.values.get(name) for name in _JAX_OPTIONS},
            "runs_in_vmapped_batch": batch_size,
        },
    }


def announce_changes(
    old: Conditions, new: Conditions, own_packages: Sequence[str], has_workers: bool
) -> None:
    """What either record lacks is no change."""
    used = {*_ALWAYS_USED, *own_packages}
    # What a worker has imported is not known here.
    used |= {name for m, name in _SIMULATORS.items() if m in sys.modules or has_workers}
    before, now = _compared(old, used), _compared(new, used)
    changed = [
        f"{name} from {_shown(before[name])} to {_shown(value)}"
        for name, value in now.items()
        if before.get(name, value) != value
    ]
    if changed:
        notice(
            f"this run resumes with a change of {'; '.join(changed)}. Its numbers may come out "
            "differently from here on, so it may not end as an undisturbed run would."
        )


def _compared(record: Conditions, libraries: set[str]) -> Conditions:
    versions = {name: own for name, own in record.get("versions", {}).items() if name in libraries}
    device = {"device": record["device"]} if "device" in record else {}
    return {**device, **record.get("conditions", {}), **versions}


def _shown(value: Any) -> str:
    return _UNSET if value is None else str(value)


def packages_of(modules: Iterable[str]) -> list[str]:
    """Most packages are installed under their module's name."""
    packages = (module.partition(".")[0] for module in sorted(modules))
    return [_SIMULATORS.get(package, package) for package in packages]


@functools.cache
def _version(library: str) -> str | None:
    try:
        return importlib.metadata.version(library)
    except importlib.metadata.PackageNotFoundError:
        return None


@functools.cache
def _processor() -> str:
    fields: dict[str, str] = {}
    with contextlib.suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            name, _, value = line.partition(":")
            fields.setdefault(name.strip(), value.strip())
    found = [fields[name] for name in _PROCESSOR_FIELDS if name in fields]
    return " ".join([platform.machine(), *(found or [platform.processor()])])
