"""Reads a described agent, which may be a team or a wrapper, back into what was bound for it."""

import ast
import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

Described = dict[str, Any]


class Bound(NamedTuple):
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


def bindings_of(agent: Described, player: str | None = None) -> Iterator[Bound]:
    fields = dict(agent["fields"])
    if agent["class"] == "Wrapper":
        yield from bindings_of(fields.pop("agent"), player)
        yield Bound(player, "create_agent", fields)
    elif agent["class"] == "Team":
        for seat in fields["seats"]:
            yield from _of_seat(dict(seat["fields"]))
    else:
        yield Bound(player, agent["class"], fields)


def _of_seat(fields: Described) -> Iterator[Bound]:
    player, agent = fields.pop("name"), fields.pop("agent")
    if agent:
        yield Bound(player, "create_agent.agent_name", agent_name(agent))
        yield from bindings_of(agent, player)
    yield Bound(player, "Player", fields)


def environment_name(run: Described) -> str:
    """Takes the description of a whole run."""
    if made := run.get("made_by_factory"):
        return str(made["name"])
    for key, literal in task_bindings(run).items():
        if key.endswith((".environment_name", ".game_name")) and literal != "None":
            return str(literal.strip("'\""))
    fields = run["runner"]["fields"]
    name = fields.get("create_environment_fn") or " + ".join(fields.get("dataset", ()))
    return str(name or "unnamed").strip("@'")


def task_bindings(run: Described) -> dict[str, str]:
    """Returns those of the training environment or, as an offline run has none, of evaluation's."""
    if "dataset" not in run:
        return dict(run["environment"])
    return {key.removeprefix("eval/"): literal for key, literal in run["evaluation"].items()}


def flat_settings(run: Described) -> dict[str, Any]:
    """Returns a run's settings by the names that `train` takes, as in 'optimizer.epsilon'."""
    found = {"agent": agent_name(run["agent"]), "environment": environment_name(run)}
    for player, _, values in bindings_of(run["agent"]):
        prefix = f"{player}/" if player else ""
        found |= {prefix + "agent": values} if isinstance(values, str) else _flat(prefix, values)
    found |= _flat("", run["runner"]["fields"])
    for key, literal in run["environment"].items():
        found[key] = literal
        with contextlib.suppress(SyntaxError, ValueError):
            found[key] = ast.literal_eval(literal)
    return found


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
