"""Times saving and resuming DQN on Pong with a full replay, and measures peak memory. For Linux.

One process fills the replay with synthetic frames, saves, adds 10,000 steps, saves again and
trains a little. Another resumes from the disk and trains as much, and must end in the same state.
A million steps need 9 GB of memory, and 8 GB in the temporary folder (TMPDIR).

    python -m benchmarks.checkpoint --steps=1000,100000,1000000
"""

import functools
import multiprocessing
import os
import resource
import sys
import tempfile
import time
import zlib
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from absl import flags

from replay_memory import Ring, RingState, Step
from runners import run_experiment
from runners.experiment.building.build import build
from runners.experiment.open_run import OpenRun
from runners.run_spec.spec import RunSpec
from runners.support import command

_NEW_STEPS, _EPISODE_STEPS, _TRAINING_STEPS = 10_000, 1_000, 16


class Result(NamedTuple):
    seconds: list[float]
    peak_bytes: int
    replay_bytes: int
    checksum: int


def open_training(folder: Path, steps: int) -> OpenRun:
    bindings = [f"ReplayBuffer.replay_capacity = {steps}", "DQNAgent.min_replay_history = 100"]
    run_experiment.load_gin_configs(["configs/atari/dqn.gin"], bindings)
    return OpenRun(build(RunSpec.from_gin("continuous_train"), folder))


@functools.partial(jax.jit, static_argnums=0, donate_argnums=1)
def add_synthetic(ring: Ring, state: RingState, first: int, last: int) -> RingState:
    noise = jax.random.bits(jax.random.key(0), (1, 84, 84), jnp.uint32)

    def add(index: jax.Array, state: RingState) -> RingState:
        frames = [(noise * jnp.uint32(i) >> 24).astype(jnp.uint8) for i in (index, index + 1)]
        ends = jnp.full(1, (index + 1) % _EPISODE_STEPS == 0)
        action, reward = jnp.full(1, index % 6), jnp.zeros(1)
        return ring.add(state, Step(frames[0], action, reward, ends, ends & False, frames[1]))

    return jax.lax.fori_loop(first, last, add, state)


def save(folder: Path, steps: int) -> Result:
    training = open_training(folder, steps)
    training.start(None)
    driver, seconds = training.driver, []
    for last in (steps, steps + _NEW_STEPS):
        ring = add_synthetic(driver.loop.buffer, driver.state.buffer_state, driver.step, last)
        driver.state, driver.step = (
            driver.state._replace(buffer_state=jax.block_until_ready(ring)),
            last,
        )
        seconds.append(timed(training.save))
    return finish(training, seconds)


def resume(folder: Path, steps: int) -> Result:
    for file in folder.rglob("*.safetensors"):
        with file.open("rb") as opened:
            os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    training = open_training(folder, steps)
    return finish(training, [timed(training.resume)])


def timed(function: Callable[[], None]) -> float:
    began = time.monotonic()
    function()
    return time.monotonic() - began


def finish(training: OpenRun, seconds: list[float]) -> Result:
    """Training belongs in the peak, since it would copy a replay that anything else still held."""
    driver = training.driver
    end = driver.step + _TRAINING_STEPS
    while driver.step < end:
        driver.run(end - driver.step)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    checksum = 0
    for leaf in jax.tree.leaves((driver.agent_state, driver.state.buffer_state)):
        checksum = zlib.crc32(np.asarray(leaf).data, checksum)
    size = sum(leaf.nbytes for leaf in jax.tree.leaves(driver.state.buffer_state))
    return Result(seconds, peak, size, checksum)


def in_new_process(function: Callable[..., Result], *arguments: Any) -> Result:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def main() -> None:
    print(
        f"| Steps | Replay | Save all | Save {_NEW_STEPS:,} more | Resume | Peak, saving "
        "| Peak, resuming | Peak / replay |\n|--:|--:|--:|--:|--:|--:|--:|--:|"
    )
    for steps in map(int, flags.FLAGS.steps):
        with tempfile.TemporaryDirectory() as folder:
            saved, resumed = (in_new_process(f, Path(folder), steps) for f in (save, resume))
        if saved.checksum != resumed.checksum:
            sys.exit(f"With {steps:,} steps, the resumed run differs from the one that saved.")
        peaks = saved.peak_bytes, resumed.peak_bytes
        cells = [
            f"{steps:,}",
            f"{saved.replay_bytes / 1e9:.2f} GB",
            *(f"{seconds:.1f} s" for seconds in saved.seconds + resumed.seconds),
            *(f"{peak / 1e9:.2f} GB" for peak in peaks),
            f"{max(peaks) / saved.replay_bytes:.2f}",
        ]
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    flags.DEFINE_list("steps", "1000,100000,1000000", "The replay's capacities to measure.")
    command.run(main, __doc__)
