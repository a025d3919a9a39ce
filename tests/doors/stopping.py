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
def signal_in_iteration(folder, iteration, number):
    """The signal comes a few steps into that iteration of the run in `folder`.

    A run looks for signals by the clock, and would finish a tiny iteration between two looks. So
    here ten seconds pass at each reading, as on a very slow machine.
    """
    monotonic = time.monotonic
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

    original = signal.signal(number, unheeded)
    try:
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(time, "monotonic", slow_clock)
            patch.setattr(stopwatch, "time", types.SimpleNamespace(perf_counter=slow_clock))
            yield
    finally:
        signal.signal(number, original)
    assert readings >= READINGS, "The run ended before the signal."
