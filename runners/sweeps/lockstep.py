"""Trains the runs of a batch side by side. Each evaluates, logs and saves as it would alone."""

import contextlib
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from runners.core import error_flags
from runners.drivers.vmapped import VmappedRuns
from runners.experiment import opening
from runners.experiment.parts import Experiment
from runners.experiment.training import Training
from runners.support.errors import Aborted, Interrupted
from runners.support.signals import Signalled, Signals


class Lockstep:
    """A run joins when the clock reaches its checkpoint, and leaves when it finishes or fails.

    Its place in the batch stays, so the program, and with it the rounding, is the same throughout.
    """

    def __init__(
        self,
        experiments: Sequence[Experiment],
        before_opening: Callable[[], None],
        batch: VmappedRuns | None = None,
    ) -> None:
        """`batch` is a program that exists already. It may have more places than there are runs."""
        self._experiments, self._before_opening, self._signals = (
            experiments,
            before_opening,
            Signals(),
        )
        self._drivers: list[Any] = [experiment.driver for experiment in experiments]
        self._batch = batch or VmappedRuns(self._drivers)
        self._opened: dict[int, Training] = {}
        self._waiting: dict[int, Training] = {}
        self._running: dict[int, Training] = {}
        self._failures: dict[int, BaseException] = {}

    def run(self) -> dict[int, BaseException]:
        """Returns the failures, by position."""
        with contextlib.ExitStack() as opened, self._signals.deferred():
            opened.enter_context(self._batch.reused_for(self._drivers))
            try:
                for index in range(len(self._experiments)):
                    self._signals.heed()
                    self._open(index, opened)
                while self._waiting or self._running:
                    self._join()
                    self._train()
                    self._finish_iterations()
            except Signalled:
                for index, training in list(self._running.items()):
                    with self._alone(index):
                        training.pause()
                        training.end("stopped")
                for index, training in self._waiting.items():
                    with self._contained(index):
                        training.end("stopped")
        if self._signals.received:
            raise Interrupted(self._signals.received, self._batch.step)
        return self._failures

    def _open(self, index: int, opened: contextlib.ExitStack) -> None:
        with self._contained(index):
            self._before_opening()
            run = opening.opened(self._experiments[index], self._signals, len(self._batch))
            if training := opened.enter_context(run):
                opened.callback(training.logs.close)
                opened.callback(training.fail)
                self._opened[index] = training
                training.begin()
                if training.reason_to_stop():
                    training.end("finished")
                else:
                    self._waiting[index] = training

    def _join(self) -> None:
        steps = {index: training.driver.step for index, training in self._waiting.items()}
        clock = self._batch.step if self._running else min(steps.values())
        for index in [index for index, step in steps.items() if step == clock]:
            self._running[index] = self._waiting.pop(index)
            self._batch.load(index, self._drivers[index])

    def _train(self) -> None:
        """Goes on until an iteration ends, or until another run can join."""
        batch = self._batch
        ends = [training.iteration_end for training in self._running.values()]
        end = min([*ends, *(training.driver.step for training in self._waiting.values())])
        while batch.step < end and self._running:
            self._signals.heed()
            began = time.monotonic()
            rooms = [0] * len(batch)
            for index, training in self._running.items():
                rooms[index] = training.progress.room_for_episodes
            episodes, found = batch.run(end - batch.step, rooms), batch.error_flags()
            seconds, names = time.monotonic() - began, batch.loop.error_names
            for index, training in list(self._running.items()):
                # The hooks of a run that fails may want its state.
                is_failing = error_flags.is_set(found[index])
                with self._alone(index) if is_failing else self._contained(index):
                    training.claim.check()
                    error_flags.report(found[index], names, "training")
                    training.take_in(episodes[index], seconds)

    def _finish_iterations(self) -> None:
        for index, training in list(self._running.items()):
            if training.iteration_end <= self._batch.step:
                with self._alone(index):
                    training.finish_iteration(show=print)
                    if training.reason_to_stop():
                        training.end("finished")
                        del self._running[index]

    @contextlib.contextmanager
    def _alone(self, index: int) -> Iterator[None]:
        """Lends a run its own state."""
        driver = self._drivers[index]
        self._batch.unload(index, driver)
        with self._contained(index):
            yield
        self._batch.load(index, driver)

    @contextlib.contextmanager
    def _contained(self, index: int) -> Iterator[None]:
        try:
            yield
        except (Signalled, Aborted):
            raise
        except BaseException as error:
            traceback.print_exc()
            self._failures[index] = error
            self._running.pop(index, None)
            if training := self._opened.get(index):
                training.fail()
