"""Runs jobs in a pool of processes on this machine, each with its own cores and device."""

import contextlib
import functools
import os
import signal
from collections.abc import Callable, Collection, Generator, Iterator, Sequence
from multiprocessing import connection

import jax

from runners.support import machine
from runners.support.children import Answer, Child
from runners.support.signals import Signals
from runners.sweeps.jobs import Failures, Job, run_job
from runners.sweeps.planner import Needs

Tell = Callable[[Job, str], object]  # Gets a job's notice.

_POLL_SECONDS = 0.1
_CUDA_CONTEXT_BYTES = 400_000_000
# Processes take turns on a GPU, so more of them only wait.
_MOST_PROCESSES_ON_A_GPU = 8
_KILLED = -9  # The exit code after SIGKILL.


def thread_limits(cores: int) -> dict[str, str]:
    return dict.fromkeys(machine.THREAD_COUNTS, str(cores))


class Pool:
    """`workers` is how many jobs can run at once, and `memory` is what each may take."""

    def __init__(self, needs: Collection[Needs], processes: int | None) -> None:
        self._cores = machine.cores()
        self._usable_cores = max(int(min(len(self._cores), machine.core_limit())), 1)
        self._gpus = len(jax.local_devices()) if jax.default_backend() == "gpu" else 0
        devices = max(self._gpus, 1)
        workers = self._usable_cores // max(own.processes for own in needs)
        if self._gpus and all(own.is_vmapped for own in needs):
            workers = self._gpus
        elif self._gpus:
            workers = min(workers, _MOST_PROCESSES_ON_A_GPU * self._gpus)
        on_host = max(own.in_host_memory(machine.shares_memory()) for own in needs)
        context = _CUDA_CONTEXT_BYTES if self._gpus else 0
        on_device = max(own.size + own.temporaries for own in needs) + context
        fit_devices = devices * (machine.available() // on_device)
        fit_host = machine.host_memory() // max(on_host, 1)
        self.workers = processes or max(int(min(workers, fit_devices, fit_host)), 1)
        self.memory = machine.available() * devices / self.workers - context
        self.has_gpus, self._slots = bool(self._gpus), list[_Slot]()

    def run(self, jobs: Sequence[Job], share: int, tell: Tell) -> Generator[Failures, None, None]:
        """Yields ten times a second. Cores are divided by `share`, however few jobs are left.

        Closing the generator lets the runs save. Any other way out of it does not wait for that.
        Once all jobs are done, the processes wait for those of a later call, with the same `share`.
        """
        queue = list(jobs)
        self._slots = self._slots or [_Slot(*self._part(index, share)) for index in range(share)]
        busy: dict[Child, tuple[_Slot, Job]] = {}
        try:
            while queue or busy:
                while queue and (idle := [own for own in self._slots if own.child not in busy]):
                    slot, job = self._match(idle, queue)
                    queue.remove(job)
                    busy[slot.submit(job)] = slot, job
                connection.wait([child.pipe for child in busy], _POLL_SECONDS)
                failures: Failures = {}
                ready = [child for child in busy if child.is_ready()]
                for slot, job in busy.values():
                    slot.pass_on_notices(job, tell)
                for child in ready:
                    slot, job = busy.pop(child)
                    failures |= slot.result(job)
                yield failures
        except GeneratorExit:
            for child in busy:
                child.process.terminate()
            for child, (slot, job) in busy.items():
                while not child.is_ready(_POLL_SECONDS) and (not job.claim or job.claim.is_held()):
                    slot.pass_on_notices(job, tell)
            raise
        finally:
            if queue or busy:
                self.close()

    def close(self) -> None:
        slots, self._slots = self._slots, []
        with contextlib.ExitStack() as closing:
            for child in filter(None, (slot.child for slot in slots)):
                closing.callback(child.close)
                child.hang_up()

    def _match(self, idle: Sequence["_Slot"], queue: Sequence[Job]) -> tuple["_Slot", Job]:
        """Prefers a job whose program an idle process has kept, and then one that none has."""
        if queue[0].program is None:
            return idle[0], queue[0]
        for slot in idle:
            if job := next((job for job in queue if job.program in slot.programs), None):
                return slot, job
        kept = {program for slot in self._slots for program in slot.programs}
        return idle[0], min(queue, key=lambda job: job.program in kept)

    def _part(self, index: int, share: int) -> tuple[list[int], dict[str, str]]:
        count = max(len(self._cores) // share, 1)
        cores = [self._cores[(index * count + i) % len(self._cores)] for i in range(count)]
        # A quota limits the time on the cores, and not which of them are used.
        variables = thread_limits(max(self._usable_cores // share, 1))
        if self._gpus:
            visible = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
            device = index % self._gpus
            variables["CUDA_VISIBLE_DEVICES"] = visible[device] if visible[0] else str(device)
        return cores, variables


class _Slot:
    """One process, which is replaced if it dies, so that a crash costs only its own job."""

    def __init__(self, cores: list[int], variables: dict[str, str]) -> None:
        self._cores, self._variables = cores, variables
        self.child: Child | None = None
        self.programs: set[str] = set()
        self._notices, self._their_notices = connection.Pipe(duplex=False)

    def submit(self, job: Job) -> Child:
        if self.child is not None and not self.child.process.is_alive():
            self._close()
        if self.child is None:
            # The process's libraries read these when they are imported.
            with _environment_with(self._variables):
                self.child = Child(functools.partial(_settle, self._cores, self._their_notices))
        self.child.send(job)
        if job.program:
            self.programs.add(job.program)
        return self.child

    def pass_on_notices(self, job: Job, tell: Tell) -> None:
        while self._notices.poll():
            tell(job, self._notices.recv())

    def result(self, job: Job) -> Failures:
        assert self.child is not None
        try:
            return self.child.receive()
        except EOFError:
            status = self._close()
        if status == _KILLED:
            return job.failed("Its process was killed, perhaps for lack of memory.")
        return job.failed(f"Its process crashed or was ended, with exit code {status}.")

    def _close(self) -> int | None:
        assert self.child is not None
        child, self.child, self.programs = self.child, None, set()
        child.close()
        return child.process.exitcode


@contextlib.contextmanager
def _environment_with(variables: dict[str, str]) -> Iterator[None]:
    before = dict(os.environ)
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            del os.environ[name]
        os.environ.update(before)


def _settle(
    cores: list[int], notices: connection.Connection, closing: contextlib.ExitStack
) -> Answer:
    with contextlib.suppress(AttributeError):
        os.sched_setaffinity(0, cores)
    # Ctrl-C reaches the whole group, and the sweep passes it on.
    signal.signal(signal.SIGINT, lambda *_: None)
    Signals.second_aborts = False
    return functools.partial(run_job, tell=notices.send)
