"""Keeps vmapped programs in a process, so that later jobs neither trace nor compile them again."""

import copy
import json
from collections.abc import Callable, Collection
from typing import NamedTuple

import jax

from agents.policy import description
from agents.settings import traced
from runners.drivers.compiled import ChunkDriver
from runners.drivers.vmapped import VmappedRuns
from runners.experiment import memory_checks, tracing
from runners.experiment.runner import Runner
from runners.support import machine

_MOST_KEPT = 12


class Signature(NamedTuple):
    """What a kept program takes: this many runs, and the agent's numbers at these paths."""

    num_runs: int
    paths: tuple[str, ...]


class Program(NamedTuple):
    """`runner` is the first that needed it. If it `lends`, others start and evaluate by its own."""

    runner: Runner
    batch: VmappedRuns
    lends: bool


_KEPT: dict[tuple[str | None, Signature], Program] = {}


def identity(runner: Runner, paths: Collection[str] | None = None) -> str | None:
    """Is equal for runs that differ only in the traced numbers at `paths`, by default all.

    It is None for a run that cannot be vmapped.
    """
    if not isinstance(runner.driver, ChunkDriver) or _has_rows_on_host(runner):
        return None
    free = [path for path in traced.numbers(runner.agent) if paths is None or path in paths]
    blank = description.describe(traced.with_numbers(runner.agent, dict.fromkeys(free, 0.0)))
    return json.dumps({**runner.as_experiment().description, "agent": blank})


def obtain(build: Callable[[], Runner], signature: Signature) -> tuple[Runner, VmappedRuns]:
    """Returns a new runner, which the caller closes, and the batch that trains it."""
    with tracing.skipped():
        runner = build()
    key = identity(runner, signature.paths), signature
    if key not in _KEPT:
        _keep(key, build(), signature)
    program = _KEPT[key]
    if program.lends:
        runner.driver, runner.evaluation = (
            copy.copy(program.runner.driver),
            program.runner.evaluation,
        )
        runner.driver.loop = runner.driver.loop.with_agent(runner.agent)
    return runner, program.batch


def forget() -> None:
    while _KEPT:
        _, program = _KEPT.popitem()
        program.runner.close()
    jax.clear_caches()


def _keep(key: tuple[str | None, Signature], runner: Runner, signature: Signature) -> None:
    if len(_KEPT) >= _MOST_KEPT:
        forget()
    assert isinstance(runner.driver, ChunkDriver)
    batch = VmappedRuns([runner.driver] * signature.num_runs, signature.paths)
    _KEPT[key] = Program(runner, batch, lends=not batch.acting_reads_numbers())


def _has_rows_on_host(runner: Runner) -> bool:
    """Traces the loop only where it may have any."""
    may_have = runner.replay_on_host or not machine.shares_memory()
    return bool(may_have and memory_checks.size_on_host(runner.driver.loop))
