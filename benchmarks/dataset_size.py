"""Loads datasets of HalfCheetah's shape, each in a new process, and prints a Markdown table.

The size is that of the steps in float32. The peak is the process's, less that of a tiny dataset.

    python -m benchmarks.dataset_size --steps=100000,1000000
"""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import jax
import numpy as np
from absl import flags
from gymnasium.spaces import Box

from runners import run_experiment
from runners.formats import datasets, minari_files
from runners.formats.recordings import Trajectory
from runners.support import command

LENGTH, SEEN, MOVED = 1_000, Box(-np.inf, np.inf, (17,), np.float64), Box(-1, 1, (6,))
BYTES_A_STEP = 4 * (17 + 6 + 1)


def write(folder: Path, steps: int) -> None:
    random = np.random.default_rng(0)

    def episode() -> Trajectory:
        actions = random.uniform(-1, 1, (LENGTH, 6)).astype(np.float32)
        return Trajectory(
            random.normal(size=(LENGTH + 1, 17)), actions, random.random(LENGTH), False
        )

    minari_files.write(
        folder, "made/up-v0", SEEN, MOVED, (episode() for _ in range(steps // LENGTH))
    )


def measure(folder: str) -> None:
    readers = datasets.open_readers([folder])
    began = time.monotonic()
    held = datasets.load(readers, datasets.spaces_of(readers[0]), clip_rewards=False)
    jax.block_until_ready(held.rows)
    seconds, status = time.monotonic() - began, Path("/proc/self/status").read_text()
    peak = 1_024 * int(status.partition("VmHWM:")[2].split()[0])
    bindings = [f"OfflineRunner.dataset = {folder!r}", "Runner.num_iterations = 3"]
    bindings += ["Runner.training_steps = 2_000", "MLP.hidden_sizes = (64, 64)"]
    run_experiment.load_gin_configs(["configs/offline/td3_bc.gin"], bindings)
    run_experiment.create_runner(f"{folder}_run").run_experiment()
    last = Path(f"{folder}_run", "metrics.jsonl").read_text().splitlines()[-1]
    print(json.dumps([seconds, peak, json.loads(last)["steps_per_second"]]))


def main() -> None:
    if flags.FLAGS.measure:
        return measure(flags.FLAGS.measure)
    print("| Steps | Size | Seconds to load | Peak | Updates a second |\n|--:|--:|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as root:
        libraries = 0
        for steps in (LENGTH, *map(int, flags.FLAGS.steps)):
            write(folder := Path(root, str(steps)), steps)
            again = [sys.executable, "-m", "benchmarks.dataset_size", f"--measure={folder}"]
            seconds, peak, rate = json.loads(subprocess.check_output(again).splitlines()[-1])
            libraries = libraries or peak
            size, own = steps * BYTES_A_STEP / 1e6, (peak - libraries) / 1e6
            print(
                f"| {steps:,} | {size:.0f} MB | {seconds:.1f} | {own:.0f} MB | {rate:,.0f} |",
                flush=True,
            )


if __name__ == "__main__":
    flags.DEFINE_list("steps", ["100000", "1000000"], "The sizes.")
    flags.DEFINE_string("measure", None, "Measures one dataset in this process.")
    command.run(main, __doc__)
