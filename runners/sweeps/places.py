"""Where jobs run: in a pool of processes on this machine, in this process, or on a Ray cluster."""

import contextlib
import functools
import math
import os
import signal
import sys
import tempfile
from collections.abc import Callable, Collection, Generator, Sequence
from multiprocessing import connection
from typing import Any

import jax
from absl import flags

from agents.errors import InputError
from agents.settings import Count, NonNegative, Positive, normalise
from runners.experiment.memory_checks import format_size
from runners.support import extras, machine, program_cache, watchdog
from runners.support.children import Answer, Child
from runners.support.signals import Signals
from runners.sweeps.jobs import Failures, Job, Signature, forget_programs, run_job
from runners.sweeps.needs import PROCESS_BYTES, Needs
from runners.sweeps.planner import Planner

Tell = Callable[[Job, str], object]  # Gets a job's notice.

_POLL_SECONDS = 0.1
_CUDA_CONTEXT_BYTES = 400_000_000
# Processes take turns on a GPU, so more of them only wait.
_MOST_PROCESSES_ON_A_GPU = 8
# This process keeps pipes to each of its children, and some files of its own.
_FILES_OF_A_CHILD, _OWN_FILES = 7, 64
_KILLED = -9  # The exit code after SIGKILL.
_RETRIES = 10


def thread_limits(cores: int) -> dict[str, str]:
    return dict.fromkeys(machine.THREAD_COUNTS, str(cores))


class Pool:
    """`workers` is how many jobs can run at once, and `memory` is what each may take.

    Runs on the host make as few as `batches_at_once` batches, since one can fill a GPU.
    """

    def __init__(self, needs: Collection[Needs], processes: int | None) -> None:
        self._usable_cores = machine.usable_cores()
        self._gpus = len(jax.local_devices()) if jax.default_backend() == "gpu" else 0
        devices = max(self._gpus, 1)
        workers = self._usable_cores // max(own.processes for own in needs)
        if self._gpus and all(own.is_vmapped and not own.is_on_host for own in needs):
            workers = self._gpus
        elif self._gpus:
            workers = min(workers, _MOST_PROCESSES_ON_A_GPU * self._gpus)
        on_host = max(own.in_host_memory(machine.shares_memory()) for own in needs)
        context = _CUDA_CONTEXT_BYTES if self._gpus else PROCESS_BYTES
        on_device, free = (
            max(own.on_device for own in needs) + context,
            machine.free_device_memory(),
        )
        if self._gpus and free < on_device <= machine.available():
            raise InputError(
                f"A run takes {format_size(on_device)} of the GPU, but this process holds "
                f"{format_size(machine.held_on_device())} of it, and leaves {format_size(free)}. "
                "Start from a new process, or set XLA_PYTHON_CLIENT_PREALLOCATE=false before this "
                "one first uses JAX."
            )
        fit_devices = devices * (free // on_device) if self._gpus else math.inf
        fit_host = machine.free_host_memory() / on_host
        fit_files = (machine.open_file_limit() - _OWN_FILES) / _FILES_OF_A_CHILD
        self.workers = processes or max(int(min(workers, fit_devices, fit_host, fit_files)), 1)
        self.memory = free * devices / self.workers - context
        self.has_gpus, self._slots = bool(self._gpus), list[_Slot]()
        self.batches_at_once = processes or self._gpus or self.workers

    def run(self, jobs: Sequence[Job], share: int, tell: Tell) -> Generator[Failures, None, None]:
        """Yields ten times a second. Cores are divided by `share`, however few jobs are left.

        Closing the generator lets the runs save. Any other way out of it does not wait for that.
        Once all jobs are done, the processes wait for those of a later call, with the same `share`.
        """
        queue = list(jobs)
        if not self._slots:
            self._locks = tempfile.TemporaryDirectory(prefix="levodopa-")
            self._slots = [_Slot(self._variables(i, share), self._locks.name) for i in range(share)]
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
            if slots:
                closing.enter_context(self._locks)
            for child in filter(None, (slot.child for slot in slots)):
                closing.callback(child.close)
                child.hang_up()

    def _match(self, idle: Sequence["_Slot"], queue: Sequence[Job]) -> tuple["_Slot", Job]:
        """Prefers a job whose program an idle process has kept, and then one that none has."""
        if queue[0].signature is None:
            return idle[0], queue[0]
        for slot in idle:
            if job := next((job for job in queue if job.signature in slot.programs), None):
                return slot, job
        kept = {program for slot in self._slots for program in slot.programs}
        return idle[0], min(queue, key=lambda job: job.signature in kept)

    def _variables(self, index: int, share: int) -> dict[str, str]:
        """No process is tied to a core, so one that compiles can use those of the waiting ones."""
        variables = thread_limits(max(self._usable_cores // share, 1))
        if self._gpus:
            visible = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
            device = index % self._gpus
            variables["CUDA_VISIBLE_DEVICES"] = visible[device] if visible[0] else str(device)
            variables["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
        return variables


class _Slot:
    """One process, which is replaced if it dies, so that a crash costs only its own job."""

    def __init__(self, variables: dict[str, str], locks: str) -> None:
        self._variables, self._locks = variables, locks
        self.child: Child | None = None
        self.programs: set[Signature] = set()
        self._notices, self._their_notices = connection.Pipe(duplex=False)

    def submit(self, job: Job) -> Child:
        if self.child is not None and not self.child.process.is_alive():
            self._close()
        if self.child is None:
            setup = functools.partial(_settle, self._locks, self._their_notices)
            self.child = Child(setup, self._variables)
        self.child.send(job)
        if job.signature:
            self.programs.add(job.signature)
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
            return job.failed_together("Its process was killed, perhaps for lack of memory.")
        return job.failed_together(f"Its process crashed or was ended, with exit code {status}.")

    def _close(self) -> int | None:
        assert self.child is not None
        child, self.child, self.programs = self.child, None, set()
        child.close()
        return child.process.exitcode


def _settle(locks: str, notices: connection.Connection, closing: contextlib.ExitStack) -> Answer:
    program_cache.take_turns(locks)
    # These may reach the whole group, and the sweep passes them on.
    for number in (signal.SIGINT, *watchdog.OUT_OF_TIME):
        signal.signal(number, lambda *_: None)
    Signals.second_aborts = False
    return functools.partial(run_job, tell=notices.send)


class ThisProcess:
    """Has the members of a `Pool`. A TPU serves one process, and this one has opened it."""

    workers, batches_at_once, has_gpus = 1, 1, True  # Like a GPU, it is filled by large batches.

    def __init__(self, processes: int | None) -> None:
        if (processes or 1) > 1:
            raise InputError(
                f"--processes={processes}, but a {jax.default_backend().upper()} serves only one "
                "process. Leave it out, or set JAX_PLATFORMS=cpu."
            )
        self.memory = machine.available() - machine.held_on_device()

    def run(self, jobs: Sequence[Job], share: int, tell: Tell) -> Generator[Failures, None, None]:
        """Yields after each job."""
        for job in jobs:
            notices: list[str] = []
            failures = run_job(job, notices.append)
            for message in notices:
                tell(job, message)
            yield failures

    def close(self) -> None:
        forget_programs()


class Cluster:
    """Has the members of a `Pool`. Each job takes `cpus` and `gpus`."""

    def __init__(
        self,
        needs: Collection[Needs],
        address: str,
        cpus: float,
        gpus: float,
        closing: contextlib.ExitStack,
    ) -> None:
        os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
        os.environ.setdefault("RAY_USAGE_STATS_REPORT_URL", "off")
        # Under `uv run`, Ray would upload the working directory.
        os.environ.setdefault("RAY_ENABLE_UV_RUN_RUNTIME_ENV", "0")
        self._ray = ray = extras.require("ray", "ray", "--ray_address")
        if gpus > 1 and gpus % 1:
            raise InputError(f"--ray_gpus={gpus:g} must be a whole number, or less than 1.")
        if (os.environ.get("RAY_ADDRESS") if address == "auto" else address) == "local":
            raise InputError(
                "--ray_address joins a running cluster. For one machine, leave it out."
            )
        if not ray.is_initialized():
            # Otherwise the next sweep would stay on this cluster, whatever its address.
            closing.callback(ray.shutdown)
        try:
            ray.init(address=address, logging_level="ERROR", ignore_reinit_error=True)
        except (ConnectionError, ValueError) as error:
            raise InputError(f"No Ray cluster answers at {address}: {error}") from None
        self.has_gpus, self._needs = bool(gpus), needs
        self._resources = {"num_cpus": cpus, "num_gpus": gpus}
        wanted = {name: amount for name, amount in (("CPU", cpus), ("GPU", gpus)) if amount}
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        room = [
            min(int(own.get(name, 0) / n + 1e-9) for name, n in wanted.items()) for own in nodes
        ]
        if not any(room):
            raise InputError(
                f"No node of the cluster has {cpus:g} CPUs and {gpus:g} GPUs. Lower --ray_cpus or "
                "--ray_gpus, or add a node."
            )
        # Ray would wait for ever with a job that asks for more than any node offers.
        self._offered = max(own["memory"] for own, n in zip(nodes, room, strict=True) if n)
        memory = self._memory_for(1)
        room = [min(n, own.get("memory", 0) // memory) for own, n in zip(nodes, room, strict=True)]
        self.workers = self.batches_at_once = int(sum(room))
        shares = [own["memory"] / count for own, count in zip(nodes, room, strict=True) if count]
        # Ray does not know a GPU's memory, so this machine's stands for it.
        self.memory = min(min(shares) - PROCESS_BYTES, machine.available() * min(gpus or 1, 1))

    def close(self) -> None:
        """Ray keeps its own workers."""

    def _memory_for(self, num_runs: int) -> int:
        needed = max(own.in_host_memory(not self.has_gpus, num_runs) for own in self._needs)
        return int(min(needed, self._offered))

    def run(self, jobs: Sequence[Job], share: int, tell: Tell) -> Generator[Failures, None, None]:
        """Ray sends a lost worker's job elsewhere, where it resumes from its checkpoints."""
        ray, cores = self._ray, math.ceil(self._resources["num_cpus"])
        task = ray.remote(max_retries=_RETRIES, **self._resources)(_run_there)
        busy: dict[Any, Job] = {}
        for job in jobs:
            sized = task.options(memory=self._memory_for(len(job.runs)))
            busy[sized.remote(job._replace(claim=None), cores, self.has_gpus)] = job
        try:
            while busy:
                failures: Failures = {}
                for done in ray.wait(list(busy), timeout=1)[0]:
                    job = busy.pop(done)
                    try:
                        failed, notices = ray.get(done)
                        failures |= failed
                        for message in notices:
                            tell(job, message)
                    except ray.exceptions.RayError as error:
                        failures |= job.failed_together(str(error).strip().splitlines()[-1])
                yield failures
        except GeneratorExit:
            for reference in busy:
                ray.cancel(reference)
            ray.wait(list(busy), num_returns=len(busy))
            busy.clear()
            raise
        finally:
            for reference in busy:
                ray.cancel(reference, force=True)


def _run_there(job: Job, cores: int, has_gpu: bool) -> tuple[Failures, list[str]]:
    os.environ.update(thread_limits(cores), XLA_PYTHON_CLIENT_PREALLOCATE="false")
    Signals.second_aborts = False
    machine.open_file_limit()
    if not has_gpu:
        # Ray hides no GPU from a task that asks for none.
        jax.config.update("jax_platforms", "cpu")
    notices: list[str] = []
    return run_job(job, notices.append), notices


Place = Pool | ThisProcess | Cluster


class Placement:
    def __init__(
        self, processes: int | None, ray_address: str | None, ray_cpus: float, ray_gpus: float
    ) -> None:
        # This process only checks the runs, and several others may share a GPU.
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
        self._processes = normalise("--processes", Count | None, processes)
        self._address, self._cpus = ray_address, normalise("--ray_cpus", Positive, ray_cpus)
        self._gpus = normalise("--ray_gpus", NonNegative, ray_gpus)

    def open(self, planner: Planner, closing: contextlib.ExitStack) -> Place:
        if self._address:
            return Cluster(planner.needs, self._address, self._cpus, self._gpus, closing)
        can_be_shared = jax.default_backend() in ("cpu", "gpu")
        place = (
            Pool(planner.needs, self._processes) if can_be_shared else ThisProcess(self._processes)
        )
        closing.callback(place.close)
        return place


def define_flags() -> None:
    own: dict[str, Any] = {"module_name": sys.argv[0]}
    processes = "Jobs at a time. Default: as cores and memory allow."
    flags.DEFINE_integer("processes", None, processes, **own)
    edited = "Go on although your own modules have changed."
    flags.DEFINE_bool("allow_code_change", False, edited, **own)
    flags.DEFINE_string("ray_address", None, "A running Ray cluster to send the runs to.", **own)
    flags.DEFINE_float("ray_cpus", 1, "CPUs for each run or batch there. Default: 1.", **own)
    flags.DEFINE_float("ray_gpus", 0, "GPUs for each; may be a fraction. Default: 0.", **own)
