"""Runs jobs in a pool of processes on this machine, each with its own cores and device."""

import concurrent.futures
import contextlib
import multiprocessing
import os
import signal
import threading
from collections.abc import Generator, Sequence
from concurrent.futures import Future, ProcessPoolExecutor
from unittest import mock

import jax

from runners import resources
from runners.sweeps.jobs import Failures, Job, run_job
from runners.sweeps.plan import Plan

_THREAD_COUNTS = ("NPROC", "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")


def thread_limits(cores: int) -> dict[str, str]:
    """The variables by which XLA and the BLAS libraries size their thread pools."""
    return dict.fromkeys(_THREAD_COUNTS, str(cores))


class Pool:
    """`workers` is how many jobs can run at once, and `memory` is what each may take."""

    def __init__(self, plan: Plan, processes: int | None) -> None:
        every = range(os.cpu_count() or 1)
        self._cores = sorted(os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else every)
        self._gpus = len(jax.local_devices()) * (jax.default_backend() == "gpu")
        needs, memory = plan.needs.values(), resources.available() * max(self._gpus, 1)
        workers = len(self._cores) // max(own.processes for own in needs)
        if self._gpus and all(own.program for own in needs):
            workers = self._gpus
        self.workers = processes or max(min(workers, int(memory // max(n.size for n in needs))), 1)
        self.memory = memory / self.workers

    def run(self, jobs: Sequence[Job], share: int) -> Generator[Failures, None, None]:
        """Yields about once a second. Cores are divided by `share`, however few jobs are left."""
        queue = list(reversed(jobs))
        slots = [_Slot(*self._part(index, share)) for index in range(min(share, len(jobs)))]
        busy: dict[Future[Failures], tuple[_Slot, Job]] = {}
        try:
            while queue or busy:
                for slot in slots:
                    if queue and all(slot is not other for other, _ in busy.values()):
                        job = queue.pop()
                        busy[slot.submit(job)] = slot, job
                failures: Failures = {}
                for future in concurrent.futures.wait(busy, 1, "FIRST_COMPLETED").done:
                    slot, job = busy.pop(future)
                    failures |= slot.result(future, job)
                yield failures
        finally:
            for slot, _ in busy.values():
                slot.interrupt()
            for slot in slots:
                slot.close()

    def _part(self, index: int, share: int) -> tuple[list[int], dict[str, str]]:
        count = max(len(self._cores) // share, 1)
        cores = [self._cores[(index * count + i) % len(self._cores)] for i in range(count)]
        variables = thread_limits(count)
        if self._gpus:
            visible = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
            device = index % self._gpus
            variables["CUDA_VISIBLE_DEVICES"] = visible[device] if visible[0] else str(device)
        return cores, variables


class _Slot:
    """One process, which is replaced if it dies, so that a crash costs only its own job."""

    def __init__(self, cores: list[int], variables: dict[str, str]) -> None:
        self._cores, self._variables = cores, variables
        self._executor: ProcessPoolExecutor | None = None

    def submit(self, job: Job) -> Future[Failures]:
        if self._executor is not None:
            return self._executor.submit(run_job, job)
        context, others = multiprocessing.get_context("spawn"), multiprocessing.active_children()
        self._executor = ProcessPoolExecutor(1, context, _settle, (self._cores,))
        # The first job starts the process, whose libraries read these when they are imported.
        with mock.patch.dict(os.environ, self._variables):
            future = self._executor.submit(run_job, job)
        self._processes = [own for own in multiprocessing.active_children() if own not in others]
        return future

    def result(self, future: Future[Failures], job: Job) -> Failures:
        try:
            return future.result()
        except concurrent.futures.BrokenExecutor:
            self.close()
            return job.failed("Its process crashed or was killed, perhaps for lack of memory.")

    def interrupt(self) -> None:
        """A run that is training saves first."""
        for process in self._processes:
            process.terminate()

    def close(self) -> None:
        if self._executor is not None:
            self._executor.shutdown()
        self._executor = None


def _settle(cores: list[int]) -> None:
    with contextlib.suppress(AttributeError):
        os.sched_setaffinity(0, cores)
    # Ctrl-C reaches the whole group, and the sweep passes it on.
    signal.signal(signal.SIGINT, lambda *_: None)
    threading.Thread(target=_end_with_parent, daemon=True).start()


def _end_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)
