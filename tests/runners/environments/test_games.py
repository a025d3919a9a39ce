import jax
import numpy as np
import pytest

from agents import InputError
from examples import nim
from runners.environments import factories
from runners.environments.games import BeautyContest, MatrixGame, TwoQuadratics, create_game


@pytest.mark.parametrize(
    ("game", "actions", "rewards"),
    [
        (TwoQuadratics(), [[0.5], [0.5]], [10, 10]),
        (TwoQuadratics(), [[-0.5], [-0.5]], [0, 0]),
        (TwoQuadratics(), [[0.0], [0.0]], [-13.333, -13.333]),
        (TwoQuadratics(), [[-1.0], [1.0]], [-66.667, -66.667]),
        # Guesses of 0, 50 and 100 have a target of 35.
        (BeautyContest(num_players=3), [[-1.0], [0], [1]], [-35, -15, -65]),
        (BeautyContest(num_players=3, reward="squared"), [[-1.0], [0], [1]], [-1225, -225, -4225]),
        (BeautyContest(p=0.5, reward="root"), [[0.0], [0]], [-5, -5]),
        (BeautyContest(reward="closest"), [[0.0], [0]], [1, 0]),
        (MatrixGame(name="climbing"), [1, 2], [6, 6]),
        (MatrixGame(name="matching_pennies"), [0, 1], [-1, 1]),
        (MatrixGame(name="prisoners_dilemma"), [0, 1], [1, 4]),
        (MatrixGame(name="prisoners_dilemma_lola"), [1, 0], [0, -3]),
        (MatrixGame(name="stag_hunt"), [1, 0], [3, 1]),
        (MatrixGame(name="rotational"), [0, 1], [3, 2]),
        (MatrixGame(name="rotational", continuous=True), [[0.0], [0]], [1.5, 1.5]),
        (MatrixGame(name="stag_hunt", continuous=True), [[1.0], [0]], [2.5, 3.5]),
    ],
)
def test_rewards(game, actions, rewards):
    np.testing.assert_allclose(jax.jit(game.rewards)(np.array(actions)), rewards, atol=1e-3)


def test_a_repeated_game_shows_the_last_choices_and_sums_each_players_rewards():
    game, action = MatrixGame(name="prisoners_dilemma", rounds=2), {"player_0": 1, "player_1": 0}
    game, key = factories.adapt(game), jax.random.key(0)
    step, (state, first) = jax.jit(game.step), game.reset(key)
    state, second, ending = step(key, state, action, None)
    assert [seen["players"]["player_1"].argmax() for seen in (first, second.observation)] == [0, 3]
    assert (ending.total_reward, ending.ended) == (2.5, False)
    _, again, ending = step(key, state, action, None)
    assert again.terminated and again.observation["players"]["player_0"].argmax() == 0
    assert (ending.info["return/player_0"], ending.info["return/player_1"]) == (8, 2)


def test_rewards_reach_the_right_player_past_ten():
    game = BeautyContest(num_players=12, p=1.0, reward="closest")
    action = {name: np.float32([(-1) ** i]) for i, name in enumerate(game.players)}
    action["player_10"] = np.float32([0])
    adapted, key = factories.adapt(game), jax.random.key(0)
    _, timestep, _ = jax.jit(adapted.step)(key, adapted.reset(key).episode, action, None)
    assert sorted(game.players)[timestep.reward.argmax()] == "player_10"


def test_a_mover_is_counted_in_the_games_own_order():
    class Reversed(nim.Nim):
        def __init__(self):
            super().__init__()
            self.action_spaces = dict(reversed(self.action_spaces.items()))

    seen = factories.adapt(Reversed()).reset(jax.random.key(0)).observation
    assert seen["acts"].tolist() == [0, 1] and seen["current_player"] == 1


def test_an_unknown_game_is_refused():
    with pytest.raises(InputError, match="Did you mean 'stag_hunt'"):
        create_game("staghunt")
