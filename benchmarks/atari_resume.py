"""Trains Atari presets on Pong for a moment, stops, resumes, and compares with an undisturbed run.

Networks and batches are the presets' own. Warm-up, replay and the number of emulators are cut, and
an iteration has one update.

    python -m benchmarks.atari_resume --presets=atari/dqn,atari_100k/der
"""

import contextlib
import io
import json
import tempfile
from pathlib import Path
from typing import Any

import jax
from absl import flags

from runners import run_experiment
from runners.support import command

_PRESETS = [
    *(f"atari/{name}" for name in ("dqn", "rainbow", "quantile", "implicit_quantile")),
    "atari/beyond_the_rainbow",
    *(f"atari_100k/{name}" for name in ("der", "otrainbow", "drq", "drq_eps", "spr", "bbf")),
    *("atari/hl_gauss", "atari/r2d2"),
]
_SHORT = [
    "create_runner.schedule = 'continuous_train'",
    "create_atari_environment.game_name = 'Pong'",
    "Runner.num_envs = 1",
    "ReplayBuffer.replay_capacity = 1_000",
]


def train(preset: str, folder: Path, stops: list[int]) -> list[dict[str, Any]]:
    """Trains up to each of `stops` iterations in turn. Returns the metrics, less the timings."""
    files = [f"configs/{preset}.gin"]
    run_experiment.load_gin_configs(files, _SHORT)
    agent: Any = run_experiment.create_agent(run_experiment.create_atari_environment())
    # Learning starts in the second iteration. Some presets' updates take many seconds each.
    steps = max(agent.memory.span - 1, 4)
    short = [*_SHORT, f"Runner.training_steps = {steps}", f"DQNAgent.min_replay_history = {steps}"]
    short += [f"DQNAgent.update_period = {steps}", "DQNAgent.updates_per_period = 1"]
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        for stop in stops:
            run_experiment.load_gin_configs(files, [*short, f"Runner.num_iterations = {stop}"])
            run_experiment.create_runner(folder).run_experiment()
    lines = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    return [{key: value for key, value in line.items() if "second" not in key} for line in lines]


def main() -> None:
    print("| Preset | Updates | Last loss | Same as undisturbed |\n|---|--:|--:|---|")
    with tempfile.TemporaryDirectory() as root:
        # Each preset is built three times.
        jax.config.update("jax_compilation_cache_dir", str(Path(root, "cache")))
        for preset in flags.FLAGS.presets:
            resumed = train(preset, Path(root, preset, "resumed"), [2, 3])
            is_same = resumed == train(preset, Path(root, preset, "whole"), [3])
            last = resumed[-1]
            print(f"| {preset} | {last['updates']} | {last['loss']:.4g} | {is_same} |", flush=True)


if __name__ == "__main__":
    flags.DEFINE_list("presets", _PRESETS, "Presets of agents that extend DQNAgent.")
    command.run(main, __doc__)
