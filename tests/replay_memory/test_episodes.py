"""Episode boundaries, with the expected transitions worked by hand."""

import functools

import jax
import numpy as np
import pytest

from replay_memory import Ring, Step, sampling, views

TERMINATED, TRUNCATED, BOTH = (True, False), (False, True), (True, True)


def episode(frames, rewards=None, ending=TRUNCATED):
    """Returns one step for each pair of neighbouring frames."""
    count = len(frames) - 1
    rewards, flags = rewards or [0] * count, [(False, False)] * (count - 1) + [ending]
    return [
        Step(
            np.int32(frames[t]),
            np.int32(0),
            np.float32(rewards[t]),
            *flags[t],
            np.int32(frames[t + 1]),
        )
        for t in range(count)
    ]


@functools.partial(jax.jit, static_argnums=0)
def draw(ring, state):
    selection = sampling.uniform(ring, state, jax.random.key(0), 1000)
    batch = views.transitions(ring, state, selection, 0.5)
    return batch.observation, batch.reward, batch.discount, batch.next_observation


def stored(ring, *columns):
    """Returns the distinct (observation, reward, discount, next observation) that are drawn."""
    rounds = [jax.tree.map(lambda *row: np.array(row), *row) for row in zip(*columns, strict=True)]
    state = jax.jit(Ring.init, static_argnums=0)(ring, rounds[0])
    for step in rounds:
        state = jax.jit(Ring.add, static_argnums=0)(ring, state, step)
    fields = [
        [tuple(x) if isinstance(x, list) else x for x in f.tolist()] for f in draw(ring, state)
    ]
    return sorted(set(zip(*fields, strict=True)))


@pytest.mark.parametrize(
    ("ending", "discounts"),
    [(TERMINATED, [0, 0, 0]), (BOTH, [0, 0, 0]), (TRUNCATED, [0.125, 0.25, 0.5])],
)
def test_three_step_returns_are_the_same_at_every_cursor_position(ending, discounts):
    ring = Ring(length=8, span=3)
    expected = list(zip([1, 2, 3], [3, 4, 4], discounts, [4, 4, 4], strict=True))
    for earlier in range(1, 2 * ring.rows):
        steps = [
            *episode(range(100, 101 + earlier), [50] * earlier),
            *episode([1, 2, 3, 4], [1, 2, 4], ending),
            *episode([200, 201, 202], [50, 50]),
        ]
        assert [row for row in stored(ring, steps) if row[0] < 100] == expected


def test_the_last_reward_of_an_episode_is_kept():
    rows = stored(Ring(length=16, stack_size=4), episode(range(1, 10), [0] * 7 + [1], TERMINATED))
    assert [row[1:3] for row in rows] == [(0, 0.5)] * 7 + [(1, 0)]
    assert rows[0] == ((0, 0, 0, 1), 0, 0.5, (0, 0, 1, 2))
    assert rows[-1] == ((5, 6, 7, 8), 1, 0, (6, 7, 8, 9))


def test_a_one_step_episode_gives_one_transition():
    rows = stored(Ring(length=16, stack_size=4), episode([1, 2], [1], TERMINATED))
    assert rows == [((0, 0, 0, 1), 1, 0, (0, 0, 1, 2))]


def test_no_sample_mixes_episodes_or_crosses_the_cursor():
    """A frame is ten times its episode plus its time. The newest 16 frames are held."""
    lengths = enumerate([1, 2, 3, 4, 5, 6] * 3, 1)
    steps = [step for tag, n in lengths for step in episode(range(10 * tag, 10 * tag + n + 1))]
    ring = Ring(length=16, stack_size=4)
    assert len(steps) > 2 * ring.rows
    rows = stored(ring, steps)
    assert sorted(row[0][-1] for row in rows) == [162, 163, *range(170, 175), *range(180, 186)]
    for before, _, _, after in rows:
        now = before[-1]
        frames = tuple(f if f // 10 == now // 10 else 0 for f in range(now - 3, now + 2))
        assert (before, after) == (frames[:4], frames[1:])


@pytest.mark.parametrize("ending", [TERMINATED, TRUNCATED])
def test_a_next_observation_is_never_that_of_the_reset(ending):
    rows = stored(Ring(length=8), episode([0, 1, 99], ending=ending) * 10)
    assert [(row[0], row[-1]) for row in rows] == [(0, 1), (1, 99)]


def test_parallel_environments_store_what_each_would_alone():
    def play(length):
        starts = range(1000 * length, 1000 * length + 300 // length, 10)
        return [step for s in starts for step in episode(range(s, s + length + 1), [1] * length)]

    columns = [play(length) for length in (2, 3, 5)]
    alone = [row for column in columns for row in stored(Ring(length=8, span=3), column)]
    together = stored(Ring(length=8, span=3, columns=3), *columns)
    assert together == alone
    assert {row[0] // 1000 for row in together} == {2, 3, 5}
    assert all(row[0] // 10 == row[-1] // 10 for row in together)


def test_nested_observations_keep_their_values_and_dtypes():
    def frame(t):
        return {
            "image": np.uint8([[[t, 255], [3, 4]]]),
            "rest": (np.float32([-t / 4]), np.array([True])),
        }

    ring, no = Ring(length=4, stack_size=2), np.array([False])
    step = Step(frame(1), np.int32([0]), np.float32([0]), no, no, frame(2))
    rollout = jax.jit(lambda step: views.newest(ring, ring.add(ring.init(step), step), 1))(step)
    expected = jax.tree.map(lambda *pair: np.stack(pair, -1)[None], frame(1), frame(2))
    check = functools.partial(np.testing.assert_array_equal, strict=True)
    jax.tree.map(check, jax.device_get(rollout.next_observation), expected)


@pytest.mark.parametrize("columns", [1, 64])
def test_a_million_atari_steps_take_at_most_1_2_frames_each(columns):
    # Episodes of 100 steps, shorter than any game's, need one more frame in a hundred.
    ring = Ring(
        length=1_010_000 // columns, columns=columns, span=3, stack_size=4, prioritized=True
    )
    frame, flag = np.zeros((columns, 84, 84), np.uint8), np.zeros(columns, bool)
    step = Step(frame, np.int32(flag), np.float32(flag), flag, flag, frame)
    leaves = jax.tree.leaves(jax.eval_shape(ring.init, step))
    frames = sum(leaf.size * leaf.dtype.itemsize for leaf in leaves) / (84 * 84)
    assert 1.0 < frames / 1_000_000 < 1.2


def test_adding_and_sampling_copy_no_part_of_the_ring():
    ring = Ring(length=10_000, span=3, stack_size=4, prioritized=True)
    frame, flag = np.zeros((1, 84, 84), np.uint8), np.zeros(1, bool)
    step = Step(frame, np.int32(flag), np.float32(flag), flag, flag, frame)

    def add_and_sample(state, step):
        state = ring.add(state, step)
        selection = sampling.prioritized(ring, state, jax.random.key(0), 4, 0.5)
        return state, views.transitions(ring, state, selection, 0.5)

    lowered = jax.jit(add_and_sample, donate_argnums=0).lower(jax.eval_shape(ring.init, step), step)
    memory = lowered.compile().memory_analysis()
    new_bytes = memory.temp_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
    assert 0 < new_bytes < 200 * frame.size
