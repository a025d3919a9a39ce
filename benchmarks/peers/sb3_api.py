"""Builds and drives a model through the interface that Stable-Baselines3 and SBX share."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

from stable_baselines3.common.env_util import make_atari_env, make_vec_env
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.vec_env import VecEnv, VecFrameStack

from benchmarks.peers.timing import Advance, chunk_steps
from benchmarks.workloads import Settings


def start(
    library: ModuleType,
    activations: dict[str, Any],
    count_updates: Callable[[Any], int],
    settings: Settings,
) -> Advance:
    if "game_name" in settings:
        policy, network = "CnnPolicy", {}
    else:
        policy = "MlpPolicy"
        network = {
            "net_arch": list(settings["hidden_sizes"]),
            "activation_fn": activations[settings["activation"]],
        }
    model = getattr(library, settings["agent_name"].upper())(
        policy,
        _environment(settings),
        policy_kwargs=network,
        learning_rate=settings["learning_rate"],
        seed=0,
        **_agent_arguments(settings),
    )
    # Otherwise every call of `learn` makes a log folder.
    model.set_logger(Logger(folder=None, output_formats=[]))

    def advance() -> tuple[int, int]:
        model.learn(chunk_steps(settings), reset_num_timesteps=False, log_interval=None)
        return model.num_timesteps, count_updates(model)

    return advance


def _environment(settings: Settings) -> VecEnv:
    if "game_name" not in settings:
        return make_vec_env(settings["environment_name"], settings["num_envs"])
    # The wrappers skip frames, so the emulator must not.
    emulator = {"frameskip": 1, "repeat_action_probability": 0.25 * settings["sticky_actions"]}
    name = f"ale_py:ALE/{settings['game_name']}-v5"
    return VecFrameStack(make_atari_env(name, settings["num_envs"], env_kwargs=emulator), 4)


def _agent_arguments(settings: Settings) -> dict[str, Any]:
    if settings["agent_name"] == "ppo":
        return {
            "n_steps": settings["rollout_length"],
            "batch_size": settings["minibatch_size"],
            "n_epochs": settings["num_epochs"],
        }
    arguments = {
        "buffer_size": settings["replay_capacity"],
        "batch_size": settings["batch_size"],
        "learning_starts": settings["min_replay_history"],
        "train_freq": settings["update_period"] // settings["num_envs"],
        "gradient_steps": 1,
    }
    if settings["agent_name"] == "dqn":
        arguments |= {
            "target_update_interval": settings["target_update_period"],
            "exploration_initial_eps": settings["epsilon_train"],
            "exploration_final_eps": settings["epsilon_train"],
        }
    return arguments
