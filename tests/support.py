"""Builds and runs tiny experiments. Equal settings share their compiled programs across tests."""

import copy
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import gin
import jax
import numpy as np

from agents import JointLearner
from agents.agent import LEARNERS
from runners import run_experiment
from runners.core.time_step import TimeStep

JOINT_LEARNERS = {name: cls for name, cls in LEARNERS.items() if issubclass(cls, JointLearner)}
ROOT = Path(__file__).resolve().parent.parent
SECONDS = tuple(f"seconds/{part}" for part in ("environment", "learning", "evaluation", "saving"))
TIMINGS = ("steps_per_second", "wall_seconds", *SECONDS)

SHORT_RUN = (
    "Runner.num_iterations = 2",
    "Runner.training_steps = 48",
    "Runner.evaluation_episodes = 2",
)
TINY_DQN = (
    *SHORT_RUN,
    "create_gym_environment.environment_name = 'CartPole-v1'",
    "create_agent.agent_name = 'dqn'",
    "DQNAgent.min_replay_history = 16",
    "DQNAgent.target_update_period = 16",
    "MLP.hidden_sizes = (8,)",
    "ReplayBuffer.replay_capacity = 64",
    "ReplayBuffer.batch_size = 4",
)
COMPILED = "create_gym_environment.backend = 'gymnax'"


def build(folder, *bindings, files=(), **objects):
    """`objects` are the runner's settings that no gin text can give, such as a local function."""
    run_experiment.load_gin_configs(files, bindings)
    for name, value in objects.items():
        gin.bind_parameter(f"Runner.{name}", value)
    return run_experiment.create_runner(folder)


def train(folder, *bindings, files=()):
    runner = build(folder, *bindings, files=files)
    runner.run_experiment()
    return runner


def read_log(folder, name="metrics"):
    """Returns a log's lines, without the timings that differ between equal runs."""
    lines = map(json.loads, Path(folder, f"{name}.jsonl").read_text().splitlines())
    return [{key: value for key, value in line.items() if key not in TIMINGS} for line in lines]


def blocks(page, language):
    text = (ROOT / page).read_text(encoding="utf-8")
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.DOTALL | re.MULTILINE)


def binding_flags(*bindings):
    return [f"--gin_bindings={binding}" for binding in bindings]


def run_python(*arguments, cwd=ROOT, **variables):
    """Runs a new interpreter, which takes seconds. Its `tests` package is this one."""
    return subprocess.run(
        [sys.executable, *map(str, arguments)],
        cwd=cwd,
        env={**os.environ, **variables},
        capture_output=True,
        text=True,
        timeout=600,
    )


def step(environments, observations, actions):
    """Steps a run's host environments, which show such `observations`. Returns the episodes."""
    flags = np.zeros((2, environments.num_envs), bool)
    result = TimeStep(np.float32(flags[0]), *flags, *map(copy.deepcopy, [observations] * 2))
    return environments.step_into(result, actions)


def trees_equal(first, second):
    (a, a_shape), (b, b_shape) = jax.tree.flatten(first), jax.tree.flatten(second)
    return a_shape == b_shape and all(map(np.array_equal, a, b))
