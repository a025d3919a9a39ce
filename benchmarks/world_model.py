"""Times DreamerV3's update at the size 1M under both drivers, beside the processor's limit.

python -m benchmarks.world_model
"""

import statistics

import jax
from absl import flags

from benchmarks import arithmetic, learning
from runners import run_experiment
from runners.support import command

_PENDULUM = (
    "create_agent.agent_name = 'dreamer'",
    "create_gym_environment.environment_name = 'Pendulum-v1'",
    "create_runner.schedule = 'continuous_train'",
    "Runner.num_iterations = 8",
    "Runner.training_steps = 96",
    "DreamerAgent.min_replay_history = 0",
    "ReplayBuffer.replay_capacity = 100_000",
)


def main() -> None:
    print("| Size 1M | GFLOP an update | Milliseconds | Share of the product rate |")
    print("|---|--:|--:|--:|")
    for backend in ("gymnax", "gymnasium"):
        bindings = [*_PENDULUM, f"create_gym_environment.backend = {backend!r}"]
        bindings += flags.FLAGS.gin_bindings
        (run,) = learning.train([], bindings, [0])
        loop = run_experiment.create_runner().driver.loop
        update = jax.make_jaxpr(loop.learner_step)(*loop.learner_step_shapes())
        flops, limit = arithmetic.count(update.jaxpr, whole_scans=True), arithmetic.limit()
        rate = statistics.median(line["steps_per_second"] for line in run.metrics[2:])
        seconds = loop.agent.update_period / rate
        print(
            f"| {backend} | {flops / 1e9:.1f} | {1e3 * seconds:.0f} "
            f"| {flops / seconds / limit:.0%} of {limit / 1e9:.0f} GFLOP/s |",
            flush=True,
        )


if __name__ == "__main__":
    flags.DEFINE_multi_string("gin_bindings", [], "A binding, over the settings. Repeatable.")
    command.run(main, __doc__)
