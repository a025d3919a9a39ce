"""Builds frame stacks, n-step transitions, sequences, trajectories and rollouts from single steps.

A stack lies on a new last axis, oldest frame first, with zeros before the episode's start. With
`stack_size` 1 there is no such axis.
"""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp

from replay_memory.devices import AXIS
from replay_memory.records import Future, History, Step, Trajectories, Transitions, Tree
from replay_memory.ring import CONTINUED, TERMINATED, TRUNCATED, Ring, RingState
from replay_memory.sampling import Selection, rows_of_steps

# Gives new rewards for a batch of single steps, in place of the stored ones.
Rewards = Callable[[Step], jax.Array]


def transitions(
    ring: Ring,
    state: RingState,
    selection: Selection,
    gamma: jax.Array | float,
    rewards: Rewards | None = None,
    horizon: jax.Array | int | None = None,
    future_steps: int = 0,
) -> Transitions:
    """Returns transitions of `horizon` steps, or fewer where an episode ends first.

    `horizon` may be traced. It and `future_steps` are at most `ring.span`, its default.
    """
    return _transitions(ring, state, selection, gamma, rewards, horizon, future_steps)[0]


def sequences(
    ring: Ring,
    state: RingState,
    selection: Selection,
    gamma: jax.Array | float,
    length: int,
    burn_in: int,
    rewards: Rewards | None = None,
    horizon: jax.Array | int | None = None,
    future_steps: int = 0,
) -> Transitions:
    """Returns `length` consecutive transitions for each selected step, with their history.

    They begin `burn_in` steps after it, and the last one ends where `ring.span` does, unless
    `horizon` is shorter. A sequence runs on through the ends of episodes, so none of its steps is
    padding.
    """
    row, column, weight = selection
    rows, learnt = row[:, None] + jnp.arange(ring.span), jnp.arange(burn_in, burn_in + length)
    starts = Selection(rows[:, learnt].ravel(), column.repeat(length), weight.repeat(length))
    of_one = dataclasses.replace(ring, span=ring.span - burn_in - length + 1)
    batch, reach = _transitions(of_one, state, starts, gamma, rewards, horizon, future_steps)
    first = (ring.span * jnp.arange(len(row))[:, None] + learnt).ravel()
    if ring.is_share:
        first += rows.size * jax.lax.axis_index(AXIS)
    entries = state.steps.read(rows, column[:, None])
    history = History(
        observation=_observation(ring, state, rows, column[:, None], after=0),
        is_first=state.steps.read(rows - 1, column[:, None]).outcome != CONTINUED,
        extras=state.steps.read(row, column).extras,
        first=first,
        last=first + reach,
        action=entries.action,
        reward=entries.reward,
    )
    return batch._replace(history=history)


def trajectories(
    ring: Ring, state: RingState, selection: Selection, rewards: Rewards | None = None
) -> tuple[Trajectories, Selection]:
    """Returns `ring.span` rows from each selected step on, and the [batch, time] steps behind them.

    A final observation's row names the step that led to it.
    """
    column, time = selection.column[:, None], jnp.arange(ring.span)
    starts = rows_of_steps(ring, state, selection.row, selection.column)
    ahead = (starts[:, None] <= time[:, None]).sum(-1) - 1
    is_last = jnp.take_along_axis(starts, ahead, 1) < time
    row = selection.row[:, None] + ahead
    arrival = row - ~is_last
    arrived = state.steps.read(arrival, column)
    is_first = ~is_last & (arrived.outcome != CONTINUED)
    reward = relabel(steps(ring, state, arrival, column), rewards) if rewards else arrived.reward
    batch = Trajectories(
        observation=_observation(ring, state, row, column, after=is_last.astype(jnp.int32)),
        action=zero_where(is_last, state.steps.read(row, column).action),
        reward=zero_where(is_first, reward),
        is_first=is_first,
        is_last=is_last,
        is_terminal=is_last & (arrived.outcome == TERMINATED),
        info=zero_where(is_first, arrived.info),
    )
    return batch, Selection(row, column, selection.weight)


def of_rollout(rollout: Step, gamma: jax.Array | float, future_steps: int) -> Transitions:
    """Returns a rollout's steps as transitions of one step, still shaped [time, env]."""
    length, envs = rollout.reward.shape
    batch = Transitions(
        observation=rollout.observation,
        action=rollout.action,
        reward=rollout.reward,
        discount=jnp.where(rollout.terminated, 0.0, gamma),
        next_observation=rollout.next_observation,
        weight=jnp.ones((length, envs)),
        info=rollout.info,
    )
    if not future_steps:
        return batch
    rows = jnp.arange(length)[:, None, None] + jnp.arange(future_steps)
    index = jnp.minimum(rows, length - 1), jnp.arange(envs)[:, None]
    ahead = _future(jax.tree.map(lambda leaf: leaf[index], rollout))
    return batch._replace(future=ahead._replace(valid=ahead.valid & (rows < length)))


def _future(window: Step) -> Future:
    """Reads [..., k] consecutive steps as the future of the first."""
    endings_before = jnp.cumsum(window.ended, -1) - window.ended
    valid = endings_before == 0
    return Future(window.next_observation, window.action, window.reward, valid, window.info)


def newest(ring: Ring, state: RingState, length: int) -> Step:
    """Returns each column's newest steps, as a [time, env] rollout."""
    row, column = state.steps.cursor + jnp.arange(-length, 0)[:, None], jnp.arange(ring.columns)
    return steps(ring, state, row, column)


def steps(ring: Ring, state: RingState, row: jax.Array, column: jax.Array) -> Step:
    entries = state.steps.read(row, column)
    return Step(
        observation=_observation(ring, state, row, column, after=0),
        action=entries.action,
        reward=entries.reward,
        terminated=entries.outcome == TERMINATED,
        truncated=entries.outcome == TRUNCATED,
        next_observation=_observation(ring, state, row, column, after=1),
        extras=entries.extras,
        info=entries.info,
    )


def relabel(window: Step, rewards: Rewards) -> jax.Array:
    """Returns new rewards for steps with two leading axes."""
    batch = jax.tree.map(lambda leaf: jax.lax.collapse(leaf, 0, 2), window)
    return rewards(batch).reshape(window.reward.shape)


def _transitions(
    ring: Ring,
    state: RingState,
    selection: Selection,
    gamma: jax.Array | float,
    rewards: Rewards | None,
    horizon: jax.Array | int | None,
    future_steps: int,
) -> tuple[Transitions, jax.Array]:
    """Also returns how far each transition's last step lies from its first."""
    row, column, weight = selection
    ahead = jnp.arange(ring.span)[:, None]
    _, _, reward, outcome, *_ = state.steps.read(row + ahead, column)
    if rewards is not None:
        reward = relabel(steps(ring, state, row + ahead, column), rewards)
    last = jnp.where(outcome == CONTINUED, ring.span - 1, ahead).min(0)
    if horizon is not None:
        last = jnp.minimum(last, horizon - 1)
    terminated = ((outcome == TERMINATED) & (ahead == last)).any(0)
    first = state.steps.read(row, column)
    batch = Transitions(
        observation=_observation(ring, state, row, column, after=0),
        action=first.action,
        reward=jnp.where(ahead <= last, gamma**ahead * reward, 0.0).sum(0),
        discount=jnp.where(terminated, 0.0, gamma ** (last + 1)),
        next_observation=_observation(ring, state, row + last, column, after=1),
        weight=weight,
        extras=first.extras,
        info=first.info,
        discounted_steps=jnp.where(ahead <= last, gamma**ahead, 0.0).sum(0),
    )
    if future_steps:
        window = steps(ring, state, row[:, None] + jnp.arange(future_steps), column[:, None])
        batch = batch._replace(future=_future(window))
    return batch, last


def push_frame(stack: Tree, frame: Tree, is_first: jax.Array) -> Tree:
    """Shifts a batch of frames into a batch of stacks, as the ring would stack them."""

    def push(old: jax.Array, new: jax.Array) -> jax.Array:
        return jnp.concatenate([zero_where(is_first, old[..., 1:]), new[..., None]], -1)

    return jax.tree.map(push, stack, frame)


def where_rows(condition: jax.Array, chosen: Tree, other: Tree) -> Tree:
    """Takes each row of the leaves from `chosen` if its entry of `condition` is true."""
    return jax.tree.map(lambda a, b: jax.vmap(jnp.where)(condition, a, b), chosen, other)


def zero_where(condition: jax.Array, tree: Tree) -> Tree:
    """Zeroes the entries of `tree` that `condition` marks along the leading axes."""

    def zero(leaf: jax.Array) -> jax.Array:
        marked = jnp.expand_dims(condition, tuple(range(condition.ndim, leaf.ndim)))
        return jnp.where(marked, jnp.zeros((), leaf.dtype), leaf)

    return jax.tree.map(zero, tree)


def _observation(
    ring: Ring, state: RingState, row: jax.Array, column: jax.Array, after: jax.Array | int
) -> Tree:
    """Returns what was seen before a step (`after` 0) or after it (`after` 1)."""
    slot = state.steps.read(row, column).slot + after
    slots = [slot - back for back in range(ring.stack_size)]
    frames = state.observations.read_each(slots, column)
    if ring.stack_size == 1:
        return frames[0]
    outside = jnp.zeros(slot.shape, bool)
    for back in range(1, ring.stack_size):
        has_ended = state.steps.read(row + after - back, column).outcome != CONTINUED
        outside |= has_ended & (back > after)
        frames[back] = zero_where(outside, frames[back])
    return jax.tree.map(lambda *leaves: jnp.stack(leaves, -1), *reversed(frames))
