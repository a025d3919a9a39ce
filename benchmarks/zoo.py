"""Trains the classic presets at the RL Baselines3 Zoo's step budgets, and prints a Markdown table.

The Zoo's scores are those in its benchmark.md, each from one run. Its LunarLander is v2.

    python -m benchmarks.zoo --presets=dqn_acrobot --seeds=5
"""

import statistics

from absl import flags

from benchmarks import learning
from runners.support import command

# The Zoo's steps and score, by preset.
ZOO = {
    "dqn_cartpole": (50_000, 500),
    "dqn_acrobot": (100_000, -76.6),
    "dqn_mountaincar": (120_000, -100.8),
    "dqn_lunarlander": (100_000, 154),
    "sac_pendulum": (20_000, -157),
    "tqc_pendulum": (20_000, -151),
    "td3_pendulum": (20_000, -152),
    "ddpg_pendulum": (20_000, -152),
}


def bindings(preset: str) -> list[str]:
    steps = ZOO[preset][0]
    return [
        f"Runner.training_steps = {steps // 10}",
        *([f"LinearSchedule.steps = {steps}"] if preset.startswith("dqn") else []),
        # Gymnax has no LunarLander.
        *([] if "lunarlander" in preset else ["create_gym_environment.backend = 'gymnax'"]),
        *flags.FLAGS.gin_bindings,
    ]


def main() -> None:
    print("| Preset | Steps | Zoo | Median | Each seed |\n|---|--:|--:|--:|---|")
    for preset in flags.FLAGS.presets:
        files = [f"configs/classic/{preset}.gin"]
        seeds, kept = learning.chosen_seeds(), learning.kept_folder(preset)
        runs = list(learning.train(files, bindings(preset), seeds, kept))
        for run in runs * flags.FLAGS.curves:
            print(f"{preset}:", *(f"{score:.4g}" for score in run.curve))
        endings = [run.ending for run in runs]
        print(
            f"| `{preset}` | {runs[0].metrics[-1]['env_steps']:,} | {ZOO[preset][1]} "
            f"| {statistics.median(endings):.4g} | {', '.join(f'{e:.4g}' for e in endings)} |",
            flush=True,
        )


if __name__ == "__main__":
    flags.DEFINE_list("presets", list(ZOO), "By default, all.")
    learning.define_runs_flag()
    learning.define_flags()
    command.run(main, __doc__)
