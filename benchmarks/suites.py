"""Trains each suite's preset on several seeds, and resumes it in a new process.

python -m benchmarks.suites --seeds=3
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import jax
import numpy as np
from absl import flags

from agents import load_policy
from benchmarks import learning
from runners.support import command

SUITES = ["brax", "playground", "pgx", "jumanji", "craftax", "xminigrid", "envpool"]


def resumes_exactly(whole: Path, steps: int, folder: Path) -> bool:
    """Repeats a run's first two iterations, each in a process of its own."""
    for count in 1, 2:
        own = f"--base_dir={folder}", f"--gin_bindings=Runner.num_iterations={count}"
        train = [sys.executable, "-m", "runners.train", f"--gin_files={whole}/config.gin", *own]
        subprocess.run(train, check=True, capture_output=True)
    policies = load_policy(whole / f"policies/step_{steps}.safetensors"), load_policy(folder)
    return jax.tree.all(jax.tree.map(np.array_equal, *(policy.params for policy in policies)))


def main() -> None:
    print("| Preset | Steps | First episodes | Each seed at the end | Longest run | Resume |")
    print("|---|--:|--:|---|--:|---|")
    seeds, bindings = learning.chosen_seeds(), ["Runner.keep_policy_every = 2"]
    for suite in flags.FLAGS.suites:
        with tempfile.TemporaryDirectory() as scratch:
            folder, files = Path(scratch), [f"configs/{suite}/ppo.gin"]
            runs = list(learning.train(files, bindings + flags.FLAGS.gin_bindings, seeds, folder))
            steps = runs[0].metrics[1]["env_steps"]
            is_exact = resumes_exactly(folder / f"seed_{seeds[0]}", steps, folder / "resumed")
        first = np.mean([line["return"] for run in runs for line in run.episodes[:64]])
        print(
            f"| `{suite}/ppo` | {runs[0].metrics[-1]['env_steps']:,} | {first:.3g} "
            f"| {', '.join(f'{run.ending:.4g}' for run in runs)} "
            f"| {max(run.seconds for run in runs):.0f} s | {'Exact' if is_exact else 'DIFFERS'} |",
            flush=True,
        )


if __name__ == "__main__":
    flags.DEFINE_list("suites", SUITES, "By default, all.")
    learning.define_flags()
    command.run(main, __doc__)
