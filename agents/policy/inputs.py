"""Reads what a user passes to a policy: one observation or a batch, of frames or of stacks."""

import math
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from gymnasium.spaces import Box, Space
from numpy.typing import NDArray

from agents import spaces
from agents.agent import Agent
from agents.components.unknown_categories import blank
from agents.errors import InputError
from replay_memory.records import Tree


def usual_shape(agent: Agent) -> tuple[int, ...] | None:
    """Returns that of the observations, if each is one array of float32 and none is stacked."""
    space = agent.observation_space
    is_usual = isinstance(space, Box) and spaces.dtype_of(space) == np.float32
    return space.shape if is_usual and agent.stack_size == 1 else None


def read_usual(shape: tuple[int, ...] | None, observation: Any) -> NDArray[Any] | None:
    """Is a quick `as_batch` for one sound observation of the `usual_shape`, and else None."""
    if observation.__class__ is not np.ndarray or observation.shape != shape:
        return None
    if observation.dtype.kind != "f":
        return None
    batch = observation.astype(np.float32)[None]
    return batch if math.isfinite(np.vdot(batch, batch)) else None


def as_batch(
    agent: Agent, observation: Any, action_mask: Any, only_to_act: bool
) -> tuple[Tree, bool, bool]:
    """Returns a batch, whether it came as one, and whether its frames came stacked.

    If it is only to act on, it may lack the parts that the actor does not see.
    """
    whole: Any = agent.observation_space
    seen: Any = agent.actor_observation_space
    absent = set() if seen is whole else set(whole) - set(seen)
    if isinstance(observation, Mapping):
        absent -= set(observation)
    elif absent and set(seen) == {"observation"}:
        observation = {"observation": observation}
    if not absent:
        return _read(agent, whole, observation, action_mask)
    if not only_to_act:
        raise InputError(f"The critic also reads {', '.join(sorted(absent))}. Pass all the keys.")
    batch, is_batch, is_stack = _read(agent, seen, observation, action_mask)
    stack = (agent.stack_size,) if is_stack and agent.stack_size > 1 else ()

    def unseen(leaf: Any) -> NDArray[Any]:
        frame = blank(leaf)[..., None] if stack else blank(leaf)
        return np.broadcast_to(frame, (spaces.batch_size(batch), *leaf.shape, *stack))

    return {**spaces.map_leaves(unseen, whole), **batch}, is_batch, is_stack


def _read(agent: Agent, space: Any, observation: Any, action_mask: Any) -> tuple[Tree, bool, bool]:
    if spaces.has_mask(space):
        if not isinstance(observation, Mapping) or not set(space) - {spaces.MASK} <= set(
            observation
        ):
            observation = {"observation": observation}
        if action_mask is not None:
            observation = {**observation, spaces.MASK: _read_mask(space[spaces.MASK], action_mask)}
        if spaces.MASK not in observation:
            raise InputError("This policy needs the legal actions: pass action_mask=.")
        if not np.any(observation[spaces.MASK], -1 if agent.stack_size == 1 else None).all():
            raise InputError("The action_mask leaves no legal action.")
    elif action_mask is not None:
        raise InputError("This policy was trained without an action_mask, so it cannot take one.")
    try:
        arrays = spaces.map_leaves(_read_leaf, space, observation)
    except (KeyError, IndexError, TypeError, ValueError) as error:
        raise InputError(f"The observation does not fit {space}: {error!r}.") from None
    stack = (agent.stack_size,) if agent.stack_size > 1 else ()
    for trailing in (stack, ()):
        for is_batch in (False, True):
            if _has_layout(space, arrays, is_batch, trailing):
                batch = arrays if is_batch else jax.tree.map(lambda leaf: leaf[None], arrays)
                return batch, is_batch, trailing == stack
    stacks = f", or stacks of {agent.stack_size} on a last axis" if stack else ""
    raise InputError(
        f"The observation has shape {jax.tree.map(np.shape, arrays)}, but the policy takes "
        f"{spaces.map_leaves(lambda leaf: leaf.shape, space)}{stacks}, alone or in a batch."
    )


def _read_mask(leaf: Any, given: Any) -> NDArray[Any]:
    """One mask may have a row for each branch, which is no batch."""
    mask = np.asarray(spaces.join_mask(given)) != 0
    has_rows = mask.ndim == 2 and len(mask) > 1 and leaf.shape == (mask.size,)
    return mask.ravel() if has_rows else mask


def _read_leaf(leaf: Any, value: Any) -> NDArray[Any]:
    array = spaces.as_array(value, spaces.dtype_of(leaf))
    if not np.isfinite(array).all():
        raise ValueError("it holds a NaN or an infinity")
    return array


def _has_layout(space: Space[Any], arrays: Tree, is_batch: bool, trailing: tuple[int, ...]) -> bool:
    leading = jax.tree.leaves(arrays)[0].shape[:1] if is_batch else ()

    def fits(leaf: Any, array: NDArray[Any]) -> bool:
        return array.shape == (*leading, *leaf.shape, *trailing)

    return bool(jax.tree.all(spaces.map_leaves(fits, space, arrays)))
