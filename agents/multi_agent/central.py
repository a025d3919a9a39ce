"""What a central critic reads beside its player's observation: the game's state, or else all views.

It is one more key of that observation, which the actor does not see.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium.spaces import Box, Dict, Space

from agents import spaces
from agents.errors import InputError
from agents.multi_agent import game
from agents.networks.observations import preprocess, visible
from agents.networks.torsos import side_by_side
from replay_memory.records import Tree

CENTRAL, _OWN = "central", "observation"


def is_used_by(agent: Any) -> bool:
    return bool(getattr(agent, "central_critic", False))


def widen_space(own: Space[Any], of_game: Any) -> Dict:
    parts = dict(own.spaces) if isinstance(own, Dict) else {_OWN: own}
    if CENTRAL in parts:
        raise InputError(f"central_critic adds the key {CENTRAL!r} to {own}. Rename that one.")
    if game.STATE in of_game.spaces:
        return Dict({**parts, CENTRAL: of_game[game.STATE]})
    views = of_game[game.PLAYERS]
    if spaces.has_image(views):
        return Dict({**parts, CENTRAL: Dict({n: visible(view) for n, view in views.items()})})
    joined = jax.eval_shape(lambda: _joined(views, spaces.zeros(views, 1)))
    return Dict({**parts, CENTRAL: Box(-np.inf, np.inf, joined.shape[1:])})


def widen(own: Tree, of_game: Any, observation: Tree) -> dict[str, Tree]:
    """`own` are some players' [seat, env] observations, and `observation` is the game's."""
    views, seen = of_game[game.PLAYERS], observation[game.PLAYERS]
    if game.STATE in observation:
        central = observation[game.STATE]
    elif spaces.has_image(views):
        central = {n: spaces.map_leaves(lambda _, x: x, visible(views[n]), seen[n]) for n in views}
    else:
        central = _joined(views, seen)
    seats = spaces.batch_size(own)
    central = jax.tree.map(lambda leaf: jnp.broadcast_to(leaf, (seats, *leaf.shape)), central)
    return {**(own if isinstance(own, dict) else {_OWN: own}), CENTRAL: central}


def _joined(views: Any, seen: Tree) -> jax.Array:
    """One array, so that neither the ring nor the network grows a part for each player."""
    return side_by_side([preprocess(views[name], 1, seen[name]) for name in sorted(views)])
