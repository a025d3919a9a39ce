"""Times what must not grow: a checkpoint late in a run, and the opening of one more environment.

Use an idle machine.

    python -m benchmarks.growth
"""

import contextlib
import io
import statistics
import tempfile
import time
from pathlib import Path

from runners import run_experiment
from runners.storage.checkpoints import Checkpoints
from runners.support import command

_CARTPOLE = (
    "create_gym_environment.environment_name = 'CartPole-v1'",
    "create_agent.agent_name = 'dqn'",
    "DQNAgent.min_replay_history = 20",
    "MLP.hidden_sizes = (32,)",
    "ReplayBuffer.replay_capacity = 1_000_000",
)
# Each figure is the mean over the iterations that lead up to one of these.
_ITERATIONS, _WINDOW = (100, 1_000), 50


def time_checkpoints() -> None:
    seconds, files, save = [], [], Checkpoints.save

    def timed_save(*arguments: object) -> None:
        began = time.perf_counter()
        save(*arguments)
        seconds.append(time.perf_counter() - began)
        files.append(len(list(Path(folder, "checkpoints/replay").iterdir())))

    own = f"Runner.num_iterations = {_ITERATIONS[-1]}", "Runner.training_steps = 20"
    run_experiment.load_gin_configs([], [*_CARTPOLE, *own])
    Checkpoints.save = timed_save
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        run_experiment.TrainRunner(folder).run_experiment()
    Checkpoints.save = save
    print("| Iteration | Milliseconds a checkpoint | Most replay files so far |\n|--:|--:|--:|")
    for last in _ITERATIONS:
        mean = statistics.fmean(seconds[last - _WINDOW + 1 : last + 1])
        print(f"| {last:,} | {1000 * mean:.1f} | {max(files[: last + 1])} |")


def time_opening() -> None:
    print("\n| Host environments | Seconds to build the run |\n|--:|--:|")
    for count in (2_000, 4_000, 8_000):
        run_experiment.load_gin_configs([], [*_CARTPOLE, f"Runner.num_envs = {count}"])
        began = time.perf_counter()
        with contextlib.closing(run_experiment.TrainRunner()):
            print(f"| {count:,} | {time.perf_counter() - began:.1f} |")


def main() -> None:
    time_checkpoints()
    time_opening()


if __name__ == "__main__":
    command.run(main, __doc__)
