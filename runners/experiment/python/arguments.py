"""Turns the arguments of `train` into gin bindings and a `Runner`'s own arguments."""

import functools
from collections.abc import Mapping
from typing import Any

from agents.agent import AGENTS, Agent
from agents.errors import InputError, nearest, suggest
from agents.settings import annotations, gin_internals, inheritance
from agents.settings.settings import without_bindings
from runners.environments.factories import Factory
from runners.environments.gym import create_gym_environment
from runners.experiment.building import resolving
from runners.experiment.python import presets
from runners.experiment.run_settings import OfflineSettings, RunSettings
from runners.gin_config import bindings, suggestions
from runners.gin_config.statements import Binding, selector_of

_OWN_ARGUMENTS = ("steps", "dataset", "backend", "environment_options", "gin_files", "gin_bindings")
_CHOSEN_OTHERWISE = ("create_agent_fn", "create_environment_fn")
_ATARI = ("game_name", "sticky_actions")
_CHOOSERS = {
    "create_atari_environment": "game_name",
    "create_game": "game_name",
    "create_pettingzoo_environment": "environment_name",
}


def agent_class(agent: Any) -> type[Agent]:
    if isinstance(agent, str):
        if agent not in AGENTS:
            by_class = {cls.__name__: name for name, cls in AGENTS.items()}
            cure = suggest(by_class.get(agent, agent), AGENTS)
            raise InputError(f"There is no agent called {agent!r}. {cure}")
        return AGENTS[agent]
    if not (isinstance(agent, type) and issubclass(agent, Agent)):
        raise InputError(
            f"train takes an agent's class or name, not a {type(agent).__name__}. Pass its "
            "settings beside it, as in train(PPOAgent, 'CartPole-v1', steps=50_000, gamma=0.98)."
        )
    if resolving.configurable_selector(agent) is None:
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
    of_agent = set(bindings.parameters(str(resolving.configurable_selector(cls))))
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
    bind(selector_of("create_agent"), {"agent_name": resolving.name_of(cls)})
    bind(str(resolving.configurable_selector(cls)), settings)


def bind_environment(
    environment: str | Factory, backend: str | None, options: Mapping[str, Any]
) -> Factory | None:
    """Returns the `create_environment_fn`, unless bindings alone make the environment."""
    if callable(environment):
        if backend is not None:
            raise InputError(
                "`backend` goes with an id. A factory makes its own kind: leave it out."
            )
        return functools.partial(environment, **options) if options else environment
    for owner, name in _CHOOSERS.items():
        bind(selector_of(owner), {name: None})
    if game := presets.atari_game(environment):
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


def _cure(name: str, known: list[str]) -> str:
    if elsewhere := suggestions.elsewhere(Binding("", "", name, None), name):
        return f"{elsewhere} Pass that in gin_bindings, or pass the whole object."
    match = nearest(name, known)
    return f"Did you mean {match!r}?" if match else "docs/reference.md lists them."
