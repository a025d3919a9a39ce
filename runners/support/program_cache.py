"""Keeps compiled programs on disk, for later commands and for a sweep's other processes."""

import contextlib
import functools
import hashlib
import os
import types
from pathlib import Path
from typing import Any

import filelock
import jax
from jax._src import compiler
from jax.experimental.compilation_cache import compilation_cache

from runners.support.stopwatch import Stopwatch

_CACHE_BYTES = 256 << 20
_ENTRY, _LAST_USE, _JAX_LOCK = "-cache", "-atime", ".lockfile"
# Its time is that of the last check, so that each entry is read only once.
_STAMP = ".checked"
_SECONDS_FOR_THE_LOCK = 10
_HOST_LOOP = "jit__take_steps"


@functools.cache
def cache_programs() -> None:
    """Keeps compiled programs in the user's cache folder, unless JAX has been given another."""
    if jax.config.values["jax_compilation_cache_dir"] is None:
        folder = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "levodopa").expanduser()
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError:
            return
        jax.config.update("jax_compilation_cache_dir", str(folder))
        jax.config.update("jax_compilation_cache_max_size", _CACHE_BYTES)
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
        compilation_cache.reset_cache()
        heal()


def take_turns(locks: str) -> None:
    """Of the processes that share this folder, one compiles a program, and the others load it."""
    include_host_loops()
    compile_or_load = compiler.compile_or_get_cached

    def in_turn(backend: Any, module: Any, *rest: Any) -> Any:
        if not _folder_in_use():
            return compile_or_load(backend, module, *rest)
        text = module.operation.get_asm(large_elements_limit=16).encode()
        with filelock.FileLock(Path(locks, hashlib.sha256(text).hexdigest())):
            return compile_or_load(backend, module, *rest)

    compiler.compile_or_get_cached = in_turn  # type: ignore[assignment]


@functools.cache
def include_host_loops() -> None:
    """Before release 0.12, JAX keeps no program that calls back."""
    if jax.__version_info__ >= (0, 12):
        return
    compile_or_load: Any = compiler.compile_or_get_cached

    def with_callbacks(
        backend: Any, module: Any, mesh: Any, options: Any, callbacks: Any, devices: Any, *rest: Any
    ) -> Any:
        is_ours = callbacks and _HOST_LOOP in str(module.operation.attributes["sym_name"])
        if not (key := is_ours and compiler._get_cache_key(options, backend, module, mesh)):
            return compile_or_load(backend, module, mesh, options, callbacks, devices, *rest)
        # The program names its callbacks only by their positions, so any process can supply them.
        load = functools.partial(backend.deserialize_executable, host_callbacks=callbacks)
        loader: Any = types.SimpleNamespace(
            deserialize_executable=load, runtime_type=backend.runtime_type
        )
        program, _ = compiler._cache_read(_HOST_LOOP, key, options, loader, devices)
        if program is None:
            stopwatch = Stopwatch()
            program = compiler.backend_compile_and_load(
                backend, module, devices, options, callbacks
            )
            compiler._cache_write(key, stopwatch.seconds, _HOST_LOOP, backend, program, ())
        return program

    compiler.compile_or_get_cached = with_callbacks  # type: ignore[assignment]


def _folder_in_use() -> str | None:
    is_enabled = jax.config.values["jax_enable_compilation_cache"]
    return jax.config.values["jax_compilation_cache_dir"] if is_enabled else None


def heal() -> None:
    """Mends JAX's cache of compiled programs after a write to it was cut off.

    JAX writes an entry in place, and then the file of its last use. It never replaces an entry, so
    a cut one warns at every read, and a missing second file fails every later write.
    """
    if location := _folder_in_use():
        # A folder that is missing, remote or read-only is left to JAX.
        with contextlib.suppress(OSError):
            _heal_folder(Path(location), jax.config.values["jax_compilation_cache_max_size"] != -1)


def _heal_folder(folder: Path, evicts: bool) -> None:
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
