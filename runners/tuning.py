"""Process-wide settings that speed up many small calls on a CPU. They change no result."""

import ctypes
import functools
import platform

import jax

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_KEPT_BYTES = 256 << 20


@functools.cache
def tune_process() -> None:
    # The host waits for every action anyway, so handing calls to another thread only adds delay.
    jax.config.update("jax_cpu_enable_async_dispatch", False)
    if platform.libc_ver()[0] == "glibc":
        # Otherwise an update's large temporaries are mapped, zeroed and unmapped at every call.
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, _KEPT_BYTES)
        mallopt(_M_TRIM_THRESHOLD, _KEPT_BYTES)
