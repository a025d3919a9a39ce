"""The Python entry points: load gin configs, then build a runner and run it."""

import os
from collections.abc import Callable, Sequence
from typing import Any, Literal

import gin

from agents.settings import checked
from runners.agent_factory import create_agent
from runners.environments.atari import create_atari_environment
from runners.environments.games import Game, create_game
from runners.environments.gym import create_gym_environment
from runners.environments.petting_zoo import create_pettingzoo_environment
from runners.gin_config import parsing
from runners.runner import Runner, TrainRunner

__all__ = [
    "Game",
    "Runner",
    "TrainRunner",
    "create_agent",
    "create_atari_environment",
    "create_game",
    "create_gym_environment",
    "create_pettingzoo_environment",
    "create_runner",
    "load_gin_configs",
]


def load_gin_configs(
    gin_files: Sequence[str | os.PathLike[str]], gin_bindings: Sequence[str] = ()
) -> None:
    """Replaces gin's config with these files, and then these bindings. Later ones win."""
    if isinstance(gin_files, str | os.PathLike):
        gin_files = [gin_files]
    files = [os.fspath(file) for file in gin_files or ()]
    with parsing.fresh_config():
        gin.parse_config_files_and_bindings(files, bindings=gin_bindings, skip_unknown=False)


@gin.configurable(allowlist=["schedule"])
@checked
def create_runner(
    base_dir: Any = None,
    create_agent_fn: Callable[..., Any] | None = None,
    schedule: Literal[
        "continuous_train_and_eval", "continuous_train"
    ] = "continuous_train_and_eval",
) -> Runner:
    """Creates a `Runner`, or for the schedule 'continuous_train' a `TrainRunner`."""
    given = {"base_dir": base_dir, "create_agent_fn": create_agent_fn}
    cls = TrainRunner if schedule == "continuous_train" else Runner
    runner: Runner = cls(**{name: value for name, value in given.items() if value is not None})
    return runner
