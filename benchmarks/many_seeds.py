"""Times the whole command for 64 seeds of PPO on CartPole, with evaluation, beside rejax's.

Each seed takes 102,400 steps, and ten evaluations of 8 episodes. Both sides compile afresh.

    python -m benchmarks.many_seeds
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from absl import flags

from benchmarks.peers.install import ensure_installed
from benchmarks.workloads import gin_file
from runners.support import command

ROOT = Path(__file__).resolve().parent.parent
SEEDS, ITERATIONS, STEPS, EPISODES = 64, 10, 10_240, 8
_BINDINGS = (
    "create_runner.schedule = 'continuous_train_and_eval'",
    f"Runner.num_iterations = {ITERATIONS}",
    f"Runner.training_steps = {STEPS}",
    f"Runner.evaluation_episodes = {EPISODES}",
)


def seconds(python: Path | str, *words: str) -> float:
    with tempfile.TemporaryDirectory() as folder:
        variables = os.environ | {"JAX_PLATFORMS": "cpu", "XDG_CACHE_HOME": folder}
        own = [f"--base_dir={folder}/sweep"] if words[0] == "runners.sweep" else []
        began = time.monotonic()
        line = [python, "-m", *words, *own]
        subprocess.run(line, cwd=ROOT, env=variables, check=True, capture_output=True)
        return time.monotonic() - began


def main() -> None:
    peer = ensure_installed("rejax", ROOT / ".peers")
    sweep = [
        "runners.sweep",
        f"--gin_files={gin_file('ppo_cartpole_compiled')}",
        f"--seeds={SEEDS}",
    ]
    sweep += [f"--gin_bindings={binding}" for binding in _BINDINGS]
    sizes, ours, theirs = list(map(str, (SEEDS, ITERATIONS, STEPS, EPISODES))), [], []
    for _ in range(flags.FLAGS.repeats):
        ours.append(seconds(sys.executable, *sweep))
        theirs.append(seconds(peer, "benchmarks.peers.sweep_rejax", *sizes))
        print(f"Levodopa {ours[-1]:.1f} s, rejax {theirs[-1]:.1f} s", flush=True)
    print(f"Ratio of the medians: {statistics.median(theirs) / statistics.median(ours):.2f}")


if __name__ == "__main__":
    flags.DEFINE_integer("repeats", 3, "Interleaved runs of each side.", lower_bound=1)
    command.run(main, __doc__)
