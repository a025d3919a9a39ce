"""Times SAC with and without `Runner.overlap`, on a Pendulum that sleeps as long as an update.

python -m benchmarks.overlap
"""

import statistics
import time
from typing import Any

import gin
import gymnasium
from absl import flags

from benchmarks import learning
from benchmarks.workloads import gin_file
from runners.support import command


@gin.configurable
class Sleeping(gymnasium.Wrapper[Any, Any, Any, Any]):
    def __init__(self, env: gymnasium.Env[Any, Any], seconds: float) -> None:
        super().__init__(env)
        self._seconds = seconds

    def step(self, action: Any) -> Any:
        time.sleep(self._seconds)
        return self.env.step(action)


def rate(seconds: float, overlap: bool) -> float:
    bindings = [
        "create_gym_environment.wrappers = [@Sleeping]",
        f"Sleeping.seconds = {seconds}",
        f"Runner.overlap = {overlap}",
        "Runner.num_iterations = 3",
    ]
    (run,) = learning.train([gin_file("sac_pendulum_host")], bindings, [0])
    return statistics.harmonic_mean([line["steps_per_second"] for line in run.metrics[1:]])


def main() -> None:
    seconds = 1 / rate(0, overlap=False)
    print(f"A step with its update takes {1000 * seconds:.1f} ms, and so does each sleep.")
    pairs = [[rate(seconds, own) for own in (False, True)] for _ in range(flags.FLAGS.repeats)]
    plain, overlapped = map(statistics.median, zip(*pairs, strict=True))
    print(f"Steps a second: {plain:.0f} without overlap and {overlapped:.0f} with it.")
    print(f"Ratio: {overlapped / plain:.2f}")


if __name__ == "__main__":
    flags.DEFINE_integer("repeats", 3, "Interleaved runs of each side.", lower_bound=1)
    command.run(main, __doc__)
