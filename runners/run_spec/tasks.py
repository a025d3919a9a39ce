"""A run's task: the environment that scores it, with the arguments that it was made with."""

import contextlib
import json
import re
from collections.abc import Iterable, Mapping
from typing import Any

import gymnasium

from runners.environments.gym import with_version
from runners.gin_config import frozen
from runners.run_spec.changes import UNSET
from runners.run_spec.spec import RunSpec

ATARI_GAME = "create_atari_environment.game_name"
_FACTORIES = re.compile(r"^create_(game|(gym|atari|pettingzoo)_environment)\.")
_VERSION = "create_gym_environment.version"
_CHOOSERS = (".environment_name", ".game_name", _VERSION)
_DEFAULTS = {
    **dict.fromkeys(("reset_options", "seed_range", "reset_pool_period"), "None"),
    **{"backend": "'gymnasium'", "wrappers": "[]", "against_random": "False"},
    **{"Opponent.policy": "'random'", "Opponent.opening_moves": "0"},
    "Runner.max_steps_per_episode": "None",
}
# These change what the learner is given or how fast it comes, and no return.
_OF_THE_METHOD = ("terminal_on_life_loss", "reset_pool_period")


def environment_name(spec: RunSpec, in_training: bool = False) -> str:
    if spec.made_by_factory:
        return spec.made_by_factory["name"]
    factory = spec.runner.get("create_environment_fn") or ""
    return (
        chosen(chosen_by(spec, in_training))
        or factory.strip("@'")
        or ("dataset" if spec.dataset else "unnamed")
    )


def chosen_by(spec: RunSpec, in_training: bool = False) -> dict[str, str]:
    """Returns the bindings that give `environment_name`."""
    texts = spec.environment if in_training and spec.environment else spec.scored_environment
    return {k: v for k, v in frozen.with_macros_inlined(texts).items() if k.endswith(_CHOOSERS)}


def modules(spec: RunSpec) -> set[str]:
    """Returns the modules that the environments' ids name or are registered from."""
    found = set()
    for key, text in frozen.with_macros_inlined({**spec.environment, **spec.evaluation}).items():
        if key.endswith(".environment_name"):
            module, _, name = str(frozen.parse(text)).rpartition(":")
            maker = getattr(gymnasium.registry.get(name), "entry_point", None) or ""
            found |= {module, getattr(maker, "__module__", str(maker)).partition(":")[0]}
    return found - {""}


def arguments(spec: RunSpec) -> dict[str, str]:
    """Runs on one environment have one task if these are equal.

    Defaults are left out, so that an id and a function that makes the same agree. Evaluation plays
    a curriculum's last lesson, so only that counts.
    """
    found = _arguments(spec, spec.scored_environment)
    referred_to = _owners_named_in(found.values())
    for key, text in found.items():
        if lessons := found.get(f"{text[1:].removesuffix('()')}.lessons"):
            found[key] = repr(frozen.parse(lessons)[-1])
    if spec.dataset:
        found["dataset"] = spec.dataset["checksum"]
    found = {k: v for k, v in found.items() if k not in _OF_THE_METHOD and "Curriculum." not in k}
    unplayed = referred_to - _owners_named_in(found.values())
    return {k: v for k, v in sorted(found.items()) if k.rpartition(".")[0] not in unplayed}


def training_arguments(spec: RunSpec) -> dict[str, str]:
    """Returns the rest: how the training environment differs from the task."""
    of_task, own = arguments(spec), _arguments(spec, spec.environment or spec.scored_environment)
    only_in_task = of_task.keys() - own.keys() - {"dataset"}
    found = {key: text for key, text in own.items() if of_task.get(key) != text}
    return found | dict.fromkeys(sorted(only_in_task), UNSET)


def _owners_named_in(texts: Iterable[str]) -> set[str]:
    return {name for text in texts for name in re.findall(r"@([\w./]+)", text)}


def chosen(texts: Mapping[str, str]) -> str | None:
    """Returns the name of the environment that these bindings choose."""
    names = (frozen.parse(text) for key, text in texts.items() if key.endswith(_CHOOSERS[:2]))
    name, version = next(filter(None, names), None), frozen.parse(texts.get(_VERSION, "None"))
    return name and with_version(str(name), version)


def _arguments(spec: RunSpec, texts: Mapping[str, str]) -> dict[str, str]:
    name, texts = environment_name(spec), frozen.with_macros_inlined(texts)
    found = {
        _FACTORIES.sub("", key): _canonical(frozen.parse(text))
        for key, text in texts.items()
        if not key.endswith(_CHOOSERS)
    }
    if (other := chosen(texts)) not in (None, name):
        found["environment_name"] = repr(other)
    for key, text in {**spec.made_by_factory, **(spec.factory_arguments or {})}.items():
        with contextlib.suppress(ValueError):
            text = _canonical(json.loads(text))
        if key != "name":
            found[key.removeprefix("argument ")] = text
    factory = spec.runner.get("create_environment_fn")
    if factory and factory.strip("@'") not in (name, "<lambda>", "partial"):
        found["Runner.create_environment_fn"] = factory
    found["Runner.max_steps_per_episode"] = repr(spec.runner.get("max_steps_per_episode"))
    defaults = {**_DEFAULTS, "max_episode_steps": "None"}
    if registered := gymnasium.registry.get(name.rpartition(":")[2]):
        own = {**registered.kwargs, "max_episode_steps": registered.max_episode_steps}
        defaults |= {key: _canonical(value) for key, value in own.items()}
        found["wrappers"] = found.get("wrappers", "[]").replace("['TimeLimit']", "[]")
    return {k: v for k, v in found.items() if defaults.get(k) != v and k != "render_mode"}


def _canonical(value: Any) -> str:
    """Is the same for 1 and 1.0, for a list and a tuple, and for any order of a dict."""
    if isinstance(value, dict):
        return f"{{{', '.join(sorted(f'{k!r}: {_canonical(v)}' for k, v in value.items()))}}}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_canonical, value))}]"
    return repr(int(value) if isinstance(value, float) and value.is_integer() else value)
