"""Trains large presets for a moment, stops, resumes, and compares with an undisturbed run.

Networks and batches are the presets' own. Warm-up, replay and the number of environments are cut,
and an iteration has one update.

    python -m benchmarks.large_presets --presets=atari/dqn,atari_100k/der
"""

import contextlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from absl import flags

from agents.policy import tensor_file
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
    "Runner.num_envs = 1",
    "ReplayBuffer.replay_capacity = 1_000",
]


def train(preset: str, folder: Path, stops: list[int]) -> list[dict[str, Any]]:
    """Trains up to each of `stops` iterations in turn. Returns the metrics."""
    files = [f"configs/{preset}.gin"]
    run_experiment.load_gin_configs(files, _SHORT)
    with contextlib.closing(run_experiment.create_runner()) as runner:
        agent: Any = runner.agent
    # Learning starts in the second iteration. Some presets' updates take many seconds each.
    steps = max(agent.memory.span - 1, 4)
    own = {"min_replay_history": steps, "update_period": steps, "updates_per_period": 1}
    short = [*_SHORT, f"Runner.training_steps = {steps}"]
    short += [f"{type(agent).__name__}.{name} = {value}" for name, value in own.items()]
    # Each preset is built three times. A process of its own gives all of its memory back.
    cached = os.environ | {"JAX_COMPILATION_CACHE_DIR": str(folder.parent / "cache")}
    for stop in stops:
        bindings = [f"--gin_bindings={own}" for own in (*short, f"Runner.num_iterations = {stop}")]
        arguments = [f"--gin_files={files[0]}", f"--base_dir={folder}", *bindings]
        program = [sys.executable, "-m", "runners.train", *arguments]
        subprocess.run(program, env=cached, stdout=subprocess.DEVNULL, check=True)
    return list(map(json.loads, (folder / "metrics.jsonl").read_text().splitlines()))


def outcome(folder: Path, lines: list[dict[str, Any]]) -> Any:
    """Returns the metrics without their timings, and the checksum of the last weights."""
    untimed = [{key: value for key, value in own.items() if "second" not in key} for own in lines]
    return untimed, tensor_file.read(folder / "policy.safetensors", "policy").checksum


def main() -> None:
    print("| Preset | Updates | Last loss | Seconds of the last | Same as undisturbed |")
    print("|---|--:|--:|--:|---|")
    end = 1 + flags.FLAGS.updates
    for preset in flags.FLAGS.presets:
        with tempfile.TemporaryDirectory() as root:
            resumed, whole = Path(root, "resumed"), Path(root, "whole")
            wanted = outcome(whole, lines := train(preset, whole, [end]))
            shutil.rmtree(whole)
            is_same = outcome(resumed, train(preset, resumed, [end // 2 + 1, end])) == wanted
        updates, loss, rate = (lines[-1][k] for k in ("updates", "loss", "steps_per_second"))
        seconds = lines[0]["env_steps"] / rate
        print(f"| {preset} | {updates} | {loss:.4g} | {seconds:.2f} | {is_same} |", flush=True)


if __name__ == "__main__":
    flags.DEFINE_list("presets", _PRESETS, "Presets of agents with a replay.")
    flags.DEFINE_integer("updates", 2, "How many each run makes.", lower_bound=2)
    command.run(main, __doc__)
