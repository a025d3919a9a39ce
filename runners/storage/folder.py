"""Claims a run's folder, and keeps run.json and config.gin in it."""

import contextlib
import datetime
import errno
import functools
import importlib.metadata
import json
import platform
import subprocess
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import filelock
import jax

from agents import tensor_file
from agents.errors import InputError
from runners.errors import RunError
from runners.storage.changes import Change

RECORD, CONFIG, _LOCK = "run.json", "config.gin", ".lock"
_DISK_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_KIND = "levodopa run"
_LIBRARIES = "levodopa jax jaxlib flax optax gin-config gymnasium numpy ale-py gymnax mujoco"


def new_folder(label: str) -> Path:
    """Returns a name under runs/ that is not taken."""
    stem = f"{label}_{datetime.datetime.now():%Y%m%d_%H%M%S_%f}"
    return Path("runs") / "".join(c if c.isalnum() or c in "-_" else "_" for c in stem)


def local(location: str) -> Path:
    if "://" in location:
        raise InputError(
            f"{location} is a URL, but a run needs a folder. Mount the storage, or choose a local "
            "--base_dir."
        )
    return Path(location).expanduser()


def read_record(folder: Path) -> dict[str, Any] | None:
    """Returns a folder's run.json, or None if a new run may start there."""
    return read_marker(folder, RECORD, _KIND, {"settings", "changes"})


def read_marker(folder: Path, name: str, kind: str, keys: set[str]) -> dict[str, Any] | None:
    """Returns the file that marks a run's or a sweep's folder, or None if the folder is free."""
    noun = Path(name).stem
    if blocker := next(
        (p for p in (folder, *folder.parents) if p.exists() and not p.is_dir()), None
    ):
        raise InputError(
            f"{blocker} is a file, so it cannot hold a {noun}. Choose another --base_dir."
        )
    if not (folder / name).is_file():
        ours = {_LOCK, name + tensor_file.PARTIAL_SUFFIX}
        if others := sorted({path.name for path in folder.glob("*")} - ours):
            raise InputError(
                f"{folder} is not a {noun}'s folder, and it is not empty: it holds {others[0]}. "
                "Choose a new or empty folder as --base_dir."
            )
        return None
    try:
        record: dict[str, Any] = json.loads((folder / name).read_bytes())
        if record["kind"] == kind:
            tensor_file.check_version(folder / name, record["format_version"])
            if record.keys() >= keys:
                return record
    except InputError:
        raise
    except (ValueError, KeyError, TypeError):
        pass
    raise InputError(
        f"{folder / name} is damaged or was not written by Levodopa. Restore it, or choose a new "
        "or empty folder as --base_dir."
    )


@contextlib.contextmanager
def claim(folder: Path) -> Iterator[None]:
    """Creates the folder, and keeps other processes out of it."""
    lock = filelock.FileLock(folder / _LOCK)
    try:
        lock.acquire(timeout=0)
    except filelock.Timeout:
        raise InputError(
            f"Another process is already training in {folder}. Stop it, or use another --base_dir."
        ) from None
    except OSError as error:
        raise InputError(
            f"Cannot write to {folder}: {error.strerror}. Choose another --base_dir."
        ) from None
    try:
        yield
    except OSError as error:
        if error.errno not in _DISK_ERRORS:
            raise
        raise RunError(
            f"Cannot write to {folder}: {error.strerror}. The last good checkpoint stays. "
            "Free some space, and the same command resumes from it."
        ) from None
    finally:
        lock.release()


def wait_until_free(folder: Path, seconds: float) -> None:
    """A process that has lost its sweep may hold on to the folder for a moment."""
    if folder.is_dir():
        with contextlib.suppress(filelock.Timeout), filelock.FileLock(folder / _LOCK, seconds):
            pass


def write_record(
    folder: Path,
    earlier: dict[str, Any] | None,
    settings: dict[str, Any],
    config: str,
    changes: Sequence[Change],
    env_steps: int,
) -> None:
    history = [
        {"env_steps": env_steps, "setting": change.setting, "old": change.old, "new": change.new}
        for change in changes
    ]
    record = {
        "kind": _KIND,
        "format_version": tensor_file.FORMAT_VERSION,
        "settings": settings,
        "changes": [*(earlier["changes"] if earlier else []), *history],
        "versions": _versions(),
        "device": jax.devices()[0].device_kind,
        "git_commit": _git_commit(),
    }
    text = json.dumps(record, indent=2, allow_nan=False) + "\n"
    tensor_file.write_atomically(folder / RECORD, text.encode())
    tensor_file.write_atomically(folder / CONFIG, config.encode())
    tensor_file.sync_folder(folder)


@functools.cache
def _versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for name in _LIBRARIES.split():
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[name] = importlib.metadata.version(name)
    return versions


def _git_commit() -> str | None:
    """Returns the commit of the working directory, if that is a checkout."""
    try:
        result = subprocess.run(["git", "rev-parse", "HEAD"], capture_output=True, check=True)
    except (OSError, subprocess.CalledProcessError):
        return None
    return result.stdout.decode().strip()
