import dataclasses
import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary

from agents import MLP, AlphaZeroAgent, Mode, ResNet
from agents.multi_agent.alpha_zero import AlphaZeroExamples
from benchmarks import game_oracles as oracles
from replay_memory import Step
from runners import run_experiment
from runners.environments import factories

POWERS = 3 ** np.arange(9)


def test_the_oracle_has_the_known_counts():
    values = [oracles.value(board) for board in oracles.unfinished()]
    assert len(oracles.positions()) == 5_478
    assert [values.count(own) for own in (1, 0, -1)] == [2_836, 1_052, 632]
    lowest = [oracles.free_cells(board)[0] for board in oracles.unfinished()]
    best = [
        max(oracles.free_cells(board), key=lambda move: -oracles.value(oracles.after(board, move)))
        for board in oracles.unfinished()
    ]
    assert [oracles.num_losing_lines(best, seat) for seat in (0, 1)] == [0, 0]
    assert min(oracles.num_losing_lines(lowest, seat) for seat in (0, 1)) > 0


def test_the_plain_tree_search_wins_and_blocks():
    planes, rng = np.zeros((6, 7, 2), bool), random.Random(0)
    planes[3:, 0, 1] = planes[5, [2, 6], 0] = planes[4, 6, 0] = True
    assert oracles.uct_move(oracles.connect_four_position(planes), 1_000, rng) == 0
    planes[[3, 2], [6, 0], [0, 0]] = planes[5, 3, 1] = True
    assert oracles.uct_move(oracles.connect_four_position(planes), 64, rng) == 6


class Omniscient(AlphaZeroAgent):
    """Has uniform logits, and each position's true value."""

    def evaluate(self, values, observation):
        marks = observation["observation"].reshape(-1, 9, 2).astype(int)
        value = values[(marks[..., 0] - marks[..., 1] + 1) @ POWERS]
        return jnp.where(observation["action_mask"], 0.0, -1e30), value


def as_episodes(game, boards):
    """Pgx's own states, in which either of its players may have begun."""
    cells = np.array(boards)
    colour = np.int32((cells != 0).sum(1) % 2)
    keys = jax.random.split(jax.random.key(0), len(cells))
    episodes = jax.vmap(game.reset)(keys).episode
    pgx, first = episodes.env.game
    board = np.int32(
        np.select([cells == 1, cells == -1], [colour[:, None], 1 - colour[:, None]], -1)
    )
    pgx = pgx.replace(
        _x=pgx._x._replace(color=colour, board=board),
        current_player=(first + colour) % 2,
        legal_action_mask=cells == 0,
    )
    state = episodes.env._replace(game=episodes.env.game._replace(pgx=pgx))
    return jax.tree.map(jnp.asarray, episodes._replace(env=state))


@pytest.mark.parametrize(("sign", "num_optimal"), [(1, 4_520), (-1, 2_337)])
def test_one_ply_of_search_on_true_values_plays_perfectly(sign, num_optimal):
    game = factories.adapt(run_experiment.create_gym_environment("tic_tac_toe", backend="pgx"))
    own = game.spec.of_player("player_0")
    agent = Omniscient(
        observation_space=own.observation_space,
        action_space=own.action_space,
        evaluation_simulations=16,
        max_depth=1,
    )
    values = np.zeros(3**9, np.float32)
    for board in oracles.positions():
        values[(np.array(board) + 1) @ POWERS] = oracles.value(board)
    simulator = game.simulator(as_episodes(game, oracles.unfinished()))

    def step(*inputs):
        outcome = simulator.step(*inputs)
        return outcome._replace(discount=sign * outcome.discount)

    seen = jax.tree.map(jnp.asarray, oracles.observations(oracles.unfinished()))
    moves, _ = agent.search(
        *(jnp.asarray(values), seen, dataclasses.replace(simulator, step=step)),
        *(jax.random.key(0), Mode.GREEDY),
    )
    assert oracles.num_optimal(moves.tolist()) == num_optimal


def create(shape=(2,), **settings):
    space = Dict(observation=Box(0.0, 1.0, shape), action_mask=MultiBinary(3))
    return AlphaZeroAgent(observation_space=space, action_space=Discrete(3), **settings)


def test_the_loss_is_the_one_worked_by_hand():
    agent = create(network=MLP(hidden_sizes=()))
    params = jax.tree.map(jnp.zeros_like, agent.init_params(jax.random.key(0)))
    params["policy"]["output"]["bias"] = jnp.log(jnp.array([1.0, 3.0, 4.0]))
    params["value"]["output"]["bias"] = jnp.arctanh(jnp.array([0.5]))
    batch = AlphaZeroExamples(
        {"observation": jnp.zeros((2, 2)), "action_mask": jnp.array([[1, 1, 0], [1, 1, 1]])},
        improved_policy=jnp.array([[0.5, 0.5, 0.0], [0.0, 0.0, 1.0]]),
        outcome=jnp.array([-1.0, 1.0]),
        has_finished=jnp.array([True, False]),
    )
    policy_loss = -(0.5 * np.log(1 / 4) + 0.5 * np.log(3 / 4) + np.log(4 / 8)) / 2
    assert agent.loss(params, batch)[0] == pytest.approx(policy_loss + 1.5**2 / 2 / 2)


def test_an_outcome_reaches_back_through_its_game_and_counts_only_if_that_finished():
    reward = jnp.array([0.0, -1, 0, 0.5, 0.25, 1, 0.5, 0])[:, None]
    terminated, truncated = (
        jnp.isin(jnp.arange(8), jnp.array(own))[:, None] for own in ([1, 5], 3)
    )
    rollout = Step(reward, None, reward, terminated, truncated, None, extras=reward)
    _, examples = create(reward_scale=0.5).prepare(None, rollout)
    assert examples.has_finished.tolist() == [1, 1, 0, 0, 1, 1, 0, 0]
    assert examples.outcome[examples.has_finished].tolist() == [-0.5, -0.5, 0.625, 0.5]


def test_a_board_gets_the_published_network():
    agent = create((9, 9, 17))
    shapes = jax.eval_shape(agent.init_params, jax.random.key(0))
    weights = {name: shapes[name] for name in ("encoder", "policy", "value")}
    tower = (9 * 17 + 1) * 128 + 12 * (9 * 128 + 1) * 128 + 13 * 2 * 128
    policy = 129 * 2 + 4 + (2 * 81 + 1) * 3
    value = 129 + 2 + 82 * 128 + 129
    assert sum(leaf.size for leaf in jax.tree.leaves(weights)) == tower + policy + value


def test_batch_statistics_move_in_updates_and_are_frozen_in_play():
    agent = create((5, 5, 1), network=ResNet(channels=2, num_blocks=1))
    boards = jax.random.uniform(key := jax.random.key(0), (4, 5, 5, 1))
    seen = {"observation": boards, "action_mask": jnp.ones((4, 3))}
    batch = AlphaZeroExamples(seen, jnp.eye(3)[jnp.arange(4) % 3], jnp.ones(4), jnp.ones(4))

    @jax.jit
    def run():
        before = agent.init(key)
        params = agent.update(before, batch, key, jnp.zeros(()))[0].params
        alone = agent.evaluate(params, jax.tree.map(lambda leaf: leaf[:1], seen))[0]
        return before.params, params, alone, agent.evaluate(params, seen)[0]

    before, after, alone, together = run()
    moved = jax.tree.map(lambda a, b: (a != b).any(), before["statistics"], after["statistics"])
    assert len(jax.tree.leaves(moved)) == 10 and jax.tree.all(moved)
    np.testing.assert_allclose(alone[0], together[0], rtol=1e-5)
