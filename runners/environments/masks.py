"""Moves an action mask from `info` into the observation, where agents look for it."""

from typing import Any

import numpy as np
from gymnasium.spaces import Dict, MultiBinary, Space

from agents.spaces import MASK, join_mask
from replay_memory.records import Tree


def space_with_mask(space: Space[Any], mask: Any) -> Dict:
    parts = space.spaces if isinstance(space, Dict) else {"observation": space}
    return Dict({**parts, MASK: MultiBinary(np.size(join_mask(mask)))})


def with_mask(space: Space[Any], observation: Tree, mask: Any) -> dict[str, Tree]:
    """`space` is the environment's own."""
    return {
        **(observation if isinstance(space, Dict) else {"observation": observation}),
        MASK: np.ravel(join_mask(mask)) != 0,
    }
