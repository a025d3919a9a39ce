"""Sends a run a real signal in the middle of an iteration, whatever steps its environments."""

import contextlib
import signal
import sys
import threading
import time
import types

import pytest

from runners.support import stopwatch

# A step takes from one to about six readings of the clock, and an iteration has 24 steps or more.
READINGS = 30


def _lines(folder):
    log = folder / "metrics.jsonl"
    return log.read_text().count("\n") if log.exists() else 0


@contextlib.contextmanager
def signal_in_iteration(folder, iteration, number, has_jobs=False):
    """The signal comes a few steps into that iteration of the run in `folder`.

    A run looks for signals by the clock, and would finish a tiny iteration between two looks. So
    here ten seconds pass at each reading, as on a very slow machine.
    """
    monotonic, install = time.monotonic, signal.signal
    skipped, readings = 0, 0

    def slow_clock():
        nonlocal skipped, readings
        # JAX times each compilation, and how many there are depends on the tests before this one.
        is_jax = sys._getframe(1).f_globals["__name__"].startswith("jax")
        if not is_jax and (folder / "checkpoints").exists():
            skipped += 10
            if threading.current_thread() is not threading.main_thread():
                # A batch trains on while its runs save, and must not get far.
                time.sleep(0.05)
            elif _lines(folder) >= iteration and (readings := readings + 1) == READINGS:
                signal.raise_signal(number)
        return monotonic() + skipped

    def unheeded(*_):
        pytest.fail("Nothing was listening for the signal.")

    def pass_on(own, handler):
        """A job in this process hides the handler of its sweep, which would get the signal too."""
        previous = install(own, handler)
        if own == number and readings >= READINGS and handler is not unheeded:
            signal.raise_signal(number)
        return previous

    original = install(number, unheeded)
    try:
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(time, "monotonic", slow_clock)
            patch.setattr(stopwatch, "time", types.SimpleNamespace(perf_counter=slow_clock))
            if has_jobs:
                patch.setattr(signal, "signal", pass_on)
            yield
    finally:
        install(number, original)
    assert readings >= READINGS, "The run ended before the signal."
