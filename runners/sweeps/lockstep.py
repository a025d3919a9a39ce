"""Trains the runs of a batch side by side. Each logs and saves as it would alone."""

import contextlib
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from concurrent import futures
from typing import Any, NamedTuple

from runners.core import error_flags
from runners.drivers.compiled import CompiledDriver
from runners.drivers.endings import Endings
from runners.drivers.vmapped import Stacked, VmappedRuns
from runners.environments.spec import Episode
from runners.experiment import opening
from runners.experiment.parts import Experiment
from runners.experiment.progress import Progress
from runners.experiment.training import Training
from runners.support import machine
from runners.support.errors import Aborted, Interrupted
from runners.support.signals import Signalled, Signals


class _Trained(NamedTuple):
    """What one chunk gave each run."""

    endings: list[Endings]
    error_flags: Any
    seconds: float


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
        self._batch.expect_iterations_of(experiments[0].iteration_steps)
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
        ends = [training.iteration_end for training in self._running.values()]
        end = min([*ends, *(training.driver.step for training in self._waiting.values())])
        while self._batch.step < end and self._running:
            self._signals.heed()
            rooms = {i: own.progress.room_for_episodes for i, own in self._running.items()}
            self._take_in(self._run_chunk(end, rooms))

    def _run_chunk(self, end: int, rooms: dict[int, int]) -> _Trained:
        batch, began = self._batch, time.monotonic()
        endings = batch.run(end - batch.step, [rooms.get(index) for index in range(len(batch))])
        return _Trained(endings, batch.error_flags(), time.monotonic() - began)

    def _take_in(self, chunk: _Trained) -> None:
        names = self._batch.loop.error_names
        for index, training in list(self._running.items()):
            # The hooks of a run that fails may want its state.
            is_failing = error_flags.is_set(chunk.error_flags[index])
            with self._alone(index) if is_failing else self._contained(index):
                training.claim.check()
                error_flags.report(chunk.error_flags[index], names, "training")
                training.take_in(chunk.endings[index], chunk.seconds)

    def _finish_iterations(self) -> None:
        batch = self._batch
        due = {i: own for i, own in self._running.items() if own.iteration_end <= batch.step}
        if not due:
            return
        evaluated, ended = self._evaluate(due), batch.present
        batch.clear_metrics(list(due))
        with contextlib.ExitStack() as meanwhile:
            if self._can_train_ahead(due):
                ended = ended._replace(states=machine.copy_to_host(ended.states))
                meanwhile.enter_context(self._training_ahead())
            for index, training in due.items():
                with self._alone(index, ended):
                    training.finish_iteration(print, evaluated.get(index))
                    if training.reason_to_stop():
                        training.end("finished")
                        del self._running[index]

    def _evaluate(self, due: dict[int, Training]) -> dict[int, Callable[[], list[Episode]]]:
        """Environments on the host are left to each run."""
        evaluation = self._experiments[0].evaluation
        if evaluation is None or not isinstance(evaluation.driver, CompiledDriver):
            return {}
        seeds = {index: training.evaluation_seed for index, training in due.items()}
        return evaluation.run_batch(self._batch, seeds, self._signals.heed)

    def _can_train_ahead(self, due: dict[int, Training]) -> bool:
        goes_on = any(not training.is_in_last_iteration for training in due.values())
        are_in_step = len(due) == len(self._running) and not self._waiting
        return goes_on and are_in_step and machine.can_copy_to_host(self._batch.present.states)

    @contextlib.contextmanager
    def _training_ahead(self) -> Iterator[None]:
        """Begins the next iteration in another thread, while this one calls hooks and saves."""
        end, is_over = self._batch.step + self._experiments[0].iteration_steps, threading.Event()
        rooms = dict.fromkeys(self._running, Progress().room_for_episodes)

        def train() -> list[_Trained]:
            chunks = []
            while self._batch.step < end and not (is_over.is_set() or self._signals.received):
                chunks.append(self._run_chunk(end, rooms))
                for index, room in rooms.items():
                    rooms[index] = max(room - len(chunks[-1].endings[index].episodes), 0)
            return chunks

        with futures.ThreadPoolExecutor(1) as thread:
            ahead = thread.submit(train)
            try:
                yield
            finally:
                is_over.set()
        for chunk in ahead.result():
            self._take_in(chunk)

    @contextlib.contextmanager
    def _alone(self, index: int, states: Stacked | None = None) -> Iterator[None]:
        """Lends a run its own state."""
        driver = self._drivers[index]
        (states or self._batch.present).lend(index, driver)
        with self._contained(index):
            yield
        driver.hand_over()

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
