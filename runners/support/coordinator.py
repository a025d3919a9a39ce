"""Joins the processes of one run through `jax.distributed`, and parts them again."""

import atexit
import contextlib
import functools
import os
import socket
import sys
import threading
from collections.abc import Iterator
from concurrent import futures
from typing import Any, NamedTuple
from urllib import parse

import jax
from absl import flags
from jax._src import clusters, distributed, xla_bridge
from jaxlib import _jax

from agents.errors import InputError, shorten
from runners.support import command, hosts
from runners.support.process_settings import tune_process

# A process that is silent for this long counts as dead, and JAX then ends all the others.
SILENT_SECONDS = 20
_BY_HAND = "--coordinator=HOST:PORT, --num_processes and --process_id"


class Place(NamedTuple):
    """Where a process stands, in the terms of `jax.distributed.initialize`."""

    coordinator_address: str
    num_processes: int
    process_id: int
    local_device_ids: Any = None


def define_flags() -> None:
    own: dict[str, Any] = {"module_name": sys.argv[0]}
    flags.DEFINE_bool("distributed", False, "Join the processes of Slurm, MPI or a TPU pod.", **own)
    flags.DEFINE_string("coordinator", None, "To join by hand: HOST:PORT of process 0.", **own)
    flags.DEFINE_integer("num_processes", None, "How many join by hand.", lower_bound=1, **own)
    flags.DEFINE_integer("process_id", None, "This one's number, from 0.", lower_bound=0, **own)
    flags.DEFINE_integer("join_seconds", 120, "The wait for all. Default: 120.", 1, 86_400, **own)


@contextlib.contextmanager
def joined(
    distributed: bool,
    coordinator: str | None,
    num_processes: int | None,
    process_id: int | None,
    join_seconds: int,
) -> Iterator[None]:
    """The run that is built in the block spans the processes that these flags describe, if any."""
    if not distributed and (coordinator, num_processes, process_id) == (None, None, None):
        yield
        return
    place = find_place(distributed, coordinator, num_processes, process_id, join_seconds)
    group = join(place, join_seconds)
    try:
        with group.together():
            yield
    finally:
        if not group.is_in_step:
            _exit_without_the_others(sys.exception())


def find_place(
    detects: bool, address: str | None, count: int | None, index: int | None, seconds: int
) -> Place:
    """What is given outranks what the cluster says."""
    devices = None
    if detects:
        detect = clusters.ClusterEnv.auto_detect_unset_distributed_params
        address, count, index, devices = detect(address, count, index, None, None, seconds)
    if address is None or count is None or index is None:
        found = "--distributed found no job of Slurm, Open MPI or a TPU pod. " if detects else ""
        raise InputError(f"{found}To join processes by hand, give all of {_BY_HAND}.")
    if index >= count:
        raise InputError(f"--process_id={index} must be below --num_processes={count}.")
    return Place(address, count, index, devices)


def join(place: Place, seconds: int) -> hosts.Hosts:
    address, count, index, _ = place
    host, own_address = _reach(address, listens=index == 0)
    tune_process()
    # That service would keep SIGTERM from Python. A proxy has no part in a cluster's own traffic.
    jax.config.update("jax_enable_preemption_service", False)
    jax.config.update("jax_check_proxy_envs", False)
    os.environ["no_grpc_proxy"] = host  # noqa: SIM112
    done = futures.Future[None]()

    def initialize() -> None:
        try:
            jax.distributed.initialize(
                *place,
                cluster_detection_method="deactivate",
                coordinator_bind_address=address,
                heartbeat_timeout_seconds=SILENT_SECONDS,
                initialization_timeout=seconds + SILENT_SECONDS,
            )
            if jax.config.values["jax_cpu_collectives_implementation"] == "gloo":
                _connect_cpus_through(own_address)
            done.set_result(None)
        except Exception as error:
            done.set_exception(error)

    # JAX's own wait is deaf to Ctrl-C, and ends in a crash.
    threading.Thread(target=initialize, daemon=True).start()
    try:
        try:
            done.result(seconds)
        except TimeoutError:
            raise InputError(
                f"The coordinator at {address} has not heard from all {count} processes within "
                f"--join_seconds={seconds}, or does not answer. Start each process with its own "
                "--process_id, and give an address of process 0 that all can reach."
            ) from None
    except BaseException as error:
        _exit_without_the_others(error)
        raise
    return hosts.Hosts(index, count, distributed.global_state.client)


def _connect_cpus_through(own_address: str) -> None:
    """By itself, Gloo listens wherever the machine's name leads, which may be another network.

    Its thread inherits the caller's policy. If it may push aside the thread that has woken it, it
    spins on that one's lock, and a small update takes six times as long.
    """
    with contextlib.suppress(AttributeError, OSError):
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    store: Any = distributed.global_state.client
    collectives = _jax.make_gloo_tcp_collectives(store, hostname=own_address)
    create = functools.partial(xla_bridge.make_cpu_client, collectives)
    xla_bridge.register_backend_factory("cpu", create, priority=0, fail_quietly=False)


def _reach(address: str, listens: bool) -> tuple[str, str]:
    """Returns the coordinator's host, and this machine's address on the way there."""
    try:
        parts = parse.urlsplit(f"//{address}")
        if not (parts.hostname and parts.port and parts.netloc == address):
            raise ValueError("it must be HOST:PORT")
        family, *_, target = socket.getaddrinfo(parts.hostname, parts.port)[0]
        if listens:
            socket.create_server(target, family=family).close()
        # This only looks up the route, and sends nothing.
        with socket.socket(family, socket.SOCK_DGRAM) as probe:
            probe.connect(target)
            return parts.hostname, probe.getsockname()[0]
    except (OSError, ValueError) as error:
        raise InputError(
            f"Cannot use {shorten(address)} as the coordinator: {error}. Give --coordinator an "
            "address of process 0's machine, and a port that is free there."
        ) from None


def _exit_without_the_others(error: BaseException | None) -> None:
    """JAX's own handler, which this one precedes, would wait for them and then crash."""

    def exit_now() -> None:
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(OSError, ValueError):
                stream.flush()
        os._exit(command.exit_status(error))

    atexit.register(exit_now)
