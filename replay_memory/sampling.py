"""Picks the steps that start a batch. No observation is touched here."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from replay_memory.devices import AXIS
from replay_memory.ring import Ring, RingState


class Selection(NamedTuple):
    """Positions of steps in the ring, and their importance weights."""

    row: jax.Array
    column: jax.Array
    weight: jax.Array


def uniform(ring: Ring, state: RingState, key: jax.Array, batch_size: int) -> Selection:
    """Draws with replacement, giving every complete step the same chance."""
    key, batch_size = _own_draw(ring, key, batch_size)
    counts = jnp.maximum(state.size - (ring.span - 1), 0)
    ends = jnp.cumsum(counts)
    # Unlike randint this hashes once. Its bias is under the capacity divided by 2**32.
    draw = (jax.random.bits(key, (batch_size,)) % ends[-1].astype(jnp.uint32)).astype(jnp.int32)
    column = jnp.searchsorted(ends, draw, side="right", method="compare_all")
    row = (state.steps.cursor - state.size - (ends - counts))[column] + draw
    return Selection(row % ring.rows, column, jnp.ones(batch_size))


def newest(ring: Ring, state: RingState, batch_size: int) -> Selection:
    """Takes each column's newest complete steps, and repeats them while there are too few."""
    age, column = jnp.divmod(jnp.arange(batch_size), ring.columns)
    count = jnp.maximum(state.size[column] - (ring.span - 1), 1)
    row = state.steps.cursor[column] - ring.span - age % count
    return Selection(row % ring.rows, column, jnp.ones(batch_size))


def prioritized(
    ring: Ring, state: RingState, key: jax.Array, batch_size: int, exponent: jax.Array | float
) -> Selection:
    """Draws in proportion to priority, one step from each of `batch_size` equal strata.

    A weight is the step's probability to the power `-exponent`, over the batch's largest.
    """
    assert state.priorities is not None
    key, batch_size = _own_draw(ring, key, batch_size)
    fraction = (jnp.arange(batch_size) + jax.random.uniform(key, (batch_size,))) / batch_size
    leaf, priority = state.priorities.find(fraction)
    least = priority.min()
    if ring.is_share:
        priority /= state.priorities.total
        least = jax.lax.pmin(priority.min(), AXIS)
    return Selection(*jnp.divmod(leaf, ring.columns), (least / priority) ** exponent)


def set_priorities(
    ring: Ring, state: RingState, selection: Selection, priority: jax.Array
) -> RingState:
    assert state.priorities is not None
    tree = state.priorities.set(ring.leaf(selection.row, selection.column), priority)
    if ring.is_share:
        tree = tree._replace(peak=jax.lax.pmax(tree.peak, AXIS))
    return state._replace(priorities=tree)


def _own_draw(ring: Ring, key: jax.Array, batch_size: int) -> tuple[jax.Array, int]:
    if not ring.is_share:
        return key, batch_size
    return ring.devices.own_key(key), ring.devices.share(batch_size, "A batch")
