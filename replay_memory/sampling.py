"""Picks the steps that start a batch, and writes back to them. No observation is touched here."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from replay_memory.annotations import Annotations
from replay_memory.devices import AXIS
from replay_memory.ring import CONTINUED, Ring, RingState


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


def queued_first(ring: Ring, state: RingState, drawn: Selection) -> tuple[Selection, RingState]:
    """Puts the trajectories that wait in the queue in place of drawn ones, and takes them off it.

    They do not overlap, and the column that has waited longest comes first.
    """
    if state.queued is None:
        return drawn, state

    def take(queued: jax.Array, other: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, Any]:
        column = queued.argmax().astype(other[1].dtype)
        row = (state.steps.cursor[column] - queued[column]) % ring.rows
        is_whole = queued[column] >= ring.span
        taken = (rows_of_steps(ring, state, row, column) < ring.span).sum(dtype=queued.dtype)
        chosen = jnp.where(is_whole, row, other[0]), jnp.where(is_whole, column, other[1])
        return queued.at[column].add(-taken * is_whole), chosen

    queued, (row, column) = jax.lax.scan(take, state.queued, (drawn.row, drawn.column))
    return Selection(row, column, drawn.weight), state._replace(queued=queued)


def rows_of_steps(ring: Ring, state: RingState, row: jax.Array, column: jax.Array) -> jax.Array:
    """Returns where the `ring.span` steps from each given one on lie in its trajectory."""
    entries = state.steps.read(row[..., None] + jnp.arange(ring.span), column[..., None])
    rows = jnp.where(entries.outcome == CONTINUED, 1, 2)
    return jnp.cumsum(rows, -1) - rows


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


def read_annotations(
    ring: Ring, state: RingState, selection: Selection
) -> tuple[dict[str, jax.Array], RingState]:
    """Also returns the state to go on with, in which a write can then be made in place.

    Rows and columns may have any shapes that broadcast, such as [B, T] and [B, 1].
    """
    values, annotations = _annotations(state).read(selection.row, selection.column)
    return values, state._replace(annotations=annotations)


def set_annotations(
    ring: Ring,
    state: RingState,
    selection: Selection,
    values: Mapping[str, jax.Array],
    where: jax.Array | bool = True,
) -> RingState:
    """Writes those that `values` name. A step that is selected twice takes its last values."""
    annotations = _annotations(state)
    rows, columns = annotations.data.stamps.shape
    row, column = jnp.broadcast_arrays(selection.row, selection.column)
    # Which of two writes to one place wins would otherwise be up to the device.
    place = jnp.where(where, row % rows * columns + column, -1).ravel()
    order = jnp.argsort(place, stable=True)
    is_last = jnp.zeros(place.size, bool).at[order].set(jnp.diff(place[order], append=-1) != 0)
    written = annotations.write(row, column, values, is_last.reshape(row.shape) & where)
    return state._replace(annotations=written)


def _annotations(state: RingState) -> Annotations:
    if state.annotations is None:
        raise ValueError("This replay has no annotations. Declare them in its `annotations`.")
    return state.annotations


def _own_draw(ring: Ring, key: jax.Array, batch_size: int) -> tuple[jax.Array, int]:
    if not ring.is_share:
        return key, batch_size
    return ring.devices.own_key(key), ring.devices.share(batch_size, "A batch")
