"""Mends JAX's cache of compiled programs after a write to it was cut off.

JAX writes an entry in place, and then the file of its last use. It never replaces an entry, so a
cut one warns at every read, and a missing second file fails every later write.
"""

import contextlib
import os
from pathlib import Path

import filelock
import jax

_ENTRY, _LAST_USE, _JAX_LOCK = "-cache", "-atime", ".lockfile"
# Its time is that of the last check, so that each entry is read only once.
_STAMP = ".checked"
_SECONDS_FOR_THE_LOCK = 10


def heal() -> None:
    location = jax.config.values["jax_compilation_cache_dir"]
    if location and jax.config.values["jax_enable_compilation_cache"]:
        # A folder that is missing, remote or read-only is left to JAX.
        with contextlib.suppress(OSError):
            _heal(Path(location), jax.config.values["jax_compilation_cache_max_size"] != -1)


def _heal(folder: Path, evicts: bool) -> None:
    stamp, next_stamp = folder / _STAMP, folder / f"{_STAMP}.{os.getpid()}"
    checked = stamp.stat().st_mtime_ns if stamp.exists() else 0
    next_stamp.touch()
    try:
        for entry in folder.glob(f"*{_ENTRY}"):
            last_use = folder / (entry.name.removesuffix(_ENTRY) + _LAST_USE)
            # Another process may evict an entry meanwhile.
            with contextlib.suppress(FileNotFoundError):
                if entry.stat().st_ctime_ns >= checked and not _is_whole(entry):
                    _remove_if_cut(entry, last_use)
                elif evicts and not last_use.exists():
                    last_use.touch()
        next_stamp.replace(stamp)
    finally:
        next_stamp.unlink(missing_ok=True)


def _remove_if_cut(entry: Path, last_use: Path) -> None:
    """Another process may still have been writing it."""
    with filelock.FileLock(entry.with_name(_JAX_LOCK), _SECONDS_FOR_THE_LOCK):
        if not _is_whole(entry):
            entry.unlink()
            last_use.unlink(missing_ok=True)


def _is_whole(entry: Path) -> bool:
    from jax._src.compilation_cache import decompress_executable

    data = entry.read_bytes()
    try:
        decompress_executable(data)
    except Exception:  # JAX takes whichever compression is installed, each with its own error.
        return False
    return True
