"""Keeps vmapped programs in a process, so that later jobs neither trace nor compile them again."""

import dataclasses
import hashlib
import json
from collections.abc import Callable
from typing import NamedTuple

import jax

from agents.policy import description
from agents.settings import traced
from runners.drivers.batches import VmappedRuns
from runners.drivers.compiled import ChunkDriver
from runners.experiment import memory_checks
from runners.experiment.experiment import Experiment
from runners.support import machine

_MOST_KEPT = 12


class Signature(NamedTuple):
    """What a kept program takes: this many runs, and the agent's numbers at these paths."""

    num_runs: int
    paths: tuple[str, ...]


class Program(NamedTuple):
    """`first` is the run that needed it. If it `lends`, others start and evaluate by its own."""

    first: Experiment
    batch: VmappedRuns
    lends: bool


_KEPT: dict[tuple[str, Signature], Program] = {}


def identity(experiment: Experiment) -> str | None:
    """Is equal for runs that differ only in traced numbers, and None if they cannot be vmapped."""
    if not isinstance(experiment.driver, ChunkDriver) or _has_rows_on_host(experiment):
        return None
    blank = traced.with_numbers(
        experiment.agent, dict.fromkeys(traced.numbers(experiment.agent), 0.0)
    )
    described = {**experiment.spec.as_json(), "agent": description.describe(blank), "gin": None}
    return hashlib.sha256(json.dumps(described, sort_keys=True).encode()).hexdigest()


def kept(name: str, signature: Signature, build: Callable[[], Experiment]) -> Program:
    if (name, signature) not in _KEPT:
        if len(_KEPT) >= _MOST_KEPT:
            forget()
        first = build()
        batch = VmappedRuns([first.driver] * signature.num_runs, signature.paths)
        with first.own_gin_config():
            _KEPT[name, signature] = Program(first, batch, not batch.acting_reads_numbers())
    return _KEPT[name, signature]


def borrowing(experiment: Experiment, program: Program) -> Experiment:
    if not program.lends:
        return experiment
    driver = program.first.driver.for_another_run()
    driver.loop = driver.loop.with_numbers(traced.numbers(experiment.agent))
    return dataclasses.replace(experiment, driver=driver, evaluation=program.first.evaluation)


def forget() -> None:
    while _KEPT:
        _, program = _KEPT.popitem()
        program.first.close()
    jax.clear_caches()


def _has_rows_on_host(experiment: Experiment) -> bool:
    """Traces the loop only where it may have any."""
    may_have = experiment.settings.replay_on_host or not machine.shares_memory()
    with experiment.own_gin_config():
        return bool(may_have and memory_checks.size_on_host(experiment.driver.loop))
