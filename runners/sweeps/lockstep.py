"""Trains the runs of a batch side by side. Each evaluates, logs and saves as it would alone."""

import contextlib
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from runners.core import error_flags
from runners.drivers.vmapped import Lanes
from runners.experiment import opening
from runners.experiment.runner import Runner
from runners.experiment.training import Training
from runners.support.errors import Aborted, Interrupted
from runners.support.signals import Signalled, Signals


class Lockstep:
    """A run joins when the clock reaches its checkpoint, and leaves when it finishes or fails.

    Its lane stays, so the program, and with it the rounding, is the same throughout.
    """

    def __init__(self, runners: Sequence[Runner], before_opening: Callable[[], None]) -> None:
        self._runners, self._before_opening, self._signals = runners, before_opening, Signals()
        self._drivers: list[Any] = [runner.driver for runner in runners]
        self._lanes = Lanes(self._drivers)
        self._waiting: dict[int, Training] = {}
        self._running: dict[int, Training] = {}
        self._failures: dict[int, BaseException] = {}

    def run(self) -> dict[int, BaseException]:
        """Returns the failures, by position."""
        with contextlib.ExitStack() as opened, self._signals.deferred():
            try:
                for lane in range(len(self._runners)):
                    self._signals.heed()
                    self._open(lane, opened)
                while self._waiting or self._running:
                    self._join()
                    self._train()
                    self._finish_iterations()
            except Signalled:
                for lane, training in list(self._running.items()):
                    with self._alone(lane):
                        training.pause()
                        training.logs.flush()
        if self._signals.received:
            raise Interrupted(self._signals.received, getattr(self._lanes, "step", 0))
        return self._failures

    def _open(self, lane: int, opened: contextlib.ExitStack) -> None:
        with self._contained(lane):
            self._before_opening()
            run = opening.opened(self._runners[lane], self._signals, len(self._runners))
            if training := opened.enter_context(run):
                opened.callback(training.logs.close)
                training.logs.flush()
                if not training.reason_to_stop():
                    self._waiting[lane] = training

    def _join(self) -> None:
        steps = {lane: training.driver.step for lane, training in self._waiting.items()}
        clock = self._lanes.step if self._running else min(steps.values())
        for lane in [lane for lane, step in steps.items() if step == clock]:
            self._running[lane] = self._waiting.pop(lane)
            self._lanes.load(lane, self._drivers[lane])

    def _train(self) -> None:
        """Goes on until an iteration ends, or until another run can join."""
        lanes = self._lanes
        ends = [training.iteration_end for training in self._running.values()]
        end = min([*ends, *(training.driver.step for training in self._waiting.values())])
        while lanes.step < end and self._running:
            self._signals.heed()
            began = time.monotonic()
            episodes, found = lanes.run_all(end - lanes.step), np.array(lanes.state.fault)
            seconds, names = time.monotonic() - began, lanes.loop.fault_names
            for lane, training in list(self._running.items()):
                with self._contained(lane):
                    training.claim.check()
                    error_flags.report(found[lane], names, "training")
                    training.take_in(episodes[lane], seconds)

    def _finish_iterations(self) -> None:
        for lane, training in list(self._running.items()):
            if training.iteration_end <= self._lanes.step:
                with self._alone(lane):
                    training.finish_iteration(show=print)
                    if training.reason_to_stop():
                        training.logs.flush()
                        del self._running[lane]

    @contextlib.contextmanager
    def _alone(self, lane: int) -> Iterator[None]:
        """Lends a run its own state."""
        driver = self._drivers[lane]
        self._lanes.unload(lane, driver)
        with self._contained(lane):
            yield
        self._lanes.load(lane, driver)

    @contextlib.contextmanager
    def _contained(self, lane: int) -> Iterator[None]:
        try:
            yield
        except (Signalled, Aborted):
            raise
        except BaseException as error:
            traceback.print_exc()
            self._failures[lane] = error
            self._running.pop(lane, None)
