import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from replay_memory import Ring, Step, sampling
from replay_memory.sum_tree import SumTree

ALMOST_ONE = np.nextafter(np.float32(1), np.float32(0))

set_leaves, find = jax.jit(SumTree.set), jax.jit(lambda *own: SumTree.find(*own)[0])
add = jax.jit(Ring.add, static_argnums=0)
set_priorities = jax.jit(sampling.set_priorities, static_argnums=0)


def blank_step(columns):
    number, flag = np.zeros(columns, np.float32), np.zeros(columns, bool)
    return Step(number, number, number, flag, flag, number)


def filled(ring, steps):
    state = jax.jit(ring.init)(blank_step(ring.columns))
    for _ in range(steps):
        state = add(ring, state, blank_step(ring.columns))
    return state


@functools.partial(jax.jit, static_argnums=0)
def draw(ring, state, exponent):
    return sampling.prioritized(ring, state, jax.random.key(0), 11_000, exponent)


@pytest.mark.parametrize("size", [1, 16, 17, 300])
def test_the_tree_finds_what_a_cumulative_sum_does(size):
    rng, tree, model = np.random.default_rng(size), SumTree.empty(size), np.zeros(size)
    for _ in range(30):
        leaves, values = rng.integers(-1, size, 8), rng.integers(0, 5, 8)
        tree = set_leaves(tree, np.int32(leaves), np.float32(values))
        for leaf in set(leaves) - {-1}:
            model[leaf] = values[leaves == leaf].max()
        assert tree.total == model.sum()
        if model.any():
            # Priorities are whole numbers, so these points are clear of every boundary.
            points = rng.integers(model.sum(), size=64) + 0.5
            found = find(tree, np.float32(points / model.sum()))
            assert found.tolist() == np.searchsorted(model.cumsum(), points).tolist()


def test_the_ends_of_the_range_find_no_empty_leaf():
    tree = set_leaves(SumTree.empty(300), np.int32([40, 41, 200]), np.float32([1e-6, 1e6, 3.0]))
    assert find(tree, np.float32([0, 0.5, ALMOST_ONE, 1])).tolist() == [40, 41, 200, 200]


def test_a_skipped_leaf_changes_nothing():
    tree = set_leaves(SumTree.empty(300), np.int32([-1, 7, -1]), np.float32([9, 2, 9]))
    assert (tree.total, tree.peak) == (2, 2)


def test_many_updates_over_twelve_orders_of_magnitude_leave_no_error():
    ring, held, rng = Ring(length=1000, prioritized=True), 500, np.random.default_rng(0)
    rows = np.int32(rng.integers(held, size=(3125, 32)))
    priorities = np.float32(10 ** rng.uniform(-6, 6, rows.shape))
    assert rows.size == 100_000 and any(len(set(batch)) < 32 for batch in rows)

    def update(state, batch):
        selection = sampling.Selection(batch[0], jnp.zeros_like(batch[0]), None)
        return sampling.set_priorities(ring, state, selection, batch[1]), None

    state, _ = jax.lax.scan(update, filled(ring, held), (rows, priorities))
    leaves = np.float64(state.priorities.levels[0]).ravel()
    assert float(state.priorities.total) == pytest.approx(leaves.sum(), rel=1e-6)
    assert draw(ring, state, 0.5).row.max() < held
    assert find(state.priorities, np.float32([0, 0.5, ALMOST_ONE, 1])).max() < held

    # Errors left by the large priorities would swamp these.
    everything = sampling.Selection(np.arange(held), np.zeros(held, np.int32), None)
    state = set_priorities(ring, state, everything, np.full(held, 1e-6, np.float32))
    assert float(state.priorities.total) == pytest.approx(held * 1e-6, rel=1e-6)


@pytest.mark.parametrize(("exponent", "weight"), [(1.0, 0.2), (0.5, 0.2**0.5), (0.0, 1.0)])
def test_a_new_step_gets_the_largest_priority(exponent, weight):
    ring = Ring(length=1000, prioritized=True)
    both = sampling.Selection(np.arange(2), np.zeros(2, np.int32), None)
    state = set_priorities(ring, filled(ring, 2), both, np.float32([0.5, 2.5]))
    state = add(ring, state, blank_step(1))
    assert state.priorities.levels[0][0].tolist()[:4] == [0.5, 2.5, 2.5, 0]
    row, _, weights = jax.device_get(draw(ring, state, exponent))
    np.testing.assert_allclose(np.bincount(row), [1000, 5000, 5000], atol=2)
    np.testing.assert_allclose(weights, np.where(row == 0, 1, weight), rtol=1e-6)


def test_columns_of_unequal_size_give_every_step_the_same_chance():
    ring = Ring(length=8, columns=3, span=2, prioritized=True)
    state = filled(ring, 0)
    for time in range(5):
        state = add(ring, state, blank_step(3), time < np.array([5, 1, 3]))
    uniform = jax.jit(lambda state: sampling.uniform(ring, state, jax.random.key(0), 11_000))
    for row, column, weight in jax.device_get([uniform(state), draw(ring, state, 1.0)]):
        places, counts = np.unique(10 * column + row, return_counts=True)
        assert places.tolist() == [0, 1, 2, 3, 20, 21]
        # That is five standard deviations.
        np.testing.assert_allclose(counts, 11_000 / 6, atol=200)
        assert (weight == 1).all()
