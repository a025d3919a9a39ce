"""Settings of the whole process that speed up training, and its cache of compiled programs."""

import contextlib
import ctypes
import functools
import os
import platform
from pathlib import Path

import filelock
import jax
from jax.experimental.compilation_cache import compilation_cache

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_KEPT_BYTES = 256 << 20
_CACHE_BYTES = 256 << 20
_SMALL_LOOPS = "--xla_backend_extra_options=xla_cpu_small_while_loop_byte_threshold=16384"
_ENTRY, _LAST_USE, _JAX_LOCK = "-cache", "-atime", ".lockfile"
# Its time is that of the last check, so that each entry is read only once.
_STAMP = ".checked"
_SECONDS_FOR_THE_LOCK = 10


@functools.cache
def tune_process() -> None:
    """With LEVODOPA_TUNE_PROCESS=0, leaves XLA's flags, JAX's dispatch and malloc as they are."""
    if os.environ.get("LEVODOPA_TUNE_PROCESS") != "0":
        _tune_for_speed()
    # A cache that the user has named is in use from the start.
    _heal_cache()


def _tune_for_speed() -> None:
    # A batch of random numbers is then one kernel, not a hundred. XLA reads this only as it starts.
    if _SMALL_LOOPS not in (xla_flags := os.environ.get("XLA_FLAGS", "")):
        os.environ["XLA_FLAGS"] = f"{_SMALL_LOOPS} {xla_flags}"
    # The host waits for every action anyway, so handing calls to another thread only adds delay.
    jax.config.update("jax_cpu_enable_async_dispatch", False)
    if platform.libc_ver()[0] == "glibc":
        # Otherwise an update's large temporaries are mapped, zeroed and unmapped at every call.
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, _KEPT_BYTES)
        mallopt(_M_TRIM_THRESHOLD, _KEPT_BYTES)


def own_xla_flags() -> list[str]:
    """Returns the user's flags, without those that only ask for dumps."""
    flags = os.environ.get("XLA_FLAGS", "").split()
    return sorted(f for f in flags if f != _SMALL_LOOPS and not f.startswith("--xla_dump"))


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
        _heal_cache()


def _heal_cache() -> None:
    """Mends JAX's cache of compiled programs after a write to it was cut off.

    JAX writes an entry in place, and then the file of its last use. It never replaces an entry, so
    a cut one warns at every read, and a missing second file fails every later write.
    """
    location = jax.config.values["jax_compilation_cache_dir"]
    if location and jax.config.values["jax_enable_compilation_cache"]:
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
