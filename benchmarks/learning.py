"""Trains presets on several seeds, and prints where every run ends as a Markdown table.

A run ends at the mean of its last three evaluations, or training returns if it has no evaluation.
Seeds share one runner, so the first run's time includes building and compiling it.

    python -m benchmarks.learning --presets=classic/dqn_cartpole --seeds=10 --compiled
"""

import contextlib
import io
import json
import statistics
import tempfile
import time
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
from absl import flags

from runners import run_experiment
from runners.experiment import trainer
from runners.support import command


class Run(NamedTuple):
    metrics: list[dict[str, Any]]
    episodes: list[dict[str, Any]]
    seconds: float

    @property
    def curve(self) -> list[float]:
        score = "eval_return" if self.metrics[-1]["eval_episodes"] else "train_return"
        return [line[score] for line in self.metrics if line[score] is not None]

    @property
    def ending(self) -> float:
        return statistics.mean(self.curve[-3:])


def train(
    gin_files: Sequence[str],
    bindings: Sequence[str],
    seeds: Iterable[int],
    kept: Path | None = None,
) -> Iterator[Run]:
    """Runs that are `kept` in a folder resume from there."""
    began = time.monotonic()
    run_experiment.load_gin_configs(gin_files, bindings)
    runner = run_experiment.create_runner()
    for seed in seeds:
        with tempfile.TemporaryDirectory() as scratch, contextlib.redirect_stdout(io.StringIO()):
            folder = Path(kept or scratch, f"seed_{seed}")
            trainer.train([runner.for_seed(seed, folder)])
            metrics, episodes = (
                [json.loads(line) for line in Path(folder, name).read_text().splitlines()]
                for name in ("metrics.jsonl", "episodes.jsonl")
            )
        yield Run(metrics, episodes, max(time.monotonic() - began, metrics[-1]["wall_seconds"]))
        began = time.monotonic()
    runner.close()
    jax.clear_caches()


def kept_folder(name: str) -> Path | None:
    return flags.FLAGS.runs and Path(flags.FLAGS.runs, name)


def chosen_seeds() -> range:
    return range(flags.FLAGS.first_seed, flags.FLAGS.first_seed + flags.FLAGS.seeds)


def define_flags() -> None:
    flags.DEFINE_integer("seeds", 5, "How many seeds to run.", lower_bound=1)
    flags.DEFINE_integer("first_seed", 100, "Settings are tuned on seeds below 100.")
    flags.DEFINE_bool("curves", False, "Also print each run's score at every iteration.")
    flags.DEFINE_multi_string("gin_bindings", [], "A binding, over the settings. Repeatable.")


def define_runs_flag() -> None:
    flags.DEFINE_string("runs", None, "A folder to keep the runs in, to resume or to plot them.")


def main() -> None:
    options = flags.FLAGS
    bindings = ["create_gym_environment.backend = 'gymnax'"] if options.compiled else []
    bindings += options.gin_bindings
    print("| Preset | Steps | Median | Each seed | Longest run |\n|---|--:|--:|---|--:|")
    for preset in options.presets:
        runs = []
        for run in train([f"configs/{preset}.gin"], bindings, chosen_seeds(), kept_folder(preset)):
            runs.append(run)
            if options.curves:
                print(f"{preset}:", *(f"{score:.4g}" for score in run.curve), flush=True)
        endings = [run.ending for run in runs]
        print(
            f"| {preset} | {runs[0].metrics[-1]['env_steps']:,} | {statistics.median(endings):.4g} "
            f"| {', '.join(f'{ending:.4g}' for ending in endings)} "
            f"| {max(run.seconds for run in runs):.0f} s |",
            flush=True,
        )


if __name__ == "__main__":
    flags.DEFINE_list("presets", None, "Such as classic/dqn_cartpole.", required=True)
    flags.DEFINE_bool("compiled", False, "Use gymnax and the compiled loop.")
    define_runs_flag()
    define_flags()
    command.run(main, __doc__)
