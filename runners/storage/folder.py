"""Claims a run's folder, and reads the file that marks it."""

import contextlib
import dataclasses
import datetime
import errno
import json
import os
from collections.abc import Iterator
from pathlib import Path, PosixPath
from typing import Any

import filelock

from agents.errors import InputError
from agents.policy import tensor_file
from runners.support.errors import RunError, WriteError

RECORD, CONFIG, LOCK = "run.json", "config.gin", ".lock"
_DISK_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_OPEN_FILES = "/proc/self/fd"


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


def marked(kind: str, **fields: Any) -> dict[str, Any]:
    """Returns the contents of a file that `read_marker` accepts."""
    return {"kind": kind, "format_version": tensor_file.FORMAT_VERSION, **fields}


def read_marker(folder: Path, name: str, kind: str, keys: set[str]) -> dict[str, Any] | None:
    """Returns the file that marks a run's or a sweep's folder, or None if the folder is free."""
    try:
        return _read_marker(folder, name, kind, keys)
    except OSError as error:
        raise InputError(
            f"Cannot read {error.filename or folder / name}: {error.strerror}. Mend that, or "
            "choose another --base_dir."
        ) from None


def _read_marker(folder: Path, name: str, kind: str, keys: set[str]) -> dict[str, Any] | None:
    noun = Path(name).stem
    if blocker := next(
        (p for p in (folder, *folder.parents) if p.exists() and not p.is_dir()), None
    ):
        raise InputError(
            f"{blocker} is a file, so it cannot hold a {noun}. Choose another --base_dir."
        )
    if not (folder / name).is_file():
        names = {path.name for path in folder.glob("*") if not path.name.startswith(LOCK)}
        if others := sorted(names - {name + tensor_file.PARTIAL_SUFFIX}):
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
    raise damaged(folder / name)


def damaged(marker: Path) -> InputError:
    return InputError(
        f"{marker} is damaged or was not written by Levodopa. Restore it, or choose a new or empty "
        "folder as --base_dir."
    )


def unwritable(folder: Path, error: OSError) -> InputError:
    return InputError(f"Cannot write to {folder}: {error.strerror}. Choose another --base_dir.")


@dataclasses.dataclass
class Claim:
    """A hold on a folder. It is lost if the folder is deleted, emptied or moved.

    The lock file stays open, so no later file can take its identity. Without `lock`, nothing is
    checked.
    """

    folder: Path
    lock: os.stat_result | None = None
    marker: str | None = None  # Set once it is written. `rm folder/*` spares the hidden lock.
    pinned: Path | None = None

    @property
    def path(self) -> Path:
        """Where to write. On Linux this never leads to a later folder of the same name."""
        return self.pinned or self.folder

    def for_another_process(self) -> "Claim":
        return dataclasses.replace(self, pinned=None)

    def is_held(self) -> bool:
        if self.lock is None:
            return True
        try:
            has_marker = self.marker is None or (self.folder / self.marker).exists()
            return has_marker and os.path.samestat(self.lock, (self.folder / LOCK).stat())
        except OSError as error:
            # Any other error is the next write's to report.
            return error.errno not in (errno.ENOENT, errno.ENOTDIR, errno.ESTALE)

    def check(self) -> None:
        if not self.is_held():
            files = " or ".join(filter(None, (LOCK, self.marker)))
            raise RunError(
                f"{self.folder} was deleted or moved while in use, or its {files} was. This "
                "process has stopped, and writes nothing more there. A folder that was moved "
                "resumes under its new name."
            ) from None

    def write_text(self, name: str, text: str) -> None:
        with self.writing(name):
            tensor_file.write_atomically(self.path / name, text.encode())

    @contextlib.contextmanager
    def writing(self, name: str = "") -> Iterator[None]:
        """Surrounds each write to the folder, and none of the user's code."""
        self.check()
        try:
            yield
        except OSError as error:
            self.check()
            cure = "Free some space" if error.errno in _DISK_ERRORS else "Mend that"
            path = type(self.path)(error.filename2 or error.filename or self.path / name)
            raise WriteError(
                f"Cannot write to {path}: {error.strerror or error}. The last good checkpoint "
                f"stays. {cure}, and the same command resumes from it."
            ) from None


@contextlib.contextmanager
def _pinned(folder: Path) -> Iterator[Path | None]:
    """Yields a path by way of the open folder, which may be replaced in the middle of a save."""
    if not os.path.isdir(_OPEN_FILES):
        yield None
        return
    descriptor = os.open(folder, os.O_RDONLY)
    root = f"{_OPEN_FILES}/{descriptor}"

    class Pinned(PosixPath):
        def __format__(self, spec: str) -> str:
            """Messages show it, and the paths below it, under the user's name for the folder."""
            shown = folder / self.relative_to(root) if self.is_relative_to(root) else self
            return format(str(shown), spec)

    try:
        yield Pinned(root)
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def claim(folder: Path) -> Iterator[Claim]:
    """Creates the folder, and keeps other processes out of it."""
    with contextlib.ExitStack() as held:
        try:
            held.enter_context(filelock.FileLock(folder / LOCK, timeout=0))
            pinned, lock = held.enter_context(_pinned(folder)), (folder / LOCK).stat()
        except filelock.Timeout:
            raise InputError(
                f"Another process is already training in {folder}. Stop it, or use another "
                "--base_dir. On a file system without flock, a process that was killed on another "
                f"machine leaves its lock behind: if none is left, remove {folder / LOCK}."
            ) from None
        except OSError as error:
            raise unwritable(folder, error) from None
        yield Claim(folder, lock, pinned=pinned)


def wait_until_free(folder: Path, seconds: float) -> None:
    """A process that has lost its sweep may hold on to the folder for a moment."""
    if folder.is_dir():
        # `claim` reports a timeout, and any other error.
        with contextlib.suppress(OSError), filelock.FileLock(folder / LOCK, seconds):
            pass
