"""Moves an action mask from `info` or `action_masks()` into the observation, where agents look."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium.spaces import Dict, MultiBinary, Space
from numpy.typing import NDArray

from agents import spaces
from agents.components.actions import ActionLayout
from agents.errors import InputError
from agents.spaces import MASK, join_mask
from replay_memory.records import Tree
from runners.environments.host import wrappers

# What Stable-Baselines3's MaskablePPO calls.
METHOD = "action_masks"


def of_method(env: Any) -> Any:
    """Returns what `action_masks` gives now, as a method or an attribute, or None without one."""
    found = wrappers.attribute(env, METHOD)
    return found() if callable(found) else found


def flags(mask: Any) -> NDArray[np.bool_]:
    try:
        return np.asarray(join_mask(mask), float).ravel() != 0
    except (TypeError, ValueError):
        raise InputError(
            f"An action mask must hold a flag for each choice, not {mask!r}."
        ) from None


def sized(mask: Any, size: int) -> NDArray[np.bool_]:
    if (found := flags(mask)).size != size:
        raise InputError(
            f"An action mask has {found.size} flags, but the first had {size}. Give one flag for "
            "each choice."
        )
    return found


def refuse_late_mask(*given: Any) -> None:
    if any(mask is not None for mask in given):
        raise InputError(
            "The environment gives an action_mask in a step's info, but not in reset's. Give it in "
            "both, so that the first action is legal too."
        )


def space_with_mask(space: Space[Any], mask: Any) -> Dict:
    parts = space.spaces if isinstance(space, Dict) else {"observation": space}
    return Dict({**parts, MASK: MultiBinary(flags(mask).size)})


def with_mask(space: Space[Any], observation: Tree, mask: Any) -> dict[str, Tree]:
    """`space` is the environment's own."""
    has_keys = isinstance(space, Dict) and isinstance(observation, Mapping)
    return {**(observation if has_keys else {"observation": observation}), MASK: flags(mask)}


def random_action(observation_space: Space[Any], space: Space[Any], observation: Tree) -> Any:
    """Draws from the action `space` what the mask allows. Returns None if that is nothing."""
    if not spaces.has_mask(observation_space):
        return space.sample()
    legal = np.split(np.ravel(observation[MASK]), np.cumsum(ActionLayout(space).branches)[:-1])
    if not all(map(np.any, legal)):
        return None
    choices = (space.np_random.choice(np.flatnonzero(branch)) for branch in legal)

    def draw(leaf: Any) -> Any:
        if not (count := len(ActionLayout(leaf).branches)):
            return leaf.sample()
        chosen = np.reshape([next(choices) for _ in range(count)], leaf.shape)
        return chosen + getattr(leaf, "start", 0)

    return spaces.as_sample(space, spaces.map_leaves(draw, space))
