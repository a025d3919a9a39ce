"""Chooses the preset that `train` starts from, and frees it from its own task and length."""

import re
from typing import NamedTuple

import gymnasium

from agents.agent import AGENTS, Agent
from runners.gin_config.files import PRESETS
from runners.gin_config.statements import Binding

_TASK = ("create_gym_environment.environment_name", "create_atari_environment.game_name")
# These fit only the preset's own task.
_OF_ITS_TASK = ("RainbowAgent.vmin", "HLGaussAgent.vmin")
_OF_PENDULUM = ("ReplayBuffer.replay_capacity",)
# A preset's rate falls to zero at its own last step, and a run from Python may go on past that.
_SCHEDULE_FLOOR = 0.1


class Preset(NamedTuple):
    path: str
    left_out: tuple[str, ...] = ()

    def adjust(self, bindings: list[Binding]) -> list[Binding]:
        """The preset's bindings get no notice if nothing uses them, since nobody typed them."""
        result = []
        for binding in bindings:
            if binding.file is None:
                result.append(binding)
            elif binding.key not in (*_TASK, *self.left_out):
                result.append(quiet := binding._replace(is_quiet=True))
                if binding.key == "LinearSchedule.start":
                    result.append(quiet._replace(name="end", value=binding.value * _SCHEDULE_FLOOR))
        return result


def atari_game(environment_id: str) -> tuple[str, bool] | None:
    """Returns the game that an id of ALE's names, and whether its actions are sticky."""
    match = re.fullmatch(r"ALE/(\w+)-v5|(\w+)NoFrameskip-v[04]", environment_id)
    return (match[1] or match[2], not environment_id.endswith("v4")) if match else None


def choose(
    cls: type[Agent], environment_id: str, backend: str | None = None, is_offline: bool = False
) -> Preset:
    """Prefers the task's own preset, then its suite's, then that of CartPole or Pendulum."""
    built_in = {own: name for name, own in AGENTS.items() if own.__module__.startswith("agents.")}
    agent = next((built_in[base] for base in cls.__mro__ if base in built_in), "")
    name = environment_id.rpartition(":")[2]
    is_mujoco = "mujoco" in str(getattr(gymnasium.registry.get(name), "entry_point", ""))
    task = re.sub(r"-v\d+$", "", name).lower()
    if atari_game(name):
        own = [f"atari/{agent}", "base/atari"]
    elif is_mujoco:
        own = [f"mujoco/{agent}", "base/mujoco"]
    elif name.endswith("-MinAtar") or (name.startswith("minatar-") and agent != "ppo"):
        own = [f"minatar/{agent}"]
    elif backend == "jumanji" and agent == "ppo":
        # The suite's own preset binds Snake's arguments.
        own = ["base/suite_ppo"]
    elif backend in ("brax", "playground", "pgx", "craftax", "xminigrid"):
        own = [f"{backend}/{agent}"]
    else:
        own = [f"classic/{agent}_{task}", f"goals/{agent}_{task}"] if task.isalpha() else []
    if is_offline:
        own = [f"offline/{agent}_{task if task.isalpha() else ''}", f"offline/{agent}", *own]
    candidates = [
        *(Preset(path) for path in own),
        Preset(f"classic/{agent}_cartpole", _OF_ITS_TASK),
        Preset(f"classic/{agent}_pendulum", _OF_PENDULUM),
        Preset("base/classic"),
    ]
    chosen = next(preset for preset in candidates if (PRESETS / f"{preset.path}.gin").is_file())
    return chosen._replace(path=f"configs/{chosen.path}.gin")
