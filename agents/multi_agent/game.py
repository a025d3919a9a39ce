"""How a game with several players looks to the loop: as one environment.

Its action is a Dict by player. Its observation holds each player's own, and three vectors with an
entry for each player in sorted order: who acts next, and the last step's two kinds of ending. Its
rewards are in that order too. A compiled game may add its global state and, if the players take
turns, the place in that order of the one to move.
"""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from gymnasium.spaces import Dict, MultiBinary, Space

PLAYERS, ACTS, TERMINATED, TRUNCATED = _KEYS = ("players", "acts", "terminated", "truncated")
STATE, MOVER = "state", "current_player"


def observation_space(own: Mapping[str, Space[Any]], **optional: Space[Any]) -> Dict:
    flags = {key: MultiBinary(len(own)) for key in (ACTS, TERMINATED, TRUNCATED)}
    return Dict({PLAYERS: Dict(dict(own)), **flags, **optional})


def is_game(space: Space[Any]) -> bool:
    return isinstance(space, Dict) and set(space) - {STATE, MOVER} == set(_KEYS)


def player_name(identifier: Any) -> str:
    """Returns a game's own name for a player in a form that can serve as a gin scope."""
    name = re.sub(r"\W", "_", str(identifier), flags=re.ASCII)
    return name if name.isidentifier() else f"player_{name}"


def keyed(name: str, player: str) -> str:
    """Returns the key of one player's number in the logs."""
    return f"{name}/{player}"


def by_player(name: str, records: Iterable[Mapping[str, float]]) -> dict[str, list[float]]:
    """Collects each player's values of one number, from records whose keys are `keyed`."""
    prefix, found = keyed(name, ""), dict[str, list[float]]()
    for record in records:
        for key, value in record.items():
            if key.startswith(prefix):
                found.setdefault(key.removeprefix(prefix), []).append(value)
    return dict(sorted(found.items()))
