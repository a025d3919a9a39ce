"""A run's settings one by one: by the names that `train` takes, and by gin's for a report."""

import copy
import inspect
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from agents.errors import shorten
from agents.policy import description
from agents.settings import gin_internals
from runners.gin_config import bindings, frozen
from runners.run_spec import tasks
from runners.run_spec.spec import INCIDENTAL, Described, RunSpec

_DERIVED = (
    "observation_space",
    "action_space",
    "expert_steps",
    "expert_episodes",
    "expert_checksum",
)
_OF_THE_TASK = ("create_environment_fn", "max_steps_per_episode")

# Where a setting lies, such as ('agent', 'optimizer', 'epsilon'), whatever the classes on the way.
Place = tuple[str, ...]


class Setting(NamedTuple):
    name: str
    value: str


class _Bound(NamedTuple):
    """The fields of the configurable `name`, or the value of the parameter `name`."""

    player: str | None
    name: str
    values: Described | str


def agent_name(agent: Described) -> str:
    if agent["class"] == "Wrapper":
        return agent_name(agent["fields"]["agent"])
    if agent["class"] == "Team":
        players = (seat["fields"]["agent"] for seat in agent["fields"]["seats"])
        return " + ".join(dict.fromkeys(agent_name(player) for player in players if player))
    return str(agent["class"])


def environment_label(spec: RunSpec) -> str:
    """An offline run with no environment goes by its dataset."""
    if spec.dataset and not (spec.evaluation or spec.made_by_factory):
        return shorten(" + ".join(spec.runner["dataset"]))
    return tasks.environment_name(spec, in_training=True)


def by_keyword(spec: RunSpec) -> dict[str, Any]:
    """Returns plain values, by names such as 'optimizer.epsilon'."""
    found = {"agent": agent_name(spec.agent), "environment": environment_label(spec)}
    for player, _, values in _bound_for(spec.agent):
        prefix = f"{player}/" if player else ""
        found |= {prefix + "agent": values} if isinstance(values, str) else _flat(prefix, values)
    found |= spec.runner
    for key, text in {**frozen.with_macros_inlined(spec.environment), **spec.own_bindings}.items():
        found[key] = text if any(frozen.references_in(value := frozen.parse(text))) else value
    return found


def of_method(spec: RunSpec) -> dict[Place, Setting]:
    """Returns what tells runs on one task apart, each object before its own fields.

    A file that the run learns from has its checksum as its value. See `contents`.
    """
    runner = {k: v for k, v in spec.runner.items() if k not in (*INCIDENTAL, *_OF_THE_TASK)}
    texts = tasks.training_arguments(spec) | dict(spec.own_bindings)
    if spec.runner.get("task_name"):
        texts = {"environment": tasks.environment_name(spec), **tasks.arguments(spec), **texts}
    found = dict(_in_agent(_without_unused(spec))) | dict(_in_fields(("runner",), "Runner", runner))
    found |= {("environment", key): Setting(key, text) for key, text in texts.items()}
    checksums = {key: checksum for key, (checksum, _) in contents(spec).items()}
    found = {at: Setting(name, checksums.get(name, value)) for at, (name, value) in found.items()}
    return _tell_namesakes_apart(found)


def incidental(spec: RunSpec) -> list[Setting]:
    """Returns the settings that `of_method` leaves out: the task's, the seed and the like."""
    runner = {k: v for k, v in spec.runner.items() if k in INCIDENTAL and k != "evaluates"}
    of_task = {**tasks.chosen_by(spec), **tasks.arguments(spec)}
    return [
        *(Setting(key, text) for key, text in of_task.items()),
        *(setting for _, setting in _in_fields(("runner",), "Runner", runner)),
    ]


def contents(spec: RunSpec) -> dict[str, tuple[str, str]]:
    """Returns the checksum and the path of the datasets and policies that it learns from."""
    paths = {"Runner.initial_policy": repr(spec.runner.get("initial_policy"))}
    paths |= dict(setting for _, setting in _in_agent(spec.agent))
    checksums = dict(spec.checksums)
    if "Demonstrations.source" in paths:
        checksums["Demonstrations.source"] = spec.agent["fields"]["expert_checksum"]
    if spec.dataset:
        checksums["dataset"] = spec.dataset["checksum"]
        paths["dataset"] = " + ".join(map(repr, spec.runner["dataset"]))
    return {key: (checksum, paths[key]) for key, checksum in checksums.items() if checksum}


def own_bindings(
    config: frozen.FrozenConfig, agent: Described, environment_keys: Iterable[str]
) -> dict[str, str]:
    """Returns the bindings of the user's code that are not the agent's, a task's or a hook's."""

    def owner_of(name: str) -> str:
        return name.rpartition("/")[2].rpartition(".")[2]

    texts = frozen.with_macros_inlined(frozen.comparable_texts(config.texts))
    owners = {key: owner_of(key.rpartition(".")[0]) for key in (*texts, *environment_keys)}
    covered = {own["class"] for own in description.objects_in(agent)}
    covered |= {owners[key] for key in environment_keys}
    pending = [key for key in texts if key.endswith(("Runner.hooks", "Runner.callbacks"))]
    while pending:
        new = {
            owner_of(own.name) for own in frozen.references_in(frozen.parse(texts[pending.pop()]))
        }
        pending += [key for key in texts if owners[key] in new - covered]
        covered |= new
    return {k: v for k, v in texts.items() if owners[k] not in covered and _is_own_choice(k, v)}


def _without_unused(spec: RunSpec) -> Described:
    """Returns the agent with the default of each setting that has no effect."""
    agent = copy.deepcopy(spec.agent) if spec.unused else spec.agent
    for path, default in spec.unused.items():
        description.part_at(agent, path)["fields"][path.rpartition("/")[2]] = default
    return agent


def _is_own_choice(key: str, text: str) -> bool:
    owner, _, name = key.rpartition("/")[2].rpartition(".")
    if not bindings.is_registered(owner):
        return True
    called = gin_internals.CONFIGURABLES[bindings.selector_of(owner)].wrapped
    if bindings.is_built_in(called.__module__) or hasattr(called, "on_iteration"):
        return False
    parameter = inspect.signature(called).parameters.get(name)
    return parameter is None or repr(parameter.default) != text


def _bound_for(agent: Described, player: str | None = None) -> Iterator[_Bound]:
    """Reads an agent, which may be a team or a wrapper, back into what was bound for it."""
    fields = dict(agent["fields"])
    if agent["class"] == "Wrapper":
        yield from _bound_for(fields.pop("agent"), player)
        yield _Bound(player, "create_agent", fields)
    elif agent["class"] == "Team":
        for seat in (dict(seat["fields"]) for seat in fields["seats"]):
            player, own = seat.pop("name"), seat.pop("agent")
            if own:
                yield _Bound(player, "create_agent.agent_name", agent_name(own))
                yield from _bound_for(own, player)
            yield _Bound(player, "Player", seat)
    else:
        yield _Bound(player, agent["class"], fields)


def _flat(prefix: str, fields: Described) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for name, value in fields.items():
        if isinstance(value, list) and any(isinstance(item, dict) for item in value):
            found |= _flat(f"{prefix}{name}.", {str(i): item for i, item in enumerate(value)})
        elif not isinstance(value, dict):
            found[prefix + name] = value
        elif "class" in value:
            found |= {prefix + name: value["class"], **_flat(f"{prefix}{name}.", value["fields"])}
        elif label := value.get("constant") or value.get("function"):
            found[prefix + name] = label
    return found


def _in_agent(agent: Described) -> Iterator[tuple[Place, Setting]]:
    for player, owner, fields in _bound_for(agent):
        place, scope = (("agent", player), f"{player}/") if player else (("agent",), "")
        if isinstance(fields, str):
            yield place, Setting(scope + owner, fields)
        else:
            yield from _in_fields(place, scope + owner, fields, scope)


def _in_fields(
    parent: Place, owner: str, fields: Described, scope: str = ""
) -> Iterator[tuple[Place, Setting]]:
    for field, value in fields.items():
        if field.endswith(_DERIVED):
            continue
        place = (*parent, field)
        yield place, Setting(f"{owner}.{field}", _literal(value))
        parts = {place: value}
        if isinstance(value, list):
            parts = {(*parent, f"{field}[{index}]"): item for index, item in enumerate(value)}
        for inner, part in parts.items():
            if isinstance(part, dict) and "class" in part:
                yield from _in_fields(inner, scope + part["class"], part["fields"], scope)


def _tell_namesakes_apart(settings: dict[Place, Setting]) -> dict[Place, Setting]:
    """An actor's and a critic's Adam share a name, so unequal ones get their field as a scope."""
    values: dict[str, set[str]] = {}
    for name, value in settings.values():
        values.setdefault(name, set()).add(value)
    return {
        place: Setting(f"{place[-2]}/{name}" if len(values[name]) > 1 else name, value)
        for place, (name, value) in settings.items()
    }


def _literal(value: Any) -> str:
    if isinstance(value, list):
        return f"[{', '.join(map(_literal, value))}]"
    if isinstance(value, dict):
        return f"@{value['class']}" if "class" in value else str(value.get("constant", value))
    return repr(value)
