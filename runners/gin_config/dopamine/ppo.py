"""The settings of Dopamine's PPO that each follow from several of its bindings."""

from collections.abc import Callable
from typing import Any

from agents.settings import Count, normalise
from runners.gin_config.dopamine.vocabulary import JAX_OPTIMIZERS, Built, Defaults

# Gives the last value that a parameter of this name was bound to, or the default.
Setting = Callable[[str, Any], Any]


def implied(setting: Setting, is_atari: bool) -> Defaults:
    defaults: Defaults = {}
    if setting("clip_critic_loss", True):
        defaults["PPOAgent.value_clip_range"] = setting("epsilon", 0.2)
    if setting("anneal_learning_rate", False):
        defaults |= _annealing(setting)
    if setting("use_ppo_preprocessing", False) and is_atari:
        defaults["create_atari_environment.max_noops"] = 30
        defaults["create_atari_environment.terminal_on_life_loss"] = True
    # Dopamine wraps only the environments of the old Gym, and then leaves their time limit on.
    elif setting("use_ppo_preprocessing", False) and setting("use_legacy_gym", False):
        defaults["PPOAgent.normalize_observations"] = True
        defaults["PPOAgent.normalize_rewards"] = True
        defaults["create_gym_environment.max_episode_steps"] = None
    return defaults


def _annealing(setting: Setting) -> Defaults:
    """Dopamine's schedule counts updates, and ours counts environment steps."""

    def count(name: str, default: int) -> int:
        return int(normalise(name, Count, setting(name, default)))

    rollout = count("update_period", 2_048)
    updates = count("num_epochs", 10) * max(rollout // count("batch_size", 64), 1)
    return {
        **dict.fromkeys(
            ["Adam.learning_rate", "RMSProp.learning_rate"], Built("LinearSchedule", {})
        ),
        "LinearSchedule.start": JAX_OPTIMIZERS["adam"].defaults["Adam.learning_rate"],
        "LinearSchedule.steps": max(count("anneal_steps", 1_000_000) * rollout // updates, 1),
    }
