import json

import gin
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from agents import MLP, AlphaZeroAgent, DQNAgent, InputError, Policy, load_policy
from agents.policy.policy import params_template, save_policy
from examples import nim
from runners.evaluate import evaluate
from runners.match import match, show
from runners.reports import ratings
from tests import support
from tests.release.families import FAMILIES

NIM = ["Runner.create_environment_fn = @Nim"]


def blank(cls, **settings):
    game = nim.Nim()
    own = game.observation_spaces["ann"], game.action_spaces["ann"]
    agent = cls(
        observation_space=own[0], action_space=own[1], network=MLP(hidden_sizes=()), **settings
    )
    return Policy(agent, jax.tree.map(jnp.zeros_like, params_template(agent)))


def scripted(taken, epsilon=0.0):
    """Takes `taken(stones)`, as a lone DQN policy."""
    policy = blank(DQNAgent, epsilon_eval=epsilon)
    table = np.eye(3)[[max(taken(stones), 1) - 1 for stones in range(16)]]
    policy.params = jax.tree.map(lambda x: table if x.shape == (16, 3) else x, policy.params)
    return policy


@gin.configurable
class FullHeap(nim.Nim):
    def reset(self, key):
        return self.observe(15), {"stones": 15, "mover": 0}


def test_every_pair_plays_from_both_seats(capsys):
    policies = {
        "random": "random",
        "[b]est": scripted(lambda n: n % 4),
        "timid": scripted(lambda n: 1),
    }
    result = match(
        policies, 300, opening_moves=0, gin_bindings="Runner.create_environment_fn = @FullHeap"
    )
    pairs = {(own["policy"], own["opponent"]): own for own in result["pairs"]}
    assert list(pairs) == [("[b]est", "random"), ("timid", "random"), ("[b]est", "timid")]
    for pair in pairs.values():
        assert [own["wins"] + own["losses"] for own in pair["by_seat"].values()] == [150, 150]
    assert pairs["[b]est", "timid"]["wins"] == 300
    first, second = pairs["[b]est", "random"]["by_seat"].values()
    assert first["wins"] == 150 and second["wins"] > 130
    assert list(result["ratings"]) == ["[b]est", "random", "timid"]
    assert result["ratings"]["random"] == {"elo": 0, "low": 0, "high": 0}
    show(json.loads(json.dumps(result, allow_nan=False)))
    assert ["[b]est", "timid", "300", "0", "0"] in [
        line.split()[:5] for line in capsys.readouterr().out.splitlines()
    ]


def test_a_pair_that_repeats_its_games_gets_random_openings():
    timid = scripted(lambda n: 1, epsilon=0.003)
    (pair,) = match([timid, timid], 200, gin_bindings="Runner.create_environment_fn = @FullHeap")[
        "pairs"
    ]
    assert pair["opening_moves"] == 2 and 30 < pair["by_seat"]["ann"]["wins"] < 70


def test_simulations_make_an_untrained_network_strong(tmp_path):
    (untrained := blank(AlphaZeroAgent)).save(file := tmp_path / "untrained.safetensors")
    (pair,) = match([file, file], 200, simulations=[64, 0], environment=nim.Nim)["pairs"]
    assert pair["wins"] > 160 and pair["opponent"] == f"{file} (0 simulations)"
    with pytest.raises(InputError, match="policy 1 has no search to give 4"):
        match([untrained, scripted(lambda n: 1)], simulations=[0, 4], gin_bindings=NIM)


def test_evaluate_searches_only_when_it_is_told_to(tmp_path):
    own = "create_agent.agent_name = 'alpha_zero'", "AlphaZeroAgent.evaluation_simulations = 64"
    runner = support.build(
        tmp_path, *NIM, *own, "MLP.hidden_sizes = ()", "Runner.evaluation_episodes = 0"
    )
    team = runner.agent
    save_policy(
        file := tmp_path / "untrained.safetensors", team, {"ann": blank(AlphaZeroAgent).params}, {}
    )
    alone, searching = (
        evaluate(file, 100, gin_bindings=NIM, simulations=count)["mean_return"] for count in (0, 64)
    )
    assert alone < 0 and searching > 0.6


def test_the_command_plays_a_stored_pettingzoo_team():
    stored = FAMILIES / "v2/turn_based_team"
    result = support.run_python(
        "-m", "runners.match", f"--policies={stored}, random", "--games=6", "--json"
    )
    assert result.returncode == 0, result.stderr
    (pair,) = json.loads(result.stdout)["pairs"]
    assert pair["wins"] + pair["draws"] + pair["losses"] == 6


@pytest.mark.parametrize(
    ("policies", "options", "message"),
    [
        (["v2/turn_based_team", "v2/own_learner"], {}, "own_learner does not fit this game"),
        (["v2/turn_based_team", "v2/own_trunk"], {}, "own_trunk does not fit this game"),
        (["v2/own_trunk", "random"], {}, "needs a game of two players"),
        (["v2/turn_based_team"], {}, "two or more"),
        (["random", "random"], {}, "random twice"),
        (["v2/turn_based_team", "absent"], {}, "absent"),
        (["v2/turn_based_team", "random"], {"games": 5}, "--games.*even"),
        (["v2/turn_based_team", "random"], {"simulations": 8}, "has no search"),
        (["v2/turn_based_team", "random"], {"simulations": [0, 8]}, "random has no search"),
        (["v2/turn_based_team", "random"], {"simulations": [1, 2, 3]}, "3 numbers for 2"),
    ],
)
def test_bad_input_is_named(policies, options, message):
    with pytest.raises(InputError, match=message):
        match([FAMILIES / own if "/" in own else own for own in policies], **options)


def test_policies_of_two_games_with_the_same_spaces_are_refused():
    hunt, other = (load_policy(FAMILIES / "v2/own_learner") for _ in range(2))
    other.origin = {"environment": {"create_game.game_name": "'prisoners_dilemma'"}}
    with pytest.raises(InputError, match="b was trained on prisoners_dilemma, but a on stag_hunt"):
        match({"a": hunt, "b": other})


def test_ratings_are_those_of_the_model():
    elo = np.array([0, 200, -100])
    shares = {
        (a, b): 1 / (1 + 10 ** ((elo[b] - elo[a]) / 400)) for a, b in [(0, 1), (0, 2), (1, 2)]
    }
    results = {at: 10**6 * np.array([p - 0.1, 0.2, 0.9 - p]) for at, p in shares.items()}
    np.testing.assert_allclose(ratings.fit(results, 1)[:, 0], elo - 200, atol=0.01)


def test_an_interval_covers_the_truth_and_survives_a_clean_sweep():
    rng, truth = np.random.default_rng(0), 400 * np.log10(0.7 / 0.3)
    fits = [ratings.fit({(0, 1): rng.multinomial(100, [0.6, 0.2, 0.2])}, 1)[0] for _ in range(100)]
    assert 88 <= sum(low < truth < high for _, low, high in fits) <= 99
    elo, low, high = ratings.fit({(0, 1): (1_000, 0, 0)}, 1)[0]
    assert 1_000 < low < elo < high < 4_000
