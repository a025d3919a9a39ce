"""What counts as a run's score, and which policy is kept as the best."""

import pytest

from agents import load_policy
from tests import support

GAME = (
    *(own for own in support.TINY_DQN if "CartPole" not in own),
    "Runner.target_return = -100",
)
PENNIES = *GAME, "create_game.game_name = 'matching_pennies'"
TICTACTOE = *GAME, "create_pettingzoo_environment.environment_name = 'classic/tictactoe-v3'"


ONE_PRIZE = (
    *GAME,
    "create_game.game_name = 'beauty_contest'",
    "BeautyContest.reward = 'closest'",
    "create_agent.agent_name = 'independent_ddpg'",
)


@pytest.mark.parametrize("bindings", [PENNIES, ONE_PRIZE, TICTACTOE])
def test_a_game_of_constant_sum_has_no_score(tmp_path, bindings):
    support.train(tmp_path, *bindings)
    lines = support.read_log(tmp_path)
    assert [(line["train_return"], line["eval_return"]) for line in lines] == [(None, None)] * 2
    assert lines[-1]["eval_return/player_1"] is not None
    assert not (tmp_path / "best_policy.safetensors").exists()


def test_a_game_of_general_sum_keeps_its_score(tmp_path):
    support.train(tmp_path, *GAME, "create_game.game_name = 'prisoners_dilemma'")
    (line,) = support.read_log(tmp_path)
    assert line["eval_return"] == (line["eval_return/player_0"] + line["eval_return/player_1"]) / 2


def test_against_random_players_it_has_one(tmp_path):
    support.train(tmp_path, *TICTACTOE, "eval/create_pettingzoo_environment.against_random = True")
    (line,) = support.read_log(tmp_path)
    assert line["train_return"] is None and line["eval_return"] is not None
    assert (tmp_path / "best_policy.safetensors").exists()


def test_against_a_frozen_player_it_is_the_learners_return(tmp_path):
    support.train(tmp_path / "first", *PENNIES)
    frozen = f"player_1/Player.frozen_policy = {str(tmp_path / 'first')!r}"
    support.train(run := tmp_path / "second", *PENNIES, frozen)
    (line,) = support.read_log(run)
    assert line["eval_return"] == line["eval_return/player_0"]
    assert line["train_return"] == line["train_return/player_0"]
    assert {episode["return"] for episode in support.read_log(run, "episodes")} == {-1, 1}


@pytest.mark.parametrize(
    "change",
    ["Runner.evaluation_mode = 'sample'", "eval/create_gym_environment.max_episode_steps = 5"],
)
def test_the_best_policy_of_an_earlier_evaluation_is_kept(tmp_path, change):
    support.train(tmp_path, *support.TINY_DQN)
    best = (tmp_path / "best_policy.safetensors").read_bytes()
    support.train(tmp_path, *support.TINY_DQN, "Runner.num_iterations = 4", change)
    assert [file.read_bytes() for file in tmp_path.glob("policies/*")] == [best]
    assert (tmp_path / "policies/best_until_step_96.safetensors").exists()
    assert load_policy(tmp_path / "best_policy.safetensors").origin["env_steps"] > 96
