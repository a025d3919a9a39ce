"""Reads a described agent, which may be a team or a wrapper, back into what was bound for it."""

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
