"""Measures training on JAX's default device, meant to be a GPU, and prints a Markdown table.

A rate is environment steps a second, over all seeds, after the first iteration.

    python -m benchmarks.accelerator --checks=atari_dqn,minatar_256
"""

import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from absl import flags

from runners.support import command

_ATARI = [
    "--gin_files=configs/atari/dqn.gin",
    "--gin_bindings=DQNAgent.min_replay_history=2_000",
    "--gin_bindings=Runner.num_iterations=4",
    "--gin_bindings=Runner.training_steps=3_000",
]
CHECKS = {
    "atari_dqn": _ATARI,
    "atari_dqn_host_replay": [*_ATARI, "--gin_bindings=Runner.replay_on_host=True"],
    "minatar_256": [
        "--gin_files=configs/minatar/pqn.gin",
        "--gin_bindings=Runner.num_iterations=3",
        "--seeds=256",
    ],
}


def measure(name: str) -> str:
    with tempfile.TemporaryDirectory() as folder:
        training_only = "--gin_bindings=create_runner.schedule='continuous_train'"
        arguments = [*CHECKS[name], training_only, f"--base_dir={folder}"]
        began = time.monotonic()
        subprocess.run([sys.executable, "-m", "runners.sweep", *arguments], check=True, stdout=2)
        seconds, runs = time.monotonic() - began, list(Path(folder).rglob("metrics.jsonl"))
        logs = [list(map(json.loads, run.read_text().splitlines())) for run in runs]
        device = json.loads(runs[0].with_name("run.json").read_text())["device"]
        batches = json.loads(Path(folder, "sweep.json").read_text())["batches"]
    rates = [line["steps_per_second"] * len(runs) / len(batches) for line in logs[0][1:]]
    return (
        f"| {name} | {device} | {len(runs)} in {len(batches)} | {logs[0][-1]['env_steps']:,} "
        f"| {statistics.median(rates):,.0f} ({min(rates):,.0f} to {max(rates):,.0f}) "
        f"| {seconds:.0f} s |"
    )


def main() -> None:
    print("| Check | Device | Seeds, in batches | Steps each | Rate | Whole command |")
    print("|---|---|--:|--:|--:|--:|")
    for name in flags.FLAGS.checks:
        print(measure(name), flush=True)


if __name__ == "__main__":
    flags.DEFINE_list("checks", list(CHECKS), "By default, all.")
    command.run(main, __doc__)
