"""Self-play, search and central critics in whole runs."""

import gin
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete

from agents import InputError, Mode, TeamPolicy, load_policy
from agents.policy import tensor_file
from agents.policy.policy import params_template
from examples import nim
from replay_memory import views
from runners.errors import RunError
from runners.evaluate import evaluate
from runners.export import export
from runners.match import match
from runners.run_experiment import JaxGame
from tests import support
from tests.conftest import JAX_RELEASE

TINY = (
    "Runner.num_iterations = 1",
    "Runner.training_steps = 96",
    "Runner.num_envs = 8",
    "Runner.evaluation_episodes = 0",
    "MLP.hidden_sizes = (4,)",
    "create_agent.agent_name = 'ppo'",
    "PPOAgent.rollout_length = 4",
    "PPOAgent.num_epochs = 1",
)
NIM, SELF_PLAY = "Runner.create_environment_fn = @Nim", "Player.self_play = @SelfPlay()"
ALPHA_ZERO, CENTRAL = "create_agent.agent_name = 'alpha_zero'", "PPOAgent.central_critic = True"
SEATS = "Runner.create_environment_fn = @Seats"


@gin.configurable
class Seats(JaxGame):
    """For three steps, each player sees its number and a random one, and is paid its number."""

    def __init__(self, count=2, has_state=False):
        self.observation_spaces = dict.fromkeys(range(count), Box(0.0, 99.0, (2,)))
        self.action_spaces = dict.fromkeys(range(count), Discrete(2))
        self.state_space = Box(0.0, 3.0, (1,)) if has_state else None

    def reset(self, key):
        count = len(self.action_spaces)
        seen = jnp.stack([jnp.arange(count), jax.random.uniform(key, count)], 1)
        return dict(enumerate(seen)), 0

    def step(self, key, time, actions):
        return self.reset(key)[0], time + 1, {n: n for n in actions}, time == 2, False, {}

    def global_state(self, time):
        return time


def test_alpha_zero_learns_the_game_of_the_manual(tmp_path):
    taken = nim.main(base_dir=tmp_path, evaluation_episodes=64)
    assert all(taken[stones] == stones % 4 for stones in taken if stones % 4)
    last = support.read_log(tmp_path)[-1]
    assert last["train_return"] is None and last["eval_return"] > 0.7
    assert (tmp_path / "best_policy.safetensors").exists()
    saved = tensor_file.read(max(tmp_path.glob("checkpoints/*.safetensors")), "checkpoint")
    replay = tensor_file.read(next(tmp_path.glob("checkpoints/replay/*")), "replay")
    with_state = [path for path in (*saved.arrays, *replay.arrays) if "stones" in path]
    assert with_state == ["environments/episodes/env/game/stones"]


def test_self_play_learns_it_too_and_keeps_its_pool_out_of_the_policy(tmp_path):
    own = NIM, "Runner.num_iterations = 3", "Runner.training_steps = 40_960"
    own += "PPOAgent.entropy_coefficient = 0.1", "MLP.hidden_sizes = (32,)"
    own += "create_gym_environment.environment_name = None", "LinearSchedule.start = 0.01"
    support.train(tmp_path, *own, files=["configs/self_play/ppo_tic_tac_toe.gin"])
    policy, winning = load_policy(tmp_path), np.array([n for n in range(16) if n % 4])
    taken = 1 + policy["bob"].act(winning, action_mask=np.arange(3) < winning[:, None])
    assert taken.tolist() == (winning % 4).tolist()
    assert list(policy.params) == ["ann"]
    ratings = [line["pool_rating"] for line in support.read_log(tmp_path)]
    assert 1_200 < ratings[0] < ratings[-1]


@pytest.mark.parametrize("agent_name", ["ppo", "maddpg"])
def test_a_learner_draws_one_seat_an_episode(agent_name, tmp_path):
    own = f"create_agent.agent_name = {agent_name!r}", "JointLearner.min_replay_history = 8"
    own += "Seats.count = 3", "ReplayBuffer.replay_capacity = 200", "ReplayBuffer.batch_size = 4"
    driver = support.train(tmp_path, *TINY, SEATS, SELF_PLAY, *own).driver
    assert support.read_log(tmp_path)[0]["updates"] > 0
    if agent_name == "ppo":
        ring, rows = driver.loop.buffer.solo["player_0"], driver.state.buffer_state.of("player_0")
        steps = views.newest(ring, rows, 6)
        assert steps.reward.shape == (6, 8) and (steps.reward == steps.observation[..., 0]).all()
        seats = np.array(steps.reward).reshape(2, 3, 8)
        assert (seats == seats[:, :1]).all() and (seats[0] != seats[1]).any()
        assert set(seats.flat) == {0, 1, 2}


def test_the_opponents_seat_is_played_by_the_snapshot(tmp_path):
    team = support.build(tmp_path, *TINY, SEATS, SELF_PLAY, "SelfPlay.latest_probability = 0").agent

    def always(action):
        params = team.init_params(jax.random.key(0))
        params["player_0"]["actor"]["mlp"]["output"]["bias"] = 99 * jnp.eye(2)[action]
        return params

    @jax.jit
    def act(key):
        params = team.init_state(always(0)).params | always(1)
        seen = jax.tree.map(lambda leaf: jnp.repeat(leaf, 32, 0), team.blank_observation())
        actions, _, extras = team.act(params, team.init_carry(32), seen, jnp.ones(32, bool), key, 0)
        return actions, extras["self-play"].seat

    actions, seat = act(jax.random.key(0))
    assert 0 < seat.sum() < 32
    assert (actions["player_0"] == 1 - seat).all() and (actions["player_1"] == seat).all()


@pytest.mark.parametrize("is_one_player", [False, True])
def test_self_play_and_its_pool_start_from_an_initial_policy(is_one_player, tmp_path, capsys):
    team = support.build(tmp_path, *TINY, SEATS, SELF_PLAY).agent
    policy = TeamPolicy(
        team, jax.tree.map(lambda x: jnp.full(x.shape, 0.25), params_template(team))
    )
    (policy["player_1"] if is_one_player else policy).save(file := tmp_path / "first.safetensors")
    start = f"Runner.initial_policy = {str(file)!r}", "Runner.training_steps = 8"
    params = support.train(
        tmp_path / "run", *TINY, SEATS, SELF_PLAY, *start
    ).driver.agent_state.params
    weights = params["player_0"], params["self-play"].members
    assert all((leaf == 0.25).all() for leaf in jax.tree.leaves(weights))
    assert "no player has made an update" in capsys.readouterr().err


@gin.configurable
class MiswrittenNim(nim.Nim):
    def __init__(self, prize=1, first=0):
        super().__init__(3)
        self.prize, self.first = prize, first

    def step(self, key, state, action):
        seen, state, rewards, *rest = super().step(key, state, action)
        return seen, state, {name: self.prize * own for name, own in rewards.items()}, *rest

    def current_player(self, state):
        return self.first + state["mover"]


@pytest.mark.parametrize(
    ("bindings", "error", "message"),
    [
        (("MiswrittenNim.first = 1",), InputError, "current_player has the value 2"),
        (("MiswrittenNim.prize = 100", ALPHA_ZERO), RunError, "reward_scale = 0.01 or less"),
    ],
)
def test_a_game_that_would_be_learnt_wrongly_stops_the_run(bindings, error, message, tmp_path):
    own = "Runner.create_environment_fn = @MiswrittenNim", "AlphaZeroAgent.rollout_length = 2"
    with pytest.raises(error, match=message):
        support.train(tmp_path, *TINY, *own, "AlphaZeroAgent.num_simulations = 2", *bindings)


def test_evaluation_takes_each_seat_in_turn_against_the_opponent(tmp_path):
    own = "Seats.count = 3", "Runner.evaluation_episodes = 12", "Runner.num_envs = 4"
    support.train(tmp_path, *TINY, SEATS, *own, "Opponent.policy = 'random'")
    line, episodes = support.read_log(tmp_path)[0], support.read_log(tmp_path, "episodes")
    assert [line[f"eval_return/player_{seat}"] for seat in range(3)] == [0, 3, 6]
    returns = [own["return"] for own in episodes if own["phase"] == "eval"]
    assert sorted(returns) == [0] * 4 + [3] * 4 + [6] * 4
    assert evaluate(tmp_path, episodes=4)["returns"] == [0, 3, 6, 0]
    alone = evaluate(tmp_path, episodes=1, gin_bindings=["Opponent.policy = None"])
    assert alone["player_returns"] == {"player_0": [0], "player_1": [3], "player_2": [6]}


def test_sharing_players_trace_their_network_once(tmp_path):
    def num_products(count):
        own = f"Seats.count = {count}", "Player.shares_with = 'player_0'"
        loop = support.build(tmp_path, *TINY, SEATS, *own).driver.loop
        (state, rest), key = loop.shapes, jax.random.key(0)
        inputs = state.params, rest.pending.carry, rest.pending.stack, jnp.ones(8, bool), key, 0.0
        return str(jax.make_jaxpr(loop.agent.act)(*inputs)).count("dot_general")

    assert 0 < num_products(2) == num_products(12)


@pytest.mark.parametrize("has_state", [False, True])
def test_only_the_critic_reads_beyond_its_player(has_state, tmp_path):
    own = f"Seats.has_state = {has_state}", "Player.shares_with = 'player_0'", "Seats.count = 3"
    team = support.build(tmp_path, *TINY, SEATS, CENTRAL, *own).agent

    @jax.jit
    def read(seen):
        params, key = team.init_params(jax.random.key(0)), jax.random.key(1)
        extras = team.act(params, team.init_carry(4), seen, jnp.ones(4, bool), key, 0, Mode.TRAIN)
        return extras[2]["player_0"].value, extras[2]["player_0"].log_prob

    def changed(*path):
        seen = jax.tree.map(lambda leaf: jnp.repeat(leaf + 1, 4, 0), team.blank_observation())
        before, holder = read(seen), seen[path[0]] if len(path) > 1 else seen
        holder[path[-1]] = holder[path[-1]].at[2].add(0.5)
        return [np.flatnonzero(a != b).tolist() for a, b in zip(before, read(seen), strict=True)]

    assert changed("players", "player_0") == [[2], [2]]
    assert changed("players", "player_1") == [[] if has_state else [2], []]
    assert not has_state or changed("state") == [[2], []]


def test_a_mappo_player_acts_alone_when_it_is_loaded_frozen_or_exported(tmp_path):
    support.train(tmp_path / "run", *TINY, SEATS, CENTRAL, "PPOAgent.stack_size = 2")
    load_policy(tmp_path / "run")["player_1"].save(file := tmp_path / "alone.safetensors")
    alone, seen = load_policy(file), np.float32([1, 0.5])
    assert alone.act(seen) == alone.act({"observation": np.c_[0 * seen, seen]})
    with pytest.raises(InputError, match="The critic also reads central"):
        alone.value(seen)
    frozen = f"player_0/Player.frozen_policy = {str(file)!r}"
    team = support.build(tmp_path / "next", *TINY, SEATS, frozen).agent
    beside_it = TeamPolicy(team, jax.tree.map(jnp.zeros_like, params_template(team)))
    with pytest.raises(InputError, match="has a frozen policy as player_0"):
        match([beside_it, "random"])
    if JAX_RELEASE < (0, 12):
        assert len(export(tmp_path / "run", tmp_path / "alone.onnx", "player_1").inputs) == 1


def pgx(name):
    return (
        "create_gym_environment.backend = 'pgx'",
        f"create_gym_environment.environment_name = {name!r}",
    )


@gin.configurable
class Unequal(Seats):
    def __init__(self, takes_turns=False):
        super().__init__()
        self.takes_turns, self.action_spaces = takes_turns, {0: Discrete(2), 1: Discrete(3)}


@gin.configurable
class Miswritten(Seats):
    def __init__(self, fault):
        super().__init__()
        self.fault, self.takes_turns = fault, fault == "turns"
        self.state_space = Box(0.0, 3.0, (2,)) if fault == "state" else None
        if fault == "key":
            self.observation_spaces = dict.fromkeys(range(2), Dict(central=Discrete(2)))

    def step(self, key, time, actions):
        seen, time, rewards, ended, *rest = super().step(key, time, actions)
        return {
            "rewards": (seen, time, jnp.zeros(2), ended, *rest),
            "flags": (seen, time, rewards, dict.fromkeys(rewards, ended), *rest),
        }.get(self.fault, (seen, time, rewards))


def miswritten(fault):
    return "Runner.create_environment_fn = @Miswritten", f"Miswritten.fault = {fault!r}"


UNEQUAL, CARTPOLE = (
    "Runner.create_environment_fn = @Unequal",
    "create_gym_environment.environment_name = 'CartPole-v1'",
)
PETTING_ZOO = "create_pettingzoo_environment.environment_name = 'classic/tictactoe-v3'"
EVALUATES = "Runner.evaluation_episodes = 2"


@pytest.mark.parametrize(
    ("bindings", "message"),
    [
        ((ALPHA_ZERO, *pgx("kuhn_poker")), "kuhn_poker.has_hidden_information.*would cheat"),
        ((ALPHA_ZERO, SEATS), "Seats.has_hidden_information"),
        ((ALPHA_ZERO, PETTING_ZOO), "not a compiled game"),
        ((ALPHA_ZERO, CARTPOLE), "AlphaZeroAgent needs a game"),
        ((NIM, f"bob/{ALPHA_ZERO}"), "bob's AlphaZeroAgent .* every seat"),
        ((NIM, f"ann/{ALPHA_ZERO}", "bob/create_agent.agent_name = 'dqn'"), "bob.*of its own"),
        ((NIM, SELF_PLAY, "bob/create_agent.agent_name = 'dqn'"), "bob.*of its own"),
        ((NIM, f"bob/{SELF_PLAY}"), "without a scope"),
        ((NIM, SELF_PLAY, "bob/Player.frozen_policy = 'a'"), "bind Opponent.policy"),
        ((CARTPOLE, SELF_PLAY), "self_play needs a game"),
        ((UNEQUAL, SELF_PLAY), r"player_1's action_space is Discrete\(3\)"),
        ((UNEQUAL, "Unequal.takes_turns = True"), "one action space"),
        ((CARTPOLE, CENTRAL), "central_critic is for a game"),
        ((SEATS, CENTRAL, "PPOAgent.share_features_extractor = True"), "central_critic gives"),
        ((*miswritten("key"), CENTRAL), "adds the key 'central'"),
        ((CARTPOLE, EVALUATES, "Opponent.policy = 'random'"), "no seat for one"),
        ((NIM, EVALUATES, "Opponent.policy = 'absent'"), "absent"),
        (miswritten("turns"), r"Give it current_player\(state\)"),
        (miswritten("rewards"), "rewards of Miswritten must be a dict .* 0, 1"),
        (miswritten("flags"), "terminated flag must be one number"),
        (miswritten("state"), r"global_state has the shape \(\), but its state_space"),
        (miswritten("results"), "step must return"),
    ],
)
def test_what_cannot_work_is_refused_before_anything_is_written(bindings, message, tmp_path):
    with pytest.raises(InputError, match=message):
        support.build(tmp_path / "run", *TINY, *bindings)
    assert not (tmp_path / "run").exists()
