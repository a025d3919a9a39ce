"""Trains Dopamine's two DQN settings on CartPole-v0, whose best return is 200. Prints every run.

python -m benchmarks.dopamine_cartpole --seeds=2
"""

from pathlib import Path

from absl import flags

from benchmarks.learning import train
from runners.support import command


def main() -> None:
    print("| Settings | Seed | Iterations 5, 10, ... | Best | Last three | Time |")
    print("|---|--:|---|--:|--:|--:|")
    for file in sorted(Path(__file__).with_name("dopamine").glob("*.gin")):
        for seed, run in enumerate(train([str(file)], [], range(flags.FLAGS.seeds))):
            curve = ", ".join(f"{score:.0f}" for score in run.curve[4::5])
            print(
                f"| {file.stem} | {seed} | {curve} | {max(run.curve):.0f} | {run.ending:.0f} "
                f"| {run.seconds:.0f} s |",
                flush=True,
            )


if __name__ == "__main__":
    flags.DEFINE_integer("seeds", 2, "How many seeds to run.", lower_bound=1)
    command.run(main, __doc__)
