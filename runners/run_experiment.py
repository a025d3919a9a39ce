"""The Python entry points: load gin configs, then build a runner and run it."""

import runners.hooks  # noqa: F401 (It registers them with gin.)
from runners.environments.atari import create_atari_environment
from runners.environments.compiled.protocol import JaxEnvironment, JaxGame
from runners.environments.games import Game, create_game
from runners.environments.gym import create_gym_environment
from runners.environments.host.wrappers import ResetWith
from runners.environments.petting_zoo import create_pettingzoo_environment
from runners.experiment.building.agent import create_agent
from runners.experiment.runner import OfflineRunner, Runner, TrainRunner, create_runner
from runners.gin_config.parsing import load_gin_configs

__all__ = [
    "Game",
    "JaxEnvironment",
    "JaxGame",
    "OfflineRunner",
    "ResetWith",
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
