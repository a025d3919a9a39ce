"""Runs jobs on a Ray cluster whose nodes share the sweep's folder and the working directory."""

import contextlib
import math
import os
from collections.abc import Collection, Generator, Sequence
from typing import Any

import jax

from agents.errors import InputError
from runners.support import extras, machine
from runners.support.signals import Signals
from runners.sweeps.jobs import Failures, Job, run_job
from runners.sweeps.planner import Needs
from runners.sweeps.pool import Tell, thread_limits

_RETRIES = 10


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
        self.has_gpus = bool(gpus)
        self._needs = {"num_cpus": cpus, "num_gpus": gpus}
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
        offered = max(own["memory"] for own, count in zip(nodes, room, strict=True) if count)
        needed = max(own.in_host_memory(is_on_cpu=not gpus) for own in needs)
        self._needs["memory"] = memory = max(int(min(needed, offered)), 1)
        room = [min(n, own.get("memory", 0) // memory) for own, n in zip(nodes, room, strict=True)]
        self.workers = int(sum(room))
        shares = [own["memory"] / count for own, count in zip(nodes, room, strict=True) if count]
        # Ray does not know a GPU's memory, so this machine's stands for it.
        self.memory = min(*shares, machine.available() * min(gpus or 1, 1))

    def run(self, jobs: Sequence[Job], share: int, tell: Tell) -> Generator[Failures, None, None]:
        """Ray sends a lost worker's job elsewhere, where it resumes from its checkpoints."""
        ray, cores = self._ray, math.ceil(self._needs["num_cpus"])
        task = ray.remote(max_retries=_RETRIES, **self._needs)(_run_there)
        busy: dict[Any, Job] = {
            task.remote(job._replace(claim=None), cores, self.has_gpus): job for job in jobs
        }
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
                        failures |= job.failed(str(error).strip().splitlines()[-1])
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
    if not has_gpu:
        # Ray hides no GPU from a task that asks for none.
        jax.config.update("jax_platforms", "cpu")
    notices: list[str] = []
    return run_job(job, notices.append), notices
