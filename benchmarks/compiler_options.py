"""Times the host driver with and without its compiler options, on the JAX that is installed.

A rate is environment steps a second after the first iteration. Use an idle machine.

    python -m benchmarks.compiler_options --workloads=dqn_cartpole_host,dqn_pong_valid
"""

import contextlib
import io
import statistics
import tempfile
from unittest import mock

import jax
from absl import flags

from benchmarks.workloads import gin_file
from runners import run_experiment
from runners.drivers import compiler_options, sharing
from runners.support import command


def rate(workload: str) -> float:
    lines: list[dict[str, float]] = []
    sharing.forget()
    run_experiment.load_gin_configs([gin_file(workload)], flags.FLAGS.gin_bindings)
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        run_experiment.TrainRunner(folder, callbacks=[lines.append]).run_experiment()
    return statistics.harmonic_mean([line["steps_per_second"] for line in lines[1:]])


def main() -> None:
    print("| Workload | JAX | With the options | Without | Ratio |\n|---|---|--:|--:|--:|")
    for workload in flags.FLAGS.workloads:
        tuned, plain = [], []
        for _ in range(flags.FLAGS.repeats):
            tuned.append(rate(workload))
            with mock.patch.object(compiler_options, "_is_accepted", return_value=False):
                plain.append(rate(workload))
        cells = (
            f"{statistics.median(own):,.0f} ({min(own):,.0f} to {max(own):,.0f})"
            for own in (tuned, plain)
        )
        ratio = statistics.median(tuned) / statistics.median(plain)
        print(f"| {workload} | {jax.__version__} | {' | '.join(cells)} | {ratio:.2f} |", flush=True)


if __name__ == "__main__":
    flags.DEFINE_list("workloads", ["dqn_cartpole_host", "dqn_pong_valid"], "Of benchmarks.speed.")
    flags.DEFINE_integer("repeats", 3, "Interleaved runs of each side.", lower_bound=1)
    flags.DEFINE_multi_string("gin_bindings", [], "A binding, over each workload. Repeatable.")
    command.run(main, __doc__)
