"""Gives drawn steps a goal that their episode reached, for hindsight replay.

Nothing is stored for it. Within an episode, steps and their observations' slots advance together,
and each ending takes one more slot. So a search over the slots finds where an episode ends.
"""

from typing import Literal

import jax
import jax.numpy as jnp

from replay_memory import views
from replay_memory.records import GoalFunctions, Transitions, Tree
from replay_memory.ring import Ring, RingState
from replay_memory.sampling import Selection

ACHIEVED, DESIRED = "achieved_goal", "desired_goal"
Strategy = Literal["future", "final", "episode"]


def draw_goals(
    ring: Ring, state: RingState, selection: Selection, strategy: Strategy, key: jax.Array
) -> Tree:
    """Returns what some step of each selected one's episode achieved, of those that are stored."""
    row, column, _ = selection
    newer = (state.steps.cursor[column] - 1 - row) % ring.rows
    offset = last = _steps_in_episode(ring, state, selection, 1, newer)
    if strategy != "final":
        older = state.size[column] - 1 - newer
        first = 0 if strategy == "future" else -_steps_in_episode(ring, state, selection, -1, older)
        offset = jax.random.randint(key, row.shape, first, last + 1)
    return views.steps(ring, state, row + offset, column).next_observation[ACHIEVED]


def relabel(
    batch: Transitions,
    goals: Tree,
    is_chosen: jax.Array,
    functions: GoalFunctions,
    gamma: jax.Array | float,
) -> Transitions:
    """Gives the chosen one-step transitions these goals, and the outcomes that go with them."""
    achieved, old_goals = batch.next_observation[ACHIEVED], batch.next_observation[DESIRED]
    goals = jax.tree.map(lambda new, old: new.astype(old.dtype), goals, old_goals)
    new = batch._replace(
        observation={**batch.observation, DESIRED: goals},
        next_observation={**batch.next_observation, DESIRED: goals},
        reward=functions.reward(achieved, goals).astype(batch.reward.dtype),
    )
    if functions.terminated is not None:
        has_other_cause = (batch.discount == 0) & ~functions.terminated(achieved, old_goals)
        terminated = functions.terminated(achieved, goals) | has_other_cause
        new = new._replace(discount=jnp.where(terminated, 0.0, gamma))
    if (future := batch.future) is not None:
        size, length = future.valid.shape
        later = jax.tree.map(lambda leaf: leaf[:, None].repeat(length, 1), goals)
        pairs = future.observation[ACHIEVED], later
        reward = functions.reward(*jax.tree.map(lambda leaf: jax.lax.collapse(leaf, 0, 2), pairs))
        observation = {**future.observation, DESIRED: later}
        future = future._replace(observation=observation, reward=reward.reshape(size, length))
        new = new._replace(future=future)

    def choose(relabelled: jax.Array, stored: jax.Array) -> jax.Array:
        return stored if relabelled is stored else views.where_rows(is_chosen, relabelled, stored)

    chosen: Transitions = jax.tree.map(choose, new, batch)
    return chosen


def _steps_in_episode(
    ring: Ring, state: RingState, selection: Selection, direction: int, most: jax.Array
) -> jax.Array:
    """Returns how many steps on in that direction, up to `most`, belong to the same episode."""
    row, column, _ = selection
    slot, bits = state.steps.read(row, column).slot, ring.rows.bit_length()

    def try_bit(index: jax.Array, found: jax.Array) -> jax.Array:
        further = found + (1 << (bits - 1 - index)).astype(found.dtype)
        other = state.steps.read(row + direction * further, column).slot
        is_inside = direction * (other - slot) % state.observations.rows == further
        return jnp.where(is_inside & (further <= most), further, found)

    return jnp.asarray(jax.lax.fori_loop(0, bits, try_bit, jnp.zeros_like(row)))
