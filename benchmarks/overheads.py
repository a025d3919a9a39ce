"""Times the start of a run, and a step with a replay ten times as large. Use an idle machine.

python -m benchmarks.overheads --workloads=dqn_cartpole_host,dqn_cartpole_compiled
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time

from absl import flags

from benchmarks import learning
from benchmarks.workloads import gin_file, read_settings
from runners.support import command

_REPEATS = 3


def seconds_to_learn(workload: str, cache: str) -> float:
    """From the command to the end of a first iteration that is just long enough for an update."""
    settings = read_settings(workload)
    steps = settings.get("min_replay_history", 0) + settings.get("update_period", 1)
    with tempfile.TemporaryDirectory() as folder:
        words = [
            *(sys.executable, "-m", "runners.train", f"--gin_files={gin_file(workload)}"),
            *(
                f"--gin_bindings=Runner.{own}"
                for own in (f"training_steps={steps}", "num_iterations=1")
            ),
            f"--base_dir={folder}",
        ]
        variables = {**os.environ, "XDG_CACHE_HOME": cache}
        variables.pop("JAX_COMPILATION_CACHE_DIR", None)
        began = time.monotonic()
        with subprocess.Popen(words, env=variables, stdout=subprocess.PIPE) as process:
            assert any(line.startswith(b"iteration") for line in process.stdout or ())
            seconds = time.monotonic() - began
            process.communicate()
    return seconds


def slowdowns(workload: str) -> list[float]:
    """The time of a step with ten times the replay's capacity, over that with the workload's."""
    capacity = read_settings(workload)["replay_capacity"]

    def rate(factor: int) -> float:
        own = [f"ReplayBuffer.replay_capacity = {factor * capacity}"]
        (run,) = learning.train([str(gin_file(workload))], own, [0])
        return statistics.median(line["steps_per_second"] for line in run.metrics[1:])

    return [rate(1) / rate(10) for _ in range(_REPEATS)]


def spread(numbers: list[float], digits: int) -> str:
    middle, low, high = (f"{pick(numbers):.{digits}f}" for pick in (statistics.median, min, max))
    return f"{middle} ({low} to {high})"


def main() -> None:
    print("| Workload | Seconds, cold | Seconds, warm cache | Step time at ten times the replay |")
    print("|---|--:|--:|--:|")
    for workload in flags.FLAGS.workloads:
        cold, warm = [], []
        for _ in range(_REPEATS):
            with tempfile.TemporaryDirectory() as cache:
                cold.append(seconds_to_learn(workload, cache))
                warm.append(seconds_to_learn(workload, cache))
        has_replay = "replay_capacity" in read_settings(workload)
        ratio = spread(slowdowns(workload), 2) if has_replay else "-"
        print(f"| {workload} | {spread(cold, 1)} | {spread(warm, 1)} | {ratio} |", flush=True)


if __name__ == "__main__":
    flags.DEFINE_list("workloads", None, "Names of files in benchmarks/workloads.", required=True)
    command.run(main, __doc__)
