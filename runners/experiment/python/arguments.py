"""Turns the arguments of `train` into a preset, gin bindings and a runner's own arguments."""

import functools
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import gymnasium
import numpy as np

from agents.agent import AGENTS, LEARNERS, Agent
from agents.errors import InputError, nearest, suggest
from agents.settings import annotations, gin_internals, inheritance
from agents.settings.settings import without_bindings
from runners.environments.factories import Factory
from runners.environments.gym import create_gym_environment
from runners.experiment.building import build
from runners.experiment.run_settings import OfflineSettings, RunSettings
from runners.gin_config import bindings, suggestions
from runners.gin_config.bindings import Binding, selector_of
from runners.gin_config.files import PRESETS

_TASK = ("create_gym_environment.environment_name", "create_atari_environment.game_name")
# These fit only the preset's own task.
_OF_ITS_TASK = ("RainbowAgent.vmin", "HLGaussAgent.vmin")
_OF_PENDULUM = ("ReplayBuffer.replay_capacity",)
# A run from Python may always go on, so its rate follows the preset's length and stays above zero.
_RATE, _SCHEDULE_FLOOR = "LinearSchedule.start", 0.1
_OWN_ARGUMENTS = ("steps", "dataset", "backend", "environment_options", "gin_files", "gin_bindings")
_CHOSEN_OTHERWISE = ("create_agent_fn", "create_environment_fn")
_ATARI = ("game_name", "sticky_actions")
_CHOOSERS = {
    "create_atari_environment": "game_name",
    "create_game": "game_name",
    "create_pettingzoo_environment": "environment_name",
}


class Preset(NamedTuple):
    path: str
    left_out: tuple[str, ...] = ()

    def adjust(self, bindings: list[Binding], has_length: bool = False) -> list[Binding]:
        """The preset's bindings get no notice if nothing uses them, since nobody typed them.

        If the run `has_length`, the user has said where its schedules end.
        """
        own = {binding.key: binding for binding in bindings if binding.file}
        result = []
        has_length = has_length or any(binding.name == "schedule_steps" for binding in bindings)
        if _RATE in own and not has_length:
            length = own["Runner.num_iterations"].value * own["Runner.training_steps"].value
            result.append(own[_RATE]._replace(name="steps", value=length, is_quiet=True))
        for binding in bindings:
            if binding.file is None:
                result.append(binding)
            elif binding.key not in (*_TASK, *self.left_out):
                result.append(quiet := binding._replace(is_quiet=True))
                if binding.key == _RATE:
                    result.append(quiet._replace(name="end", value=binding.value * _SCHEDULE_FLOOR))
        return result


def atari_game(environment_id: str) -> tuple[str, bool] | None:
    """Returns the game that an id of ALE's names, and whether its actions are sticky."""
    match = re.fullmatch(r"ALE/(\w+)-v5|(\w+)NoFrameskip-v[04]", environment_id)
    return (match[1] or match[2], not environment_id.endswith("v4")) if match else None


def choose_preset(
    cls: type[Agent], environment_id: str, backend: str | None = None, is_offline: bool = False
) -> Preset:
    """Prefers the task's own preset, then its suite's, then that of CartPole or Pendulum."""
    known = AGENTS | LEARNERS
    built_in = {own: name for name, own in known.items() if own.__module__.startswith("agents.")}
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
    elif agent == "alpha_zero" or (backend == "pgx" and not re.match("minatar-|2048", name)):
        own = [f"self_play/{agent}_{task}" for task in (task, "connect_four", "tic_tac_toe")]
    elif backend == "jaxmarl" and agent == "ppo":
        # Other games' players have other names, and may not be alike.
        left_out = () if "simple_spread" in name else ("Player.shares_with",)
        return Preset("configs/jaxmarl/ippo.gin", left_out)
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


def agent_class(agent: Any) -> type[Agent]:
    if isinstance(agent, str):
        if agent not in (known := AGENTS | LEARNERS):
            by_class = {cls.__name__: name for name, cls in known.items()}
            cure = suggest(by_class.get(agent, agent), known)
            raise InputError(f"There is no agent called {agent!r}. {cure}")
        return known[agent]
    if not (isinstance(agent, type) and issubclass(agent, Agent)):
        raise InputError(
            f"train takes an agent's class or name, not a {type(agent).__name__}. Pass its "
            "settings beside it, as in train(PPOAgent, 'CartPole-v1', steps=50_000, gamma=0.98)."
        )
    if build.configurable_selector(agent) is None:
        raise InputError(f"Decorate {agent.__name__} with @agents.register_agent('a_name').")
    return agent


def check_environment(environment: Any) -> None:
    is_instance = hasattr(environment, "step") and not isinstance(environment, type)
    if is_instance or not (isinstance(environment, str) or callable(environment)):
        raise InputError(
            f"train takes an environment's id or a factory, not a {type(environment).__name__}, "
            "since a run opens several. Pass 'CartPole-v1', say, or `lambda: MyEnvironment()`."
        )


def split(
    cls: type[Agent], settings: Mapping[str, Any], is_offline: bool
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns the runner's settings and the agent's. Call it under an empty gin config."""
    of_runner = set(annotations(OfflineSettings if is_offline else RunSettings)) - set(
        _CHOSEN_OTHERWISE
    )
    of_agent = set(bindings.parameters(str(build.configurable_selector(cls))))
    for name in settings:
        if name not in of_runner | of_agent:
            cure = _cure(name, [*of_runner, *of_agent, *_OWN_ARGUMENTS])
            raise InputError(f"Neither Runner nor {cls.__name__} has a setting {name!r}. {cure}")
    return (
        {name: value for name, value in settings.items() if name in of_runner},
        {name: without_bindings(settings[name]) for name in settings if name not in of_runner},
    )


def bind(selector: str, values: Mapping[str, Any]) -> None:
    """These outrank all other bindings."""
    for name, value in values.items():
        origin = inheritance.Origin(is_on_command_line=True, is_quiet=True)
        inheritance.bind(("", selector), name, value, origin)


def bind_agent(cls: type[Agent], settings: Mapping[str, Any]) -> None:
    bind(selector_of("create_agent"), {"agent_name": build.name_of(cls)})
    bind(str(build.configurable_selector(cls)), settings)


def bind_environment(
    environment: str | Factory, backend: str | None, options: Mapping[str, Any]
) -> Factory | None:
    """Returns the `create_environment_fn`, unless bindings alone make the environment."""
    if not isinstance(options, Mapping):
        raise InputError(f"environment_options takes a dict, not a {type(options).__name__}.")
    options = {name: _without_numpy_scalars(value) for name, value in options.items()}
    if callable(environment):
        if backend is not None:
            raise InputError(
                "`backend` goes with an id. A factory makes its own kind: leave it out."
            )
        return functools.partial(environment, **options) if options else environment
    for owner, name in _CHOOSERS.items():
        bind(selector_of(owner), {name: None})
    if game := atari_game(environment):
        owner, chosen = "create_atari_environment", dict(zip(_ATARI, game, strict=True))
        if backend not in (None, "gymnasium"):
            raise InputError(f"{environment} has no backend {backend!r}. Leave that out.")
        known = bindings.parameters(selector_of(owner))
        if unknown := sorted(set(options) - set(known)):
            raise InputError(f"{owner} has no option {unknown[0]!r}. {suggest(unknown[0], known)}")
    else:
        owner, chosen = "create_gym_environment", {"environment_name": environment}
        chosen |= {} if backend is None else {"backend": backend}
    if all(map(gin_internals.is_literal, options.values())) or game:
        bind(selector_of(owner), {**chosen, **options})
        return None
    # A policy file could not name such an option, so it must not seem to know its environment.
    return functools.partial(create_gym_environment, **chosen, **options)


def _without_numpy_scalars(value: Any) -> Any:
    """Gin has no text for those, so the run's files could not name its environment."""
    if type(value) in (list, tuple):
        return type(value)(map(_without_numpy_scalars, value))
    if type(value) is dict:
        return dict(map(_without_numpy_scalars, value.items()))
    return value.item() if isinstance(value, np.generic | np.ndarray) and not value.ndim else value


def _cure(name: str, known: list[str]) -> str:
    if elsewhere := suggestions.elsewhere(Binding("", "", name, None), name):
        return f"{elsewhere} Pass that in gin_bindings, or pass the whole object."
    match = nearest(name, known)
    return f"Did you mean {match!r}?" if match else "docs/reference.md lists them."
