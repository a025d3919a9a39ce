"""Trains the presets under configs/goals, and prints each run's last success rate as a table.

The rows `reach` and `sb3` need `pip install panda-gym stable-baselines3`. A speed is that of a
run's last iteration.

    python -m benchmarks.hindsight --rows=bitflip,bitflip_without
"""

import statistics
import subprocess
import sys

from absl import flags

from benchmarks import learning
from runners.support import command

ROWS = {
    "bitflip": ("dqn_bitflip", []),
    "bitflip_without": ("dqn_bitflip", ["ReplayBuffer.hindsight = None"]),
    "reach": ("sac_reach", []),
}


def main() -> None:
    print("| Row | Steps | Success of each seed | Steps a second |\n|---|--:|---|--:|")
    for row in flags.FLAGS.rows:
        if row == "sb3":
            output = subprocess.check_output(
                [sys.executable, "-m", "benchmarks.peers.time_sb3_her"]
            )
            print(f"| sb3 | | | {float(output.splitlines()[-1]):,.0f} |", flush=True)
            continue
        preset, bindings = ROWS[row]
        bindings = [*bindings, *flags.FLAGS.gin_bindings]
        runs = learning.train([f"configs/goals/{preset}.gin"], bindings, learning.chosen_seeds())
        lines = [run.metrics[-1] for run in runs]
        each = ", ".join(f"{line['eval_is_success']:.0%}" for line in lines)
        rate = statistics.median(line["steps_per_second"] for line in lines)
        print(f"| {row} | {lines[0]['env_steps']:,} | {each} | {rate:,.0f} |", flush=True)


if __name__ == "__main__":
    flags.DEFINE_list("rows", ["bitflip", "bitflip_without"], "Also reach and sb3.")
    learning.define_flags()
    command.run(main, __doc__)
