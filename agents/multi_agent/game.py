"""How a game with several players looks to the loop: as one environment.

Its action is a Dict by player. Its observation holds each player's own, and four vectors with an
entry for each player in sorted order: who acts next, and the last step's rewards and endings.
"""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium.spaces import Box, Dict, MultiBinary, Space

PLAYERS, ACTS, REWARDS, TERMINATED, TRUNCATED = _KEYS = (
    "players",
    "acts",
    "rewards",
    "terminated",
    "truncated",
)


def observation_space(by_player: Mapping[str, Space[Any]]) -> Dict:
    count = len(by_player)
    flags = {key: MultiBinary(count) for key in (ACTS, TERMINATED, TRUNCATED)}
    return Dict({PLAYERS: Dict(dict(by_player)), REWARDS: Box(-np.inf, np.inf, (count,)), **flags})


def is_game(space: Space[Any]) -> bool:
    return isinstance(space, Dict) and set(space) == set(_KEYS)


def player_name(identifier: Any) -> str:
    """Returns a game's own name for a player in a form that can serve as a gin scope."""
    name = re.sub(r"\W", "_", str(identifier), flags=re.ASCII)
    return name if name.isidentifier() else f"player_{name}"


def keyed(name: str, player: str) -> str:
    """Returns the key of one player's number in the logs."""
    return f"{name}/{player}"
