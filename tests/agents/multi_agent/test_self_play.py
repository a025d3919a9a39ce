import jax
import jax.numpy as jnp
import numpy as np
import pytest

from agents import SelfPlay
from agents.multi_agent.team.self_play import LATEST, Pairing, Results
from benchmarks import game_oracles as oracles


def results(opponents, leads, ended):
    pairing = Pairing(jnp.zeros(len(leads), int), jnp.array(opponents), jnp.float32(leads))
    return Results(pairing, jnp.array(ended, bool))


@pytest.mark.parametrize(("lead", "gain"), [(2, 0.7597), (0, 0.2597), (-0.5, -0.2403)])
def test_a_game_against_a_snapshot_moves_both_ratings(lead, gain):
    self_play = SelfPlay(pool_size=2)
    ladder = self_play.init_ladder()._replace(ratings=jnp.array([1400.0, 1000, 1000]))
    # The other two games are against the learner itself, and still running.
    games = results([0, LATEST, 1], [lead, 1, 1], [True, True, False])
    _, after = self_play.advance(jnp.zeros(()), self_play.init_pool(jnp.zeros(())), ladder, games)
    assert after.rating - 1200 == pytest.approx(gain, abs=2e-4)
    assert after.ratings.tolist() == pytest.approx([1400 - gain, 1000, 1000], abs=2e-4)


def test_ratings_settle_although_thousands_of_games_end_at_once():
    self_play = SelfPlay(save_period=10**9)
    pool, ladder = self_play.init_pool(jnp.zeros(())), self_play.init_ladder()
    games, advance = (
        results([0] * 4_000, [1, 1, 1, -1] * 1_000, [1] * 4_000),
        jax.jit(self_play.advance),
    )
    for _ in range(40):
        pool, ladder = advance(jnp.zeros(()), pool, ladder, games)
    assert ladder.rating - ladder.ratings[0] == pytest.approx(400 * np.log10(3), abs=0.1)


def test_the_lead_is_the_learners_return_less_the_others_mean():
    pairing = Pairing.blank(2)._replace(seat=jnp.array([0, 2]))
    rewards = jnp.array([[1.0, 2, 6], [1, 2, 6]])
    assert pairing.after(rewards).after(rewards).lead.tolist() == [-6, 9]


def test_only_the_newest_snapshots_are_drawn_and_all_equally():
    self_play = SelfPlay(save_period=6, pool_size=3, latest_probability=0.25)
    pool, ladder = self_play.init_pool(jnp.float32(0)), self_play.init_ladder()
    draw = jax.jit(lambda pool: self_play.draw(pool, jax.random.key(0), 2, 8_000))
    assert set(draw(pool).opponent.tolist()) == {LATEST, 0}
    advance, games = jax.jit(self_play.advance), results([LATEST] * 4, [0] * 4, [False] * 4)
    for step in range(4, 44, 4):
        pool, ladder = advance(jnp.float32(step), pool, ladder._replace(rating=step * 1.0), games)
    seat, opponent, _ = draw(pool)
    drawn = np.where(opponent == LATEST, np.inf, pool.members[opponent])
    members, counts = np.unique(np.c_[drawn, seat], axis=0, return_counts=True)
    assert members[::2, 0].tolist() == [24, 32, 36, np.inf]
    assert counts == pytest.approx([1_000] * 8, abs=120)
    assert ladder.ratings.tolist() == pool.members.tolist()


def test_a_snapshot_waits_for_the_episodes_of_the_one_that_it_replaces():
    self_play = SelfPlay(save_period=1, pool_size=1)
    pool, ladder = self_play.init_pool(jnp.float32(0)), self_play.init_ladder()
    history = []
    for step, ended in enumerate([False, False, False, True], 1):
        pool, ladder = self_play.advance(
            jnp.float32(step), pool, ladder, results([0], [0], [ended])
        )
        history.append(pool.members.tolist())
    assert history == [[0, 1], [0, 1], [0, 1], [4, 1]]


@pytest.mark.parametrize(("count", "pool_size"), [(1, 3), (5, 10), (64, 2), (97, 10)])
def test_each_row_is_played_by_its_own_member(count, pool_size, monkeypatch):
    monkeypatch.setattr("agents.components.control.on_accelerator", lambda: count == 64)
    self_play, rng = SelfPlay(pool_size=pool_size), np.random.default_rng(count)
    pool = self_play.init_pool(jnp.zeros(()))._replace(members=jnp.arange(pool_size + 1.0))

    def act(params, rows, key):
        return 1_000 * params + rows

    @jax.jit
    def play(members):
        inputs = jnp.float32(LATEST), pool, members, jnp.arange(count), jax.random.key(0)
        return self_play.act(act, *inputs)

    for evenness in (0.05, 0.5, 50) * 10:
        chances = rng.dirichlet([evenness] * (pool_size + 2))
        members = rng.choice(np.arange(LATEST, pool_size + 1), count, p=chances)
        assert play(members).tolist() == (1_000 * members + np.arange(count)).tolist()


@pytest.mark.parametrize("alpha", [0, 0.2, 1 / 3])
def test_kuhn_pokers_equilibria_cannot_be_exploited(alpha):
    first = [[alpha, 0, 3 * alpha], [0, alpha + 1 / 3, 1]]
    strategy = np.array([first, [[1 / 3, 0, 1], [0, 1 / 3, 1]]])
    assert oracles.kuhn_exploitability(strategy) == pytest.approx(0, abs=1e-12)
    assert oracles.kuhn_value(*strategy) == pytest.approx(-1 / 18)


@pytest.mark.parametrize(("chance", "expected"), [(0.5, 11 / 24), (1, 1 / 3)])
def test_naive_poker_is_exploited_by_the_known_amounts(chance, expected):
    assert oracles.kuhn_exploitability(np.full((2, 2, 3), chance)) == pytest.approx(expected)


def test_the_average_strategy_earns_the_average_of_the_earnings():
    *strategies, other = np.random.default_rng(0).random((4, 2, 2, 3))
    average = oracles.kuhn_average(strategies)
    earned = [oracles.kuhn_value(own[0], other[1]) for own in strategies]
    assert oracles.kuhn_value(average[0], other[1]) == pytest.approx(np.mean(earned))
