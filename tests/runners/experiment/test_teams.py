import itertools
import shutil

import gin
import jax
import numpy as np
import pettingzoo
import pytest
from gymnasium.spaces import Box, Dict, Discrete

from agents import InputError, load_policy
from agents.multi_agent.team import batches
from replay_memory import sampling, views
from runners.environments import petting_zoo
from runners.evaluate import evaluate
from tests import support
from tests.runners.gin_config.commands import run_train
from tests.support import JOINT_LEARNERS

TINY = (
    "Runner.num_iterations = 2",
    "Runner.training_steps = 16",
    "Runner.evaluation_episodes = 0",
    "MLP.hidden_sizes = (4,)",
    "ReplayBuffer.replay_capacity = 64",
    "ReplayBuffer.batch_size = 4",
    "JointLearner.min_replay_history = 4",
    "DQNAgent.min_replay_history = 4",
)
QUADRATICS = (*TINY, "create_game.game_name = 'two_quadratics'")
TICTACTOE = (
    *TINY,
    "create_pettingzoo_environment.environment_name = 'classic/tictactoe-v3'",
    "create_agent.agent_name = 'dqn'",
    "Player.shares_with = 'player_1'",
)


@gin.configurable
class Visitors(pettingzoo.ParallelEnv):
    """For 8 steps all see the time. One player leaves at step 3, and another joins at step 5."""

    possible_agents = ("stays", "leaves", "joins")

    def observation_space(self, agent):
        return Box(0.0, 9.0, (1 + (agent == "stays"),))

    def action_space(self, agent):
        hybrid = Dict(choice=Discrete(3, start=-1), reals=Box(0.0, 4.0, (2,)))
        return Discrete(2) if agent == "leaves" else hybrid

    def reset(self, seed=None, options=None):
        self.time, self.agents = 0, ["stays", "leaves"]
        return self._observe(self.agents), {}

    def step(self, actions):
        assert sorted(actions) == sorted(self.agents)
        assert all(self.action_space(name).contains(action) for name, action in actions.items())
        self.time += 1
        present = self.agents + ["joins"] * (self.time == 5)
        ends = {name: name == "leaves" and self.time == 3 for name in present}
        cuts = dict.fromkeys(present, self.time == 8)
        self.agents = [name for name in present if not (ends[name] or cuts[name])]
        return self._observe(present), dict.fromkeys(actions, float(self.time)), ends, cuts, {}

    def _observe(self, names):
        return {name: np.full(self.observation_space(name).shape, self.time, "f") for name in names}


VISITORS = (*TINY, "Runner.create_environment_fn = @Visitors")


def train_and_resume(root, *bindings):
    """Returns a finished runner, once a run resumed half way has proved to end the same."""

    def copy_once(metrics):
        if not (root / "half").exists():
            shutil.copytree(root / "whole", root / "half")

    whole = support.build(root / "whole", *bindings, callbacks=[copy_once])
    whole.run_experiment()
    resumed = support.train(root / "half", files=[root / "whole/config.gin"])
    assert resumed.agent == whole.agent
    assert support.trees_equal(resumed.driver.agent_state, whole.driver.agent_state)
    assert support.trees_equal(resumed.driver.state, whole.driver.state)
    assert support.read_log(root / "half") == support.read_log(root / "whole")
    return whole


def stored(runner, owner, count):
    ring, state = runner.driver.loop.buffer.solo[owner], runner.driver.state.buffer_state.of(owner)
    return jax.tree.map(np.array, jax.jit(lambda: views.newest(ring, state, count))())


def test_every_learner_plays_in_one_game_and_resumes_exactly(tmp_path):
    seats = [
        f"player_{i}/create_agent.agent_name = {name!r}" for i, name in enumerate(JOINT_LEARNERS)
    ]
    runner = train_and_resume(
        tmp_path,
        *TINY,
        *seats,
        "MLP.hidden_sizes = ()",
        "create_game.game_name = 'beauty_contest'",
        f"BeautyContest.num_players = {len(JOINT_LEARNERS)}",
    )
    assert [type(seat.agent) for seat in runner.agent.seats] == list(JOINT_LEARNERS.values())
    line = support.read_log(tmp_path / "whole")[-1]
    assert line["updates"] == 28 * len(JOINT_LEARNERS) and line["new_updates/player_3"] == 16
    returns = [line[f"train_return/player_{i}"] for i in range(len(JOINT_LEARNERS))]
    assert line["train_return"] == pytest.approx(np.mean(returns))
    assert all(line[f"gradient_norm/player_{i}"] > 0 for i in range(len(JOINT_LEARNERS)))


@pytest.fixture(scope="module")
def visitors(tmp_path_factory):
    return train_and_resume(
        tmp_path_factory.mktemp("visitors"),
        *VISITORS,
        "Runner.training_steps = 12",
        "stays/create_agent.agent_name = 'maddpg'",
        "leaves/create_agent.agent_name = 'dqn'",
        "joins/create_agent.agent_name = 'ppo'",
        "DQNAgent.replay_scheme = 'prioritized'",
        "DQNAgent.update_horizon = 2",
        "PPOAgent.rollout_length = 3",
        "PPOAgent.num_epochs = 1",
    )


def test_players_that_leave_or_join_store_only_their_own_steps(visitors):
    leaves, joins = stored(visitors, "leaves", 9), stored(visitors, "joins", 3)
    assert visitors.driver.state.buffer_state.solo["leaves"].size.tolist() == [9]
    assert leaves.reward.ravel().tolist() == [1, 2, 3] * 3
    assert leaves.terminated.ravel().tolist() == [False, False, True] * 3
    assert joins.observation.ravel().tolist() == [5, 6, 7]
    assert joins.next_observation.ravel().tolist() == [6, 7, 8]
    assert joins.truncated.ravel().tolist() == [False, False, True]


def test_each_learner_keeps_its_own_schedule_and_metrics(visitors):
    lines = support.read_log(visitors.base_dir)
    updates = {n: sum(x[f"new_updates/{n}"] for x in lines) for n in Visitors.possible_agents}
    assert updates == {"stays": 20, "leaves": 5, "joins": 3}
    returns = [lines[-1][f"train_return/{name}"] for name in Visitors.possible_agents]
    assert (returns, lines[-1]["train_return"]) == ([36, 6, 21], 21)
    assert lines[-1]["entropy/joins"] == pytest.approx(np.log(3 * 2 * np.pi * np.e), abs=0.05)


def test_a_joint_learner_sees_the_others_moves_and_zeros_for_the_absent(visitors):
    players, ring = visitors.agent.players, visitors.driver.loop.buffer.joint

    @jax.jit
    def newest(state, rows):
        rows = views.transitions(ring, rows, sampling.newest(ring, rows, 8), 1.0)
        after = batches.target_moves(players, state, rows, jax.random.key(0), np.float32(0))
        return jax.tree.map(
            lambda leaf: leaf[::-1], batches.of_learner(players, "stays", rows, after, 0.95)
        )

    batch = newest(visitors.driver.agent_state, visitors.driver.state.buffer_state.joint)
    assert batch.reward.tolist() == [1, 2, 3, 4, 5, 6, 7, 8]
    np.testing.assert_allclose(batch.discount, 0.95)
    # The others' moves are two reals and three choices of one, and then two choices of the other.
    assert batch.b[:, 2:5].sum(-1).tolist() == [0, 0, 0, 0, 0, 1, 1, 1]
    assert batch.b[:, 5:].sum(-1).tolist() == [1, 1, 1, 0, 0, 0, 0, 0]
    assert batch.next_b[:, 2:5].sum(-1).tolist() == [0, 0, 0, 0, 1, 1, 1, 1]
    assert batch.x.T.tolist() == [[0, 0, 0, 0, 0, 5, 6, 7], [0, 1, 2, 3, 0, 0, 0, 0]]


def test_a_policy_file_gives_the_team_and_each_player(visitors, tmp_path):
    team, seen = load_policy(visitors.base_dir), {"stays": [1.0, 1.0], "leaves": [1.0]}
    assert support.trees_equal(team.params, visitors.driver.agent_state.params)
    actions = team.act(seen)
    assert all(Visitors().action_space(name).contains(actions[name]) for name in seen)
    assert team.q_values({"leaves": [1.0]})["leaves"].argmax() == actions["leaves"]
    team["stays"].save(tmp_path / "alone")
    assert support.trees_equal(load_policy(tmp_path / "alone").act(seen["stays"]), actions["stays"])
    with pytest.raises(InputError, match="The choices are: joins, leaves, stays"):
        team["left"]
    result = evaluate(visitors.base_dir, episodes=1)
    assert result["player_returns"] == {"joins": [21], "leaves": [6], "stays": [36]}


def test_a_frozen_player_keeps_its_parameters(visitors, tmp_path):
    frozen = [f"{n}/Player.frozen_policy = {visitors.base_dir!r}" for n in ("stays", "joins")]
    learner = "create_agent.agent_name = 'dqn'", "DQNAgent.stack_size = 2"
    runner = support.train(tmp_path, *VISITORS, *frozen, *learner, "Runner.training_steps = 14")
    # The player has left again, and keeps the stack of its last turn.
    assert runner.driver.state.pending.carry["leaves"].stack.ravel().tolist() == [1, 2]
    assert stored(runner, "leaves", 3).observation.reshape(3, 2).tolist() == [
        [0, 0],
        [0, 1],
        [1, 2],
    ]
    before, after = load_policy(visitors.base_dir).params, load_policy(tmp_path).params
    assert [n for n in before if support.trees_equal(before[n], after[n])] == ["joins", "stays"]
    line = support.read_log(tmp_path)[-1]
    assert [key for key in line if "loss" in key] == ["loss/leaves"]


def test_both_last_turns_of_a_won_game_are_terminal(tmp_path, monkeypatch):
    squares, play = itertools.cycle([0, 3, 1, 4, 2]), petting_zoo.TurnBasedGame._play
    monkeypatch.setattr(
        petting_zoo.TurnBasedGame,
        "_play",
        lambda game, actions: play(game, dict.fromkeys(actions, next(squares))),
    )
    runner = support.train(tmp_path, *TICTACTOE, "Runner.training_steps = 5")
    assert runner.driver.state.buffer_state.solo["player_1"].size.tolist() == [6, 4]
    steps = stored(runner, "player_1", 2)
    assert steps.reward.tolist() == [[0, 0], [1, -1]]
    assert steps.terminated.tolist() == [[False, False], [True, True]]
    # A step runs from one of a player's turns to its next.
    marks = [seen["observation"].sum((2, 3, 4)) for seen in (steps[0], steps.next_observation)]
    assert [count.tolist() for count in marks] == [[[2, 1], [4, 3]], [[4, 3], [5, 5]]]


def test_self_play_resumes_and_is_evaluated_on_both_seats_against_a_random_player(tmp_path):
    against = "eval/create_pettingzoo_environment.against_random = True"
    runner = train_and_resume(tmp_path, *TICTACTOE, against, "Runner.evaluation_episodes = 2")
    assert list(load_policy(runner.base_dir).params) == ["player_1"]
    result = evaluate(runner.base_dir, episodes=20)
    first, second = result["player_returns"].values()
    assert sorted(first + second) == sorted(result["returns"]) and 1 in first and -1 in second
    # An illegal move would end a game at once.
    assert min(result["lengths"]) >= 2


def test_a_saved_config_yields_to_a_binding_for_all_players_and_a_change_is_named(tmp_path, capsys):
    base = [*QUADRATICS, "create_agent.agent_name = 'maddpg'", "Runner.num_iterations = 0"]
    support.train(tmp_path, *base, "player_1/JointLearner.tau = 0.5")
    runner = support.train(tmp_path, "MADDPG.gamma = 0.5", files=[tmp_path / "config.gin"])
    assert [(s.agent.gamma, s.agent.tau) for s in runner.agent.seats] == [(0.5, 0.01), (0.5, 0.5)]
    assert "player_1/MADDPG.gamma from 0.95 to 0.5" in capsys.readouterr().err
    with pytest.raises(InputError, match=r"player_0/MLP.hidden_sizes from"):
        support.train(tmp_path, *base, "MLP.hidden_sizes = (5,)")


@pytest.mark.parametrize(
    ("bindings", "message"),
    [
        ([*QUADRATICS, "--agent_name=romeo"], "Did you mean 'rommeo'?\nFor a game there are: "),
        ([*QUADRATICS, "--agent_name=maddpg", "player_2/MADDPG.tau = 1"], "player_0, player_1"),
        ([*QUADRATICS, "--agent_name=maddpg", "player_1/Player.shares_with = 'x'"], "player_0"),
        ([*QUADRATICS, "--agent_name=dqn"], "DQNAgent needs Discrete actions"),
        ([*QUADRATICS, "--agent_name=pr2", "player_1/PR2.update_period = 2"], "the same rows"),
        ([*TICTACTOE, "--agent_name=maddpg"], "they take turns"),
        ([*TICTACTOE, "create_pettingzoo_environment.size = 4"], "has no such argument"),
        ([*VISITORS, "--agent_name=ppo", "Player.shares_with = 'stays'"], "player joins's obs"),
        ([*support.TINY_DQN, "--agent_name=rommeo"], "needs a game with several players"),
        (["create_pettingzoo_environment.environment_name = 'mpe/simple_spread-v3'"], "spread-v4"),
    ],
)
def test_mistakes_are_refused_with_their_cure(bindings, message, tmp_path):
    outcome = run_train(f"--base_dir={tmp_path / 'run'}", *bindings)
    assert outcome.status == 2 and message in outcome.err, outcome.err
    assert not (tmp_path / "run").exists()
