"""Runs the README's three lines on several seeds, and prints a Markdown table.

python -m benchmarks.python_api --agents=dqn,ppo --first_seed=100
"""

import contextlib
import io
import statistics
import tempfile
import time

from absl import flags

from runners.support import command
from runners.train import train


def mean_return(agent: str, seed: int) -> float:
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        run = train(agent, "CartPole-v1", steps=50_000, seed=seed, base_dir=folder)
        return float(run.evaluate(episodes=10)["mean_return"])


def main() -> None:
    given = flags.FLAGS
    print("| Agent | Median | Each seed | Seconds a run |\n|---|--:|---|--:|")
    for agent in given.agents:
        began = time.monotonic()
        seeds = range(given.first_seed, given.first_seed + given.seeds)
        returns = [mean_return(agent, seed) for seed in seeds]
        each, seconds = ", ".join(f"{own:.0f}" for own in returns), time.monotonic() - began
        median = statistics.median(returns)
        print(f"| {agent} | {median:.0f} | {each} | {seconds / given.seeds:.0f} |", flush=True)


if __name__ == "__main__":
    flags.DEFINE_list("agents", ["dqn", "ppo"], "Their names.")
    flags.DEFINE_integer("seeds", 5, "How many.", lower_bound=1)
    flags.DEFINE_integer("first_seed", 100, "Those below 100 are for tuning.")
    command.run(main, __doc__)
