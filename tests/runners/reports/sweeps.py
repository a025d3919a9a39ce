"""Writes runs' folders without training."""

import json
import os
from pathlib import Path

import pytest


def described(name, /, **fields):
    return {"class": name, "fields": fields}


def dqn(name="DQNAgent", learning_rate=0.001, **fields):
    optimizer = described("Adam", learning_rate=learning_rate, epsilon=1e-8)
    return described(name, **{"gamma": 0.99, "optimizer": optimizer, **fields})


def write_run(folder, returns=(1.0,), agent=None, task="CartPole-v1", seed=0, **runner):
    """A task with no version in its name is an Atari game. An iteration is 100 steps."""
    key = "gym_environment.environment_name" if "-v" in task else "atari_environment.game_name"
    environment = {f"create_{key}": repr(task)}
    settings = {
        "runner": described("Runner", **{"seed": seed, "num_iterations": 3, **runner}),
        "agent": agent or dqn(),
        "environment": environment,
        "evaluation": {f"eval/{name}": value for name, value in environment.items()},
    }
    lines = [
        {
            "iteration": index,
            "env_steps": 100 * (index + 1),
            "train_return": -1.0,
            "eval_return": value,
            "steps_per_second": 100 / (seed + 1),
            "wall_seconds": (index + 1) * (seed + 1),
            "loss": 0.5 if index else None,
        }
        for index, value in enumerate(returns)
    ]
    folder.mkdir(parents=True)
    (folder / "run.json").write_text(json.dumps({"format_version": 1, "settings": settings}))
    if lines:
        (folder / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    return folder


def write_seeds(folder, scores, **more):
    for seed, score in enumerate(scores):
        write_run(folder / f"seed_{seed}", [score] * 3, seed=seed, **more)


def write_baselines(path, **curves_by_agent):
    rows = [
        {"Iteration": iteration, "Value": value, "Agent": agent}
        for agent, curves in curves_by_agent.items()
        for curve in curves
        for iteration, value in enumerate(curve)
    ]
    path.write_text(json.dumps(rows))
    return path


def published_baselines(name="dopamine_baselines"):
    folder = Path(os.environ.get("LEVODOPA_DATA", ""), name)
    if not folder.is_dir():
        pytest.skip(f"LEVODOPA_DATA holds no {name}.")
    return folder


def write_two_agents(folder):
    """PPO is clearly ahead on A-v0, DQN on B-v0, and neither on C-v0. Each has four seeds."""
    ends = {"A-v0": (100, 400), "B-v0": (-100, -300), "C-v0": (50, 55)}
    for task, both in ends.items():
        for name, end in zip(("DQNAgent", "PPOAgent"), both, strict=True):
            for seed, offset in enumerate((0, 11.111, 22.222, 43.333)):
                returns = [0, end / 2, *[end + offset] * 3]
                agent = dqn(name, learning_rate=0.25 if task == "B-v0" else 0.001)
                write_run(folder / task / name / str(seed), returns, agent, task, seed)
    return folder


def write_long_labels(folder, groups=12):
    for index in range(groups):
        name = f"AnAgentWithARatherLongName{index}, Adam.learning_rate=0.0003, MLP.sizes=[256, 256]"
        write_seeds(folder / str(index), [index, index + 1, index + 3], agent=dqn(name))
    return folder
