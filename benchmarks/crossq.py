"""Trains CrossQ, our SAC and SBX's CrossQ on HalfCheetah for 30,000 steps, and prints a table.

All have two layers of 256 units in each network, and 5,000 random steps. A run's score is the mean
of five episodes at its end.

    python -m benchmarks.crossq --agents=crossq,sac,sbx --seeds=3
"""

import json
import statistics
import subprocess
from pathlib import Path

from absl import flags

from benchmarks import learning
from benchmarks.peers.install import ensure_installed
from runners.support import command

WIDTH, WARM_UP, ITERATIONS, TRAINING_STEPS, EPISODES = 256, 5_000, 3, 10_000, 5
BINDINGS = [
    f"MLP.hidden_sizes = ({WIDTH}, {WIDTH})",
    f"SACAgent.min_replay_history = {WARM_UP}",
    f"Runner.num_iterations = {ITERATIONS}",
    f"Runner.training_steps = {TRAINING_STEPS}",
    f"Runner.evaluation_episodes = {EPISODES}",
]


def curves(agent: str) -> list[list[float]]:
    seeds = learning.chosen_seeds()
    if agent != "sbx":
        return [
            run.curve for run in learning.train([f"configs/mujoco/{agent}.gin"], BINDINGS, seeds)
        ]
    python = ensure_installed("sbx_mujoco", Path(flags.FLAGS.peers_dir).absolute())
    script = [str(python), "-m", "benchmarks.peers.learn_sbx_crossq"]
    sizes = [str(size) for size in (WIDTH, WARM_UP, ITERATIONS, TRAINING_STEPS, EPISODES)]
    commands = [[*script, str(seed), *sizes] for seed in seeds]
    return [json.loads(subprocess.check_output(own).splitlines()[-1]) for own in commands]


def main() -> None:
    print("| Agent | Median | Each seed | At 20,000 steps |\n|---|--:|---|---|")
    for agent in flags.FLAGS.agents:
        runs = curves(agent)
        last, before = (", ".join(f"{run[index]:.0f}" for run in runs) for index in (-1, -2))
        median = statistics.median(run[-1] for run in runs)
        print(
            f"| {agent} | {median:.0f} | {last} | {before} |",
            flush=True,
        )


if __name__ == "__main__":
    flags.DEFINE_list("agents", ["crossq", "sac", "sbx"], "Presets under mujoco/, or sbx.")
    flags.DEFINE_string("peers_dir", ".peers", "Holds the virtual environment. Default: .peers")
    learning.define_flags()
    command.run(main, __doc__)
