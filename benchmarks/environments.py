"""Trains a task from each of five packages, and checks that a stopped run resumes exactly.

It installs the packages beside Levodopa in a virtual environment of its own. Each run is stopped in
mid-episode and resumed in a new process, and must end with the weights of an undisturbed run.

    python -m benchmarks.environments
"""

import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
from absl import flags

from agents.policy import tensor_file
from agents.policy.policy import POLICY_FILE
from benchmarks.peers.install import ensure_installed
from runners.support import command

ROOT = Path(__file__).resolve().parent.parent
_STEPS, _STOP_AFTER, _ITERATIONS = 112, 2, 4
_SHORT_RUN = (
    f"Runner.training_steps = {_STEPS}",
    "Runner.evaluation_episodes = 1",
    "Runner.max_steps_per_episode = 100",
    "MLP.hidden_sizes = (32, 32)",
)
_REPLAY = "ReplayBuffer.replay_capacity = 1000", "ReplayBuffer.batch_size = 16"
_DQN = *_REPLAY, "DQNAgent.min_replay_history = 50", "DQNAgent.epsilon_decay_period = 200"
_PPO = "PPOAgent.rollout_length = 16", "PPOAgent.num_epochs = 2"


class Task(NamedTuple):
    environment_name: str
    agent_name: str
    bindings: tuple[str, ...]


TASKS = {
    "highway-env": Task("highway_env:highway-fast-v0", "dqn", _DQN),
    "minigrid": Task(
        "minigrid:MiniGrid-DoorKey-5x5-v0",
        "ppo",
        (
            *_PPO,
            "create_gym_environment.wrappers = [@FilterObservation]",
            "FilterObservation.filter_keys = ['direction', 'image']",
        ),
    ),
    "panda-gym": Task("panda_gym:PandaReach-v3", "sac", _REPLAY),
    "popgym": Task(
        "popgym:popgym-RepeatPreviousEasy-v0", "ppo", (*_PPO, "PPOAgent.recurrent = 'gru'")
    ),
    "shimmy": Task("shimmy:dm_control/cartpole-swingup-v0", "td3", _REPLAY),
}


def train(python: Path, task: Task, folder: Path, iterations: int) -> list[str]:
    """Returns the run's notices."""
    bindings = [
        f"create_gym_environment.environment_name = {task.environment_name!r}",
        f"Runner.num_iterations = {iterations}",
        *_SHORT_RUN,
        *task.bindings,
    ]
    words = [f"--agent_name={task.agent_name}", f"--base_dir={folder}"]
    words += [f"--gin_bindings={binding}" for binding in bindings]
    result = subprocess.run(
        [python, "-m", "runners.train", *words], cwd=ROOT, capture_output=True, text=True
    )
    if result.returncode:
        raise RuntimeError(result.stderr[-1500:])
    return [line for line in result.stderr.splitlines() if line.startswith("Notice")]


def weights(folder: Path) -> tensor_file.Arrays:
    return tensor_file.read(folder / POLICY_FILE, "policy").arrays


def are_equal(first: tensor_file.Arrays, second: tensor_file.Arrays) -> bool:
    return all(np.array_equal(first[name], second[name]) for name in first)


def check(python: Path, task: Task) -> tuple[bool, list[str]]:
    """Returns whether the resumed run ended with the same weights, and the notices."""
    with tempfile.TemporaryDirectory() as scratch:
        whole, stopped = Path(scratch, "whole"), Path(scratch, "stopped")
        notices = train(python, task, whole, _ITERATIONS)
        train(python, task, stopped, _STOP_AFTER)
        halfway = weights(stopped)
        notices += train(python, task, stopped, _ITERATIONS)
        if are_equal(halfway, weights(stopped)):
            raise RuntimeError("The weights did not change after the stop.")
        notices = [text for text in dict.fromkeys(notices) if "num_iterations" not in text]
        return are_equal(weights(whole), weights(stopped)), notices


def main() -> None:
    python = ensure_installed("environments", Path(flags.FLAGS.peers_dir).absolute())
    print("| Package | Task | Agent | Resumed weights | Notices |\n|---|---|---|---|---|")
    has_failed = False
    for package in flags.FLAGS.packages:
        task = TASKS[package]
        try:
            is_exact, notices = check(python, task)
            outcome = "identical" if is_exact else "DIFFERENT"
        except RuntimeError as error:
            is_exact, notices, outcome = False, [str(error)], "FAILED"
        has_failed |= not is_exact
        cells = (
            package,
            task.environment_name,
            task.agent_name,
            outcome,
            " ".join(notices) or "none",
        )
        print(f"| {' | '.join(cells)} |", flush=True)
    if has_failed:
        sys.exit("Not every package resumed exactly.")


if __name__ == "__main__":
    flags.DEFINE_list("packages", list(TASKS), "By default, all.")
    flags.DEFINE_string("peers_dir", ".peers", "Holds the virtual environment. Default: .peers")
    command.run(main, __doc__)
