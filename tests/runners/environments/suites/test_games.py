"""Each adapter of a game is stepped beside the raw suite, across an ending."""

import sys

import jax
import jax.numpy as jnp
import numpy as np
import pgx
import pytest

from agents import InputError
from runners.environments import factories
from runners.run_experiment import create_gym_environment
from tests import support


def opened(backend, name, **options):
    return factories.adapt(create_gym_environment(name, backend=backend, **options))


def play(game, length, rng):
    """Yields each step's key, first state, actions and results, under random legal actions."""
    step = jax.jit(lambda *inputs: game.step(*inputs, None))
    state, seen = jax.jit(game.reset)(jax.random.key(0))
    for index in range(length):
        actions = {}
        for name, own in seen["players"].items():
            legal = own["action_mask"] if isinstance(own, dict) else [1] * game.action_space[name].n
            actions[name] = jnp.int32(rng.choice(np.flatnonzero(legal)))
        after, timestep, ending = step(key := jax.random.key(index), state, actions)
        yield key, state.env.game, actions, timestep, ending
        state, seen = after, timestep.observation


@pytest.mark.parametrize("name", ["tic_tac_toe", "kuhn_poker"])
def test_pgxs_players_are_numbered_from_whoever_begins(name):
    game, raw = opened("pgx", name), pgx.make(name)
    raw_step, beginners, returns, is_first = jax.jit(raw.step), set(), np.zeros(2), True
    for key, state, actions, timestep, ending in play(game, 60, np.random.default_rng(0)):
        if is_first:
            assert state.pgx._step_count == 0
            beginners.add(first := int(state.pgx.current_player))
            expected = state.pgx
        expected = raw_step(expected, actions[f"player_{expected.current_player ^ first}"], key)
        after, mover = timestep.next_observation, int(expected.current_player ^ first)
        seen = after["players"][f"player_{mover}"]
        assert seen.keys() == {"observation", "action_mask"}
        np.testing.assert_array_equal(seen["observation"], expected.observation)
        np.testing.assert_array_equal(seen["action_mask"], expected.legal_action_mask)
        assert timestep.reward.tolist() == [expected.rewards[seat ^ first] for seat in (0, 1)]
        assert (timestep.terminated, timestep.truncated) == (expected.terminated, False)
        returns += timestep.reward
        if is_first := bool(expected.terminated):
            assert after["terminated"].all() and timestep.observation["acts"].tolist() == [1, 0]
            assert [ending.info[f"return/player_{seat}"] for seat in (0, 1)] == returns.tolist()
            returns = np.zeros(2)
        else:
            assert after["acts"].tolist() == [mover == 0, mover == 1]
    assert beginners == {0, 1}


def test_a_poker_player_sees_its_own_card_and_can_be_told_its_seat():
    start = opened("pgx", "kuhn_poker", with_seat=True).reset(jax.random.key(3))
    state = start.episode.env.game
    for seat, seen in enumerate(start.observation["players"].values()):
        assert seen["observation"][:3].argmax() == state.pgx._cards[seat ^ state.first]
        assert seen["seat"] == seat


@pytest.mark.parametrize(("name", "side"), [("go_9x9", 9), ("go_19x19", 19)])
def test_go_has_the_board_that_its_name_says(name, side):
    assert opened("pgx", name).action_space["player_0"].n == side**2 + 1


@pytest.mark.parametrize(
    ("name", "options", "lengths", "is_cut"),
    [("MPE_simple_spread_v3", {"max_steps": 4}, {5}, True), ("switch_riddle", {}, None, False)],
)
def test_jaxmarl_keeps_the_last_observation_and_tells_the_time_limit(
    name, options, lengths, is_cut
):
    game, endings = opened("jaxmarl", name, **options), []
    raw = sys.modules["jaxmarl"].make(name, **options)
    for key, state, actions, timestep, ending in play(game, 12, np.random.default_rng(0)):
        seen, _, rewards, dones, _ = raw.step_env(key, state.env, actions)
        for index, player in enumerate(raw.agents):
            own = timestep.next_observation["players"][player]
            np.testing.assert_allclose(own, seen[player], atol=1e-6)
            assert timestep.reward[index] == pytest.approx(float(rewards[player]), abs=1e-6)
        done = bool(dones["__all__"])
        assert (timestep.terminated, timestep.truncated) == (done and not is_cut, done and is_cut)
        endings += [int(ending.length)] * done
    assert len(endings) >= 2 and lengths in (None, set(endings))


def test_smax_gives_its_masks_and_its_world_state():
    game = opened("jaxmarl", "HeuristicEnemySMAX")
    raw, start = game.env.env, jax.jit(game.reset)(key := jax.random.key(0))
    seen, state = raw.reset(key)
    np.testing.assert_allclose(start.observation["state"], seen["world_state"], atol=1e-6)
    for name, mask in raw.get_avail_actions(state).items():
        np.testing.assert_array_equal(start.observation["players"][name]["action_mask"], mask)


def test_loading_jaxmarl_prints_nothing_and_leaves_the_streams_alone():
    code = """import io, sys
from runners.run_experiment import create_gym_environment
sys.stdout, sys.stderr = streams = io.StringIO(), io.StringIO()
create_gym_environment('switch_riddle', backend='jaxmarl')
sys.exit(bool(streams[0].getvalue()) or (sys.stdout, sys.stderr) != streams)"""
    result = support.run_python("-c", code)
    assert (result.returncode, result.stdout) == (0, "")


@pytest.mark.parametrize(
    ("backend", "name", "options", "message"),
    [
        ("jaxmarl", "MPE_simple_spread", {}, "MPE_simple_spread_v3"),
        ("jaxmarl", "MPE_simple_spread_v3", {"max_step": 3}, "no such argument.*max_steps"),
        ("jaxmarl", "JaxRobotarium_rware", {}, "cannot make JaxRobotarium_rware"),
        ("jaxmarl", "storm", {}, "storm is not supported"),
        ("pgx", "tic_tac_toe", {"with_seats": True}, "no such argument.*with_seat"),
        ("pgx", "2048", {"with_seat": True}, "no such argument"),
    ],
)
def test_a_wrong_name_or_argument_is_named(backend, name, options, message):
    with pytest.raises(InputError, match=message):
        opened(backend, name, **options)
