"""run.json: a run's spec, with the history of its settings, its code and its conditions.

It holds the conditions so that a run that resumes under others can say which have changed.
"""

import contextlib
import dataclasses
import functools
import importlib.metadata
import json
import os
import platform
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, Self

import jax

from agents.errors import notice
from agents.policy import tensor_file
from runners.gin_config.bindings import EVALUATION_SCOPE
from runners.run_spec.changes import UNSET, Change
from runners.run_spec.code import Modules
from runners.run_spec.spec import INCIDENTAL, RunSpec
from runners.storage import folder, upgrade
from runners.storage.folder import CONFIG, RECORD, Claim
from runners.support import machine, process_settings

_KIND = "levodopa run"
_CONDITIONS = ("versions", "device", "conditions")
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
_THREADS = ("PJRT_NPROC", *machine.THREAD_COUNTS)
_OF_THE_CPU = ("processor", "cores", *_THREADS)
# A virtual machine's name for its processor can stand for several generations.
_PROCESSOR_FIELDS = ("model name", "cpu family", "model", "CPU implementer", "CPU part")


@dataclasses.dataclass(frozen=True)
class Record:
    """Each entry of `changes` and `code` has the `env_steps` from which it holds.

    Attributes:
        changes: The `setting`, with its `old` and its `new` value.
        code: The `git_commit`, `git_dirty`, and a checksum of each of the user's `modules`.
        conditions: The machine and the libraries.
    """

    spec: RunSpec
    changes: Sequence[dict[str, Any]] = ()
    code: Sequence[dict[str, Any]] = ()
    conditions: dict[str, Any] = dataclasses.field(default_factory=dict)
    format_version: int = tensor_file.FORMAT_VERSION
    first_format_version: int = tensor_file.FORMAT_VERSION

    @property
    def modules(self) -> Modules:
        """The user's code that trained it last."""
        return self.code[-1]["modules"] if self.code else {}

    @property
    def changes_of_method(self) -> list[str]:
        """What sets the run apart from one that had its present settings throughout."""
        found = (
            (own["env_steps"], Change(own["setting"], own["old"], own["new"]))
            for own in self.changes
            if own["setting"] != "Demonstrations.source"  # Only its path can change.
        )
        return [f"{c} at step {step:,}" for step, c in found if step and not c.is_among(INCIDENTAL)]

    @property
    def evaluated_since(self) -> int:
        """The step after which evaluations are of its present task."""
        own = (own for own in self.changes if own["setting"].startswith(f"{EVALUATION_SCOPE}/"))
        return max((change["env_steps"] for change in own), default=0)

    def going_on(self, step: int, changes: Sequence[Change], code: dict[str, Any]) -> Self:
        """Adds to the histories. A value under which no step was taken is forgotten."""
        history = {(own["env_steps"], own["setting"]): own for own in self.changes}
        for setting, old, new, _ in changes:
            old = history.pop((step, setting), {"old": old})["old"]
            if old != new:
                entry = {"env_steps": step, "setting": setting, "old": old, "new": new}
                history[step, setting] = entry
        earlier = self.code if step else ()
        is_same = earlier and code.items() <= earlier[-1].items()
        return dataclasses.replace(
            self,
            changes=list(history.values()),
            code=earlier if is_same else [*earlier, {"env_steps": step, **code}],
        )


def read(path: Path) -> Record | None:
    """Returns None if a new run may start in that folder."""
    if (data := folder.read_marker(path, RECORD, _KIND, {"settings", "changes"})) is None:
        return None
    try:
        return parse(data, path)
    except (KeyError, TypeError, AttributeError, SyntaxError):
        raise folder.damaged(path / RECORD) from None


def parse(data: dict[str, Any], path: Path) -> Record:
    data = upgrade.record(data, path)
    return Record(
        spec=upgrade.spec(data),
        changes=data["changes"],
        code=data["code"],
        conditions={key: data[key] for key in _CONDITIONS if key in data},
        format_version=data["format_version"],
        first_format_version=upgrade.first_version(data),
    )


def write(claim: Claim, record: Record) -> None:
    spec = record.spec
    data = {
        **folder.marked(_KIND),
        "first_format_version": record.first_format_version,
        "settings": spec.as_json(),
        **({"preset": spec.preset} if spec.preset else {}),
        "changes": record.changes,
        **record.conditions,
        **{key: record.code[0][key] for key in ("git_commit", "git_dirty")},
        "code": record.code,
    }
    claim.write_text(RECORD, json.dumps(data, indent=2, allow_nan=False) + "\n")
    claim.write_text(CONFIG, spec.as_gin())
    with claim.writing():
        tensor_file.sync_folder(claim.path)
    claim.marker = RECORD


def present_conditions(own_packages: Sequence[str], batch_size: int) -> Conditions:
    """Returns entries of run.json."""
    libraries = [*_ALWAYS_USED, "gin-config", *_SIMULATORS.values(), *own_packages]
    versions = {name: version for name in libraries if (version := _version(name))}
    cores = machine.thread_count()
    # A pool of one thread a core is also what an unset variable gives.
    threads = {name: os.environ.get(name) for name in _THREADS}
    return {
        "versions": {"python": platform.python_version(), **versions},
        "device": jax.local_devices()[0].device_kind,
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
    before, now = (that_matter(own, own_packages, has_workers) for own in (old, new))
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


def that_matter(
    record: Conditions, own_packages: Sequence[str], has_workers: bool, on_cpu: bool = True
) -> Conditions:
    """Returns the conditions that may change a run's numbers, by name."""
    used = {*_ALWAYS_USED, *own_packages}
    # What a worker has imported is not known here.
    used |= {name for m, name in _SIMULATORS.items() if m in sys.modules or has_workers}
    versions = {name: own for name, own in record.get("versions", {}).items() if name in used}
    device = {"device": record["device"]} if "device" in record else {}
    found = {**device, **record.get("conditions", {}), **versions}
    return {name: own for name, own in found.items() if on_cpu or name not in _OF_THE_CPU}


def _shown(value: Any) -> str:
    return UNSET if value is None else str(value)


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
