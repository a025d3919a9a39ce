"""Turns the nested settings of a run.json into a task, an agent's name and flat gin bindings."""

import ast
from collections.abc import Iterator
from typing import Any, NamedTuple

from agents.policy import description
from runners.experiment.building import descriptions
from runners.reports import atari

# These decide how long and where a run goes on and how it is watched, not what it learns.
_INCIDENTAL = {
    "seed",
    "num_iterations",
    "target_return",
    "patience",
    "evaluates",
    "evaluation_steps",
    "evaluation_episodes",
    "log_every_n",
    "keep_policy_every",
    "callbacks",
    "hooks",
    "worker_processes",
    "envs_per_worker",
    "replay_on_host",
}
_OF_OLDER_RUNS = {"evaluation_mode": "greedy", "num_devices": 1, "overlap": False}
_DERIVED = ("observation_space", "action_space", "expert_steps", "expert_episodes")
_TASK_PARAMETERS = (".game_name", ".environment_name")
_VERSION, _ATARI_GAME = "create_gym_environment.version", "create_atari_environment.game_name"

Described = dict[str, Any]
# Where a setting lies, such as ('agent', 'optimizer', 'epsilon'), whatever the classes on the way.
Place = tuple[str, ...]


class Binding(NamedTuple):
    name: str
    value: str


def task_name(settings: Described) -> str:
    environment = descriptions.task_bindings(settings)
    for key, literal in environment.items():
        if key.endswith(_TASK_PARAMETERS) and (name := _text(literal)):
            if key == _ATARI_GAME:
                return atari.game_name(name)
            version = _text(environment.get(_VERSION, "None"))
            return f"{name}-{version}" if version and not name.endswith(version) else name
    return descriptions.environment_name(settings)


def flatten(settings: Described) -> dict[Place, Binding]:
    """Returns the settings that can change what is learnt, each object before its own fields."""
    runner = {**_OF_OLDER_RUNS, **settings["runner"]["fields"]}
    made = {k: v for k, v in settings.get("made_by_factory", {}).items() if k != "name"}
    found = [
        *((("environment", key), Binding(key, text)) for key, text in made.items()),
        *_in_agent(description.with_later_fields(settings["agent"])),
        *_in_fields(("runner",), "Runner", {k: runner[k] for k in runner if k not in _INCIDENTAL}),
        *_in_environments(descriptions.task_bindings(settings), settings["evaluation"]),
    ]
    return _tell_namesakes_apart(dict(found))


def incidental(settings: Described) -> list[Binding]:
    """Returns the settings that `flatten` leaves out: the task's name, the seed and the like."""
    fields = settings["runner"]["fields"]
    runner = {k: v for k, v in fields.items() if k in _INCIDENTAL and k != "evaluates"}
    task = descriptions.task_bindings(settings)
    return [
        *(Binding(k, v) for k, v in task.items() if k.endswith((*_TASK_PARAMETERS, _VERSION))),
        *(binding for _, binding in _in_fields(("runner",), "Runner", runner)),
    ]


def _in_agent(agent: Described) -> Iterator[tuple[Place, Binding]]:
    for player, owner, fields in descriptions.bindings_of(agent):
        place, scope = (("agent", player), f"{player}/") if player else (("agent",), "")
        if isinstance(fields, str):
            yield place, Binding(scope + owner, fields)
        else:
            yield from _in_fields(place, scope + owner, fields, scope)


def _in_fields(
    parent: Place, owner: str, fields: Described, scope: str = ""
) -> Iterator[tuple[Place, Binding]]:
    for field, value in fields.items():
        if field.endswith(_DERIVED):
            continue
        place = (*parent, field)
        yield place, Binding(f"{owner}.{field}", _literal(value))
        parts = {place: value}
        if isinstance(value, list):
            parts = {(*parent, f"{field}[{index}]"): item for index, item in enumerate(value)}
        for inner, part in parts.items():
            if isinstance(part, dict) and "class" in part:
                yield from _in_fields(inner, scope + part["class"], part["fields"], scope)


def _in_environments(
    training: dict[str, str], evaluation: dict[str, str]
) -> Iterator[tuple[Place, Binding]]:
    own = {k: v for k, v in evaluation.items() if training.get(k.removeprefix("eval/")) != v}
    for key, literal in {**training, **own}.items():
        if key in own or not key.endswith((*_TASK_PARAMETERS, _VERSION)):
            yield ("environment", key), Binding(key, literal)


def _tell_namesakes_apart(bindings: dict[Place, Binding]) -> dict[Place, Binding]:
    """An actor's and a critic's Adam share a name, so unequal ones get their field as a scope."""
    values: dict[str, set[str]] = {}
    for name, value in bindings.values():
        values.setdefault(name, set()).add(value)
    return {
        place: Binding(f"{place[-2]}/{name}" if len(values[name]) > 1 else name, value)
        for place, (name, value) in bindings.items()
    }


def _literal(value: Any) -> str:
    if isinstance(value, list):
        return f"[{', '.join(map(_literal, value))}]"
    if isinstance(value, dict):
        return f"@{value['class']}" if "class" in value else str(value.get("constant", value))
    return repr(value)


def _text(literal: str) -> str | None:
    try:
        value = ast.literal_eval(literal)
    except (ValueError, SyntaxError):
        return literal  # A macro or a reference.
    return None if value is None else str(value)
