"""Random histories go into the ring and into plain lists, and every view of them must agree."""

import dataclasses
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from replay_memory import Ring, Step, Trajectories, sampling, views

GAMMA = 0.5
ROLLOUT = 2


@dataclasses.dataclass
class Record:
    """`frames` are all those of the episode so far, the step's next observation included."""

    frames: list
    number: int
    terminated: bool
    truncated: bool

    @property
    def ended(self):
        return self.terminated or self.truncated


class Column:
    """One environment's whole history. No two frames or steps anywhere have the same number."""

    def __init__(self, ring, numbers, rng):
        self.ring, self.numbers, self.rng, self.records = ring, numbers, rng, []
        self.start_episode()

    def start_episode(self):
        self.frames, self.steps_left = [next(self.numbers)], self.rng.choice([1, 2, 3, 4, 5, 6, 30])

    def step(self):
        self.frames = [*self.frames, next(self.numbers)]
        self.steps_left -= 1
        endings = [(True, False), (False, True), (True, True)]
        flags = (False, False) if self.steps_left else endings[self.rng.integers(3)]
        self.records.append(record := Record(self.frames, next(self.numbers), *flags))
        if record.ended:
            self.start_episode()
        return record

    def truncate(self):
        if self.records and not self.records[-1].ended:
            self.records[-1].truncated = True
        self.start_episode()

    def held(self):
        """The newest steps whose observations, final ones included, fit in the ring's length."""
        costs = itertools.accumulate(1 + record.ended for record in reversed(self.records))
        count = sum(cost <= self.ring.length for cost in costs)
        return range(len(self.records) - count, len(self.records))

    def starts(self):
        return [index for index in self.held() if index + self.ring.span <= len(self.records)]

    def stack(self, frames):
        size = self.ring.stack_size
        return frames[-1] if size == 1 else ([0] * size + frames)[-size:]

    def transition(self, index, horizon):
        taken = []
        for record in self.records[index : index + horizon]:
            taken.append(record)
            if record.ended:
                break
        return {
            "observation": self.stack(taken[0].frames[:-1]),
            "action": taken[0].number,
            "extras": -taken[0].number,
            "reward": sum(GAMMA**delay * record.number for delay, record in enumerate(taken)),
            "discount": 0 if taken[-1].terminated else GAMMA ** len(taken),
            "next_observation": self.stack(taken[-1].frames),
        }, len(taken)

    def trajectory(self, index):
        """Returns the rows from a step on, each with the number of the step behind it."""
        rows = []
        for place, record in enumerate(self.records[index:], index):
            is_first = len(record.frames) == 2
            reward = 0 if is_first else self.records[place - 1].number
            seen, after = self.stack(record.frames[:-1]), self.stack(record.frames)
            rows.append((seen, record.number, reward, is_first, False, False, place))
            if record.ended:
                rows.append((after, 0, record.number, False, True, record.terminated, place))
        *fields, places = map(list, zip(*rows[: self.ring.span], strict=True))
        return dict(zip(Trajectories._fields, fields, strict=False)), places


def as_step(records):
    def frames(position):
        return np.int32([record.frames[position] for record in records])

    number = np.int32([record.number for record in records])
    terminated, truncated = np.array([(r.terminated, r.truncated) for r in records]).T
    beside = -number, {"cost": np.float32(3 * number)}
    return Step(frames(-2), number, np.float32(number), terminated, truncated, frames(-1), *beside)


def entry(batch, index, names):
    return {name: getattr(batch, name)[index].tolist() for name in names}


def check_transitions(column, batch, place):
    for index in column.starts():
        expected, _ = column.transition(index, column.ring.span)
        assert entry(batch, place(index), expected) == expected
        assert batch.info["cost"][place(index)] == 3 * expected["action"]


def check_sequences(column, batch, place, length, burn_in):
    span, history = column.ring.span, batch.history
    for index in column.starts():
        window, at = column.records[index : index + span], place(index)
        assert entry(history, at, ["observation", "is_first", "extras"]) == {
            "observation": [column.stack(record.frames[:-1]) for record in window],
            "is_first": [len(record.frames) == 2 for record in window],
            "extras": -window[0].number,
        }
        for offset in range(length):
            expected, steps = column.transition(
                index + burn_in + offset, span - burn_in - length + 1
            )
            example, first = at * length + offset, at * span + burn_in + offset
            assert entry(batch, example, expected) == expected
            assert (history.first[example], history.last[example]) == (first, first + steps - 1)
            assert batch.weight[example] == at


def check_trajectories(column, batch, steps, place):
    for index in column.starts():
        expected, places = column.trajectory(index)
        assert entry(batch, place(index), expected) == expected
        assert batch.info["cost"][place(index)].tolist() == [3 * r for r in expected["reward"]]
        assert (steps.row[place(index)] - places).tolist() == [
            index % column.ring.rows - index
        ] * len(places)


def check_rollout(column, rollout, env):
    for time, record in zip(range(ROLLOUT)[::-1], column.records[::-1], strict=False):
        assert rollout.info["cost"][time, env] == 3 * record.number
        assert entry(rollout, (time, env), set(Step._fields) - {"info"}) == {
            "observation": column.stack(record.frames[:-1]),
            "action": record.number,
            "reward": record.number,
            "terminated": record.terminated,
            "truncated": record.truncated and not record.terminated,
            "next_observation": column.stack(record.frames),
            "extras": -record.number,
        }


@pytest.mark.parametrize(
    ("ring", "length", "burn_in"),
    [
        (Ring(length=4), 1, 0),
        (Ring(length=6, columns=2, span=3, stack_size=4, prioritized=True), 2, 0),
        (Ring(length=17, columns=3, span=6, stack_size=2, prioritized=True), 2, 2),
    ],
    ids=["single frames", "the smallest ring for its span", "burn-in"],
)
def test_every_view_and_draw_matches_the_model(ring, length, burn_in):
    leaves = np.arange(ring.rows * ring.columns)
    everything = sampling.Selection(*np.divmod(leaves, ring.columns), np.float32(leaves))

    @jax.jit
    def advance(state, step, adds, cuts, seed):
        state = ring.truncate(ring.add(state, step, adds), cuts)
        picks = sampling.uniform(ring, state, jax.random.key(seed), 1024)
        return state, (
            views.transitions(ring, state, everything, GAMMA),
            views.sequences(ring, state, everything, GAMMA, length, burn_in),
            views.trajectories(ring, state, everything),
            views.newest(ring, state, ROLLOUT),
            picks.row * ring.columns + picks.column,
            state.priorities.levels[0].ravel()[jnp.asarray(leaves)] if ring.prioritized else None,
        )

    junk = Record([-1, -2], -3, True, True)
    for seed in range(4):
        rng, numbers = np.random.default_rng(seed), itertools.count(1)
        columns = [Column(ring, numbers, rng) for _ in range(ring.columns)]
        state = jax.jit(ring.init)(as_step([junk] * ring.columns))
        for time in range(6 * ring.rows):
            adds, cuts = rng.random(ring.columns) < 0.8, rng.random(ring.columns) < 0.1
            step = as_step(
                [c.step() if add else junk for c, add in zip(columns, adds, strict=True)]
            )
            for column in itertools.compress(columns, cuts):
                column.truncate()
            state, seen = advance(state, step, adds, cuts, time)
            batch, sequences, trajectories, rollout, drawn, priorities = jax.device_get(seen)

            assert state.size.tolist() == [len(column.held()) for column in columns]
            starts = set()
            for env, column in enumerate(columns):

                def place(index, env=env):
                    return index % ring.rows * ring.columns + env

                check_transitions(column, batch, place)
                check_sequences(column, sequences, place, length, burn_in)
                check_trajectories(column, *trajectories, place)
                check_rollout(column, rollout, env)
                starts |= set(map(place, column.starts()))
            if starts:
                assert set(drawn.tolist()) == starts
            if ring.prioritized:
                assert priorities.tolist() == [leaf in starts for leaf in leaves]
                assert np.sum(state.priorities.levels[-1].tolist()) == len(starts)
        assert min(state.steps.laps.tolist()) >= 2


def test_the_queue_gives_each_new_step_once_and_then_leaves_the_draws():
    ring = Ring(length=16, columns=3, span=4, has_queue=True)
    drawn = sampling.Selection(np.int32([-1, -2]), np.int32([0, 0]), np.ones(2))
    add, take = jax.jit(ring.add), jax.jit(lambda state: sampling.queued_first(ring, state, drawn))
    rng, numbers = np.random.default_rng(0), itertools.count(1)
    junk = Record([-1, -2], -3, True, True)
    columns, untaken = [Column(ring, numbers, rng) for _ in range(3)], [0, 0, 0]
    state, taken, lost = ring.init(as_step([junk] * 3)), 0, 0
    for time in range(200):
        adds = rng.random(3) < 0.8
        records = [c.step() if own else junk for c, own in zip(columns, adds, strict=True)]
        state = add(state, as_step(records), adds)
        if time < 30:  # The first steps leave the ring while they wait.
            continue
        chosen, state = take(state)
        for place, (row, env) in enumerate(zip(chosen.row, chosen.column, strict=True)):
            firsts = [
                max(n, column.held().start) for n, column in zip(untaken, columns, strict=True)
            ]
            waiting = [len(c.records) - first for c, first in zip(columns, firsts, strict=True)]
            if max(waiting) < ring.span:
                assert row == drawn.row[place]
                continue
            assert (env, row) == (np.argmax(waiting), firsts[env] % ring.rows)
            taken, lost = taken + 1, lost + firsts[env] - untaken[env]
            untaken[env] = columns[env].trajectory(firsts[env])[1][-1] + 1
    assert 100 < taken < 200 and lost


def test_the_stack_that_an_agent_acts_on_matches_the_model():
    ring, numbers, rng = Ring(length=1, stack_size=4), itertools.count(1), np.random.default_rng(0)
    columns = [Column(ring, numbers, rng) for _ in range(3)]
    stack, push = np.full((3, 4), -1, np.int32), jax.jit(views.push_frame)
    for _ in range(50):
        frame = np.int32([column.frames[-1] for column in columns])
        stack = push(stack, frame, np.array([len(column.frames) == 1 for column in columns]))
        assert stack.tolist() == [column.stack(column.frames) for column in columns]
        for column in columns:
            column.step()
