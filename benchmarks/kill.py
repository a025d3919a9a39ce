"""Stops one run with signals at random moments, and compares its end with an undisturbed run's.

Of five lives, one is stopped while it starts and resumes, two at any moment of training, and two
just after a save is seen to begin. Every other life gets SIGKILL, and the rest get SIGHUP, SIGTERM
and SIGINT in turn, on which a run that trains must save and exit with 128 plus the signal's number.
Lives are forked from this process before it uses JAX, and share a compile cache.

    python -m benchmarks.kill --kills=50
"""

import collections
import contextlib
import io
import json
import multiprocessing
import os
import random
import signal
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
from absl import flags

from agents.policy import tensor_file
from runners import run_experiment
from runners.storage.checkpoints import Checkpoints
from runners.support import command

# Short iterations make saving a large share of a life.
_BINDINGS = (
    "create_gym_environment.environment_name = 'CartPole-v1'",
    "create_agent.agent_name = 'rainbow'",
    "DQNAgent.replay_scheme = 'prioritized'",
    "DQNAgent.update_horizon = 3",
    "DQNAgent.min_replay_history = 60",
    "DQNAgent.target_update_period = 200",
    "DQNAgent.epsilon_decay_period = 5000",
    "MLP.hidden_sizes = (32,)",
    "ReplayBuffer.replay_capacity = 3000",
    "Runner.num_envs = 3",
    "Runner.training_steps = 120",
    "Runner.evaluation_episodes = 1",
)
_LONGEST_TRAINING_SECONDS, _LONGEST_SAVING_SECONDS = 0.5, 0.01
_LONGEST_STOPPING_SECONDS = 120
_SIGNALS = [
    each
    for number in (signal.SIGHUP, signal.SIGTERM, signal.SIGINT)
    for each in (signal.SIGKILL, number)
]
_FORK = multiprocessing.get_context("fork")


def build(folder: Path, iterations: int, **settings: Any) -> run_experiment.Runner:
    own = [*flags.FLAGS.gin_bindings, f"Runner.num_iterations = {iterations}"]
    run_experiment.load_gin_configs([], [*_BINDINGS, *own])
    return run_experiment.Runner(folder, **settings)


def live(folder: Path, iterations: int, report: Callable[[], None] = lambda: None) -> None:
    runner = build(folder, iterations, callbacks=[lambda _: report()])
    with contextlib.redirect_stdout(io.StringIO()):
        runner.run_experiment()


def live_as_a_command(folder: Path, report: Callable[[], None], messages: Path) -> None:
    # This script may itself run under `nohup`, or in the background.
    signal.signal(signal.SIGHUP, signal.SIG_DFL)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    sys.argv[1:] = []
    with messages.open("w", buffering=1) as file, contextlib.redirect_stderr(file):
        command.run(lambda: live(folder, 10**9, report), None)


def kill_repeatedly(folder: Path, kills: int, chance: random.Random) -> collections.Counter[str]:
    moments, seconds_to_start = collections.Counter[str](), 0.0
    for life in range(1, kills + 1):
        is_training = _FORK.Event()
        number, messages = _SIGNALS[(life - 1) % len(_SIGNALS)], folder.with_name("messages.txt")
        process = _FORK.Process(target=live_as_a_command, args=(folder, is_training.set, messages))
        began = time.monotonic()
        process.start()
        if is_early := life % 5 == 0:
            time.sleep(chance.uniform(0, seconds_to_start))
        else:
            while process.is_alive() and not is_training.wait(1):
                pass
            seconds_to_start = time.monotonic() - began
            time.sleep(chance.uniform(0, _LONGEST_TRAINING_SECONDS))
        if life % 5 in (2, 4):
            while process.is_alive() and not is_half_saved(folder):
                time.sleep(0.001)
            time.sleep(chance.uniform(0, _LONGEST_SAVING_SECONDS))
        os.kill(process.pid, number)
        process.join(_LONGEST_STOPPING_SECONDS)
        process.kill()
        process.join()
        said = messages.read_text()
        if number == signal.SIGKILL:
            is_right = process.exitcode == -number
        elif is_early:  # It has nothing to save yet, so the signal may simply end it.
            is_right = process.exitcode in (-number, 128 + number)
        else:
            is_right = process.exitcode == 128 + number and "and saved at step" in said
        if not is_right:
            sys.exit(f"{said}Life {life} got {number.name} and ended with {process.exitcode}.")
        if number != signal.SIGKILL:
            moments[f"by {number.name}"] += 1
        elif is_early:
            moments["by SIGKILL while starting"] += 1
        else:
            moment = "in the middle of a save" if is_half_saved(folder) else "between saves"
            moments[f"by SIGKILL {moment}"] += 1
    return moments


def is_half_saved(folder: Path) -> bool:
    """Looks for a partial file, replay that no checkpoint names yet, or a third checkpoint."""
    files = Checkpoints(folder / "checkpoints").files()
    is_unnamed = any(p.name[:8] > files[-1].stem for p in folder.glob("checkpoints/replay/*"))
    return any(folder.rglob("*.partial")) or is_unnamed or len(files) > 2


def outcome(folder: Path, template: Any) -> dict[str, Any]:
    store = Checkpoints(folder / "checkpoints")
    state, saved = store.resume(lambda saved: (store.restore(template, saved), saved))
    environments = tensor_file.section(store.with_shares(saved).arrays, "environments")
    arrays = tensor_file.flatten([state, environments])
    metrics = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    return {
        **{path: np.array(leaf).tobytes() for path, leaf in arrays.items()},
        **{file.name: file.read_bytes() for file in folder.glob("*.safetensors")},
        "episodes": (folder / "episodes.jsonl").read_bytes(),
        "metrics": [{k: v for k, v in line.items() if "second" not in k} for line in metrics],
    }


def main() -> None:
    options = flags.FLAGS
    with tempfile.TemporaryDirectory() as scratch:
        jax.config.update("jax_compilation_cache_dir", f"{scratch}/cache")
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
        killed, undisturbed = Path(scratch, "killed"), Path(scratch, "undisturbed")
        moments = kill_repeatedly(killed, options.kills, random.Random(options.seed))
        iterations = len((killed / "metrics.jsonl").read_bytes().splitlines()) + 5
        for folder in (killed, undisturbed):
            live(folder, iterations)
        shapes = build(killed, iterations).driver.loop.shapes
        template = dict(zip(("agent", "loop"), shapes, strict=True))
        ours, theirs = outcome(killed, template), outcome(undisturbed, template)
    counts = ", ".join(f"{count} {moment}" for moment, count in moments.most_common())
    steps = theirs["metrics"][-1]["env_steps"]
    print(f"{options.kills} kills in {iterations} iterations and {steps:,} steps: {counts}.")
    if different := sorted(name for name in ours | theirs if ours.get(name) != theirs.get(name)):
        sys.exit(f"These differ from the undisturbed run: {', '.join(different)}")
    print("The agent, replay, environments, policies and logs equal the undisturbed run's.")


if __name__ == "__main__":
    flags.DEFINE_integer("kills", 50, "How often to kill the run.", lower_bound=1)
    flags.DEFINE_integer("seed", 0, "Decides the delays before the kills.")
    flags.DEFINE_multi_string("gin_bindings", [], "A binding, over the script's. Repeatable.")
    command.run(main, __doc__)
