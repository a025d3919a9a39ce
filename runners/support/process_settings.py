"""Settings of the whole process that speed up training."""

import ctypes
import functools
import os
import platform

import jax

from runners.support import program_cache

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_KEPT_BYTES = 256 << 20
_SMALL_LOOPS = "--xla_backend_extra_options=xla_cpu_small_while_loop_byte_threshold=16384"


@functools.cache
def tune_process() -> None:
    """With LEVODOPA_TUNE_PROCESS=0, leaves XLA's flags, JAX's dispatch and malloc as they are."""
    if os.environ.get("LEVODOPA_TUNE_PROCESS") != "0":
        _tune_for_speed()
    program_cache.include_host_loops()
    # A cache that the user has named is in use from the start.
    program_cache.heal()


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
