"""The one trainer. It takes a batch of runs through their iterations; a single run is one too."""

import contextlib
import contextvars
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent import futures

from runners.core import error_flags
from runners.drivers.batches import Alone, RunBatch
from runners.drivers.endings import ChunkResult, Endings
from runners.environments.spec import Episode
from runners.experiment import across_hosts, opening
from runners.experiment.across_hosts import InStep
from runners.experiment.display import Display
from runners.experiment.experiment import Experiment
from runners.experiment.nans import debugging
from runners.experiment.open_run import OpenRun
from runners.experiment.progress import Progress
from runners.run_spec import code
from runners.storage import failures, folder
from runners.support import hosts, nan_switch, output
from runners.support.errors import Aborted, failing_on_exit, interruption
from runners.support.signals import Signalled, Signals
from runners.support.stopwatch import Stopwatch
from runners.support.time_limit import TimeLimit

OnFailure = Callable[[int, BaseException], object]
_Chunk = tuple[list[ChunkResult], float]  # What it gave each run, and its seconds.
# However short its time limit, a run trains for this long after compiling, or ends an iteration.
_LEAST_SECONDS = 1


def train(
    experiments: Sequence[Experiment],
    batch: RunBatch | None = None,
    on_failure: OnFailure | None = None,
    before_opening: Callable[[], None] = lambda: None,
) -> None:
    """Trains runs from where their folders have them. Several need the `batch` that vmaps them.

    With `on_failure`, which gets a run's position and its error, the other runs go on.
    """
    first = experiments[0]
    with output.forgiving(), failing_on_exit(), first.own_gin_config(), nan_switch.turned_off():
        if first.hosts.count == 1:
            _Trainer(experiments, batch or Alone(first.driver), on_failure).run(before_opening)
            return
        # A signal must not take one process out of a start or a restore. A hook's runs are its own.
        with (signals := Signals()).deferred(), hosts.for_new_runs(hosts.ALONE):
            across_hosts.check(first)
            if first.hosts.index:
                across_hosts.follow(first, signals)
            else:
                _Trainer(experiments, InStep(first), on_failure).run(before_opening)


class _Trainer:
    """A run joins when the clock reaches its checkpoint, and leaves when it finishes or fails.

    Its place in the batch stays, so the program, and with it the rounding, is the same throughout.
    """

    def __init__(
        self, experiments: Sequence[Experiment], batch: RunBatch, on_failure: OnFailure | None
    ) -> None:
        self._experiments, self._batch, self._on_failure = experiments, batch, on_failure
        self._signals, self._time_limit = Signals(), TimeLimit(experiments[0].deadline)
        self._runs: dict[int, OpenRun] = {}  # By position, without those that have failed.
        self._waiting: dict[int, OpenRun] = {}
        self._running: dict[int, OpenRun] = {}

    def run(self, before_opening: Callable[[], None]) -> None:
        with contextlib.ExitStack() as opened:
            checkout = code.checkout()
            for index, experiment in enumerate(self._experiments):
                with self._contained(index), _recording_a_diverged_start(experiment):
                    before_opening()
                    if run := opened.enter_context(
                        opening.opened(experiment, checkout, len(self._batch))
                    ):
                        self._runs[index] = run
            if not (runs := list(self._runs.values())):
                return
            opened.enter_context(self._signals.deferred())
            for run in runs:
                opened.callback(run.logs.close)
                opened.callback(run.fail)
            steps = min(run.step for run in runs), max(run.last_step for run in runs)
            self._display = opened.enter_context(Display(*steps, runs[0].unit))
            try:
                was_stopped = self._iterate_until_stopped()
            except (Exception, SystemExit) as error:
                for run in (*self._running.values(), *self._waiting.values()):
                    self._fail(run, error)
                raise
        if was_stopped or self._signals.received:
            raise interruption(self._signals.received, self._batch.step)
        for run in self._runs.values():
            print(f"{run.reason_to_stop()} The run is in {run.experiment.folder}", flush=True)

    def _iterate_until_stopped(self) -> bool:
        try:
            self._iterate()
        except Signalled:
            self._stop()
            return True
        return False

    def _raise_if_stopping(self) -> None:
        with self._experiments[0].hosts.asking("signal") as of_others:
            pass
        self._signals.received = next(filter(None, [self._signals.received, *of_others]), None)
        self._signals.raise_if_received()
        if self._time_limit.is_over:
            print("Runner.max_wall_seconds have passed: saving, then stopping.", file=sys.stderr)
            raise Signalled

    def _iterate(self) -> None:
        self._batch.expect_iterations_of(self._experiments[0].iteration_steps)
        for index, run in list(self._runs.items()):
            with self._contained(index):
                failures.clear(run.claim, run.progress.iteration)
                run.begin()
                if run.reason_to_stop():
                    run.end("finished")
                else:
                    self._waiting[index] = run
        if self._waiting:
            self._display.phase("compiling")
        while self._waiting or self._running:
            self._join()
            self._train()
            self._finish_iterations()

    def _stop(self) -> None:
        for index, run in list(self._running.items()):
            with self._with_own_state(index):
                run.pause()
                run.end("stopped")
        for index, run in self._waiting.items():
            with self._contained(index):
                run.end("stopped")

    def _join(self) -> None:
        steps = {index: run.step for index, run in self._waiting.items()}
        clock = self._batch.step if self._running else min(steps.values())
        for index in [index for index, step in steps.items() if step == clock]:
            self._running[index] = run = self._waiting.pop(index)
            self._batch.load(index, run.driver)

    def _train(self) -> None:
        """Goes on until an iteration ends, or until another run can join."""
        ends = [run.iteration_end for run in self._running.values()]
        end = min([*ends, *(run.step for run in self._waiting.values())])
        while self._running and self._batch.step < end:
            self._raise_if_stopping()
            rooms = {index: run.progress.room_for_episodes for index, run in self._running.items()}
            self._take_in(self._run_chunk(end, rooms))
            if run := next(iter(self._running.values()), None):
                metrics, updates = self._batch.metrics()
                is_warm = bool(run.progress.updates or updates)
                self._display.update(
                    self._batch.step, {**metrics, "return": run.latest_return}, is_warm
                )

    def _run_chunk(self, end: int, rooms: dict[int, int]) -> _Chunk:
        batch, stopwatch = self._batch, Stopwatch()
        outcomes = batch.run(end - batch.step, [rooms.get(index) for index in range(len(batch))])
        return outcomes, stopwatch.seconds

    def _take_in(self, chunk: _Chunk) -> None:
        outcomes, seconds = chunk
        for index, run in list(self._running.items()):
            if isinstance(outcome := outcomes[index], BaseException):
                # The hooks of a run that fails may want its state.
                with self._with_own_state(index):
                    raise outcome
            else:
                with self._contained(index):
                    run.claim.check()
                    run.take_in(outcome, seconds)
                    self._time_limit.note_progress(_LEAST_SECONDS)

    def _finish_iterations(self) -> None:
        self._display.evaluating()
        evaluated = self._evaluate(
            [i for i, r in self._running.items() if r.iteration_end <= self._batch.step]
        )
        if not (due := {index: self._running[index] for index in evaluated}):
            return
        goes_on = any(not run.is_in_last_iteration for run in due.values())
        are_in_step = len(due) == len(self._running) and not self._waiting
        ahead: list[_Chunk] = []
        with (
            self._batch.iteration_ended(list(due), goes_on and are_in_step) as can_train_ahead,
            self._training_ahead(ahead) if can_train_ahead else contextlib.nullcontext(),
        ):
            for index, run in due.items():
                with self._with_own_state(index):
                    run.finish_iteration(evaluated[index], self._display.iteration)
                    self._time_limit.note_progress()
                    failures.clear(run.claim, run.progress.iteration)
                    if run.reason_to_stop():
                        del self._running[index]
                        run.end("finished")
        for chunk in ahead:
            self._take_in(chunk)

    def _evaluate(self, due: list[int]) -> dict[int, list[Episode]]:
        """Leaves out the runs that fail. A batch evaluates as one, unless that is on the host."""
        evaluation, evaluated = self._experiments[0].evaluation, {}
        seeds = {index: self._running[index].evaluation_seed for index in due}
        played: dict[int, list[Episode] | BaseException] = {}
        if evaluation and due and (acting := self._batch.acting(evaluation.driver, seeds)):
            with contextlib.ExitStack() as timings:
                for index in due:
                    timings.enter_context(self._running[index].timing("evaluation"))
                played = evaluation.play(acting, due, self._raise_if_stopping)
        for index in due:
            run = self._running[index]

            def between_chunks(run: OpenRun = run) -> None:
                run.claim.check()
                self._raise_if_stopping()

            with self._with_own_state(index):
                params, own = run.driver.params, run.experiment.evaluation
                error_flags.check_params(params, run.step)
                if own and index not in played:
                    with run.timing("evaluation"):
                        played[index] = own.run(params, seeds[index], between_chunks)
                if isinstance(episodes := played.get(index, []), BaseException):
                    raise episodes
                evaluated[index] = episodes
        return evaluated

    @contextlib.contextmanager
    def _training_ahead(self, chunks: list[_Chunk]) -> Iterator[None]:
        """Begins the next iteration in another thread, while this one calls hooks and saves."""
        end, is_over = self._batch.step + self._experiments[0].iteration_steps, threading.Event()
        rooms = dict.fromkeys(self._running, Progress().room_for_episodes)

        def train() -> None:
            while self._batch.step < end and not (is_over.is_set() or self._signals.received):
                chunks.append(self._run_chunk(end, rooms))
                for index, outcome in enumerate(chunks[-1][0]):
                    if index in rooms and isinstance(outcome, Endings):
                        rooms[index] = max(rooms[index] - len(outcome.episodes), 0)

        with futures.ThreadPoolExecutor(1) as thread:
            ahead = thread.submit(contextvars.copy_context().run, train)
            try:
                yield
            finally:
                is_over.set()
        ahead.result()

    @contextlib.contextmanager
    def _with_own_state(self, index: int) -> Iterator[None]:
        with self._batch.lent(index, self._runs[index].driver), self._contained(index):
            yield

    @contextlib.contextmanager
    def _contained(self, index: int) -> Iterator[None]:
        """Surrounds the work of one run, whose failure need not be that of the others."""
        with self._experiments[index].own_gin_config():
            try:
                yield
            except BaseException as error:
                if self._on_failure is None or isinstance(error, Signalled | Aborted):
                    raise
                self._running.pop(index, None)
                if run := self._runs.pop(index, None):
                    self._fail(run, error)
                self._on_failure(index, error)

    def _fail(self, run: OpenRun, error: BaseException) -> None:
        failures.record(run.claim, error, run.progress.iteration)
        run.fail()
        debugging.explain(error, run.experiment, run, self._signals.raise_if_received)


@contextlib.contextmanager
def _recording_a_diverged_start(experiment: Experiment) -> Iterator[None]:
    """Such a run never opens, so it has let go of its folder."""
    try:
        yield
    except error_flags.Diverged as error:
        with folder.claim(experiment.folder) as claim:
            failures.record(claim, error, 0)
        debugging.explain(error, experiment, None, lambda: None)
        raise
