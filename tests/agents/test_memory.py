"""Cells inside agents: learning replays what acting computed, and policies keep it."""

import gymnasium
import jax
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete

from agents import (
    MLP,
    S5,
    DQNAgent,
    GTrXL,
    InputError,
    MinGRU,
    Policy,
    PPOAgent,
    PQNAgent,
    ReplayBuffer,
    SACAgent,
    load_model,
    load_policy,
)
from agents.value import dqn, pqn
from replay_memory import Selection, Step, sequences, views
from runners.export import export
from runners.run_experiment import load_gin_configs
from tests import support
from tests.agents.value import parts

STEPS, KEY = 24, jax.random.key(0)
TRANSFORMER = GTrXL(num_layers=2, context_length=3)
CELLS = {"s5": S5(), "min_gru": MinGRU(), "gtrxl": TRANSFORMER}


def make(cls, cell, **settings):
    actions = Box(-1, 1, (1,)) if cls is SACAgent else Discrete(3)
    return cls(
        observation_space=Box(-1, 1, (2,)),
        action_space=actions,
        network=MLP(hidden_sizes=(4,)),
        recurrent=cell,
        memory_size=4,
        sequence_length=4,
        **settings,
    )


def play(agent, params):
    """Stores two environments' steps. Returns the values at them, and at their true successors."""
    observations, successors = np.random.default_rng(0).random((2, STEPS + 1, 2, 2), "f")
    terminated, truncated = np.zeros((2, STEPS, 2), bool)
    terminated[13, 0] = truncated[[7, 17], 1] = truncated[21, 0] = True
    successors = np.where((terminated | truncated)[..., None], successors[1:], observations[1:])
    is_first = np.vstack([[True, True], terminated | truncated])[:-1]

    def step(carry, row):
        observation, successor, is_first = row
        value = agent.readouts(params, views.zero_where(is_first, carry), observation)["value"]
        action, carry, extras = agent.act(params, carry, observation, is_first, KEY, 0.0)
        return carry, (action, extras, value, agent.readouts(params, carry, successor)["value"])

    @jax.jit
    def run():
        rows = observations[:-1], successors, is_first
        _, (action, extras, *values) = jax.lax.scan(step, agent.init_carry(2), rows)
        steps = Step(rows[0], action, 0 * values[0], terminated, truncated, successors, extras)
        empty = ring.init(jax.tree.map(lambda leaf: leaf[0], steps))
        return ring.extend(empty, steps, np.ones((STEPS, 2), bool)), *values

    ring = agent.memory.buffer(2, 1)
    return ring, *run(), terminated


def stored_numbers_of_a_step(rows):
    return sum(leaf[0, 0].size for leaf in jax.tree.leaves(rows.steps.data.extras))


@pytest.mark.parametrize(
    ("cls", "name"), [(PPOAgent, "gtrxl"), (PQNAgent, "gtrxl"), (PPOAgent, "s5")]
)
def test_a_rollout_replays_the_values_that_were_acted_on(cls, name):
    one_step_returns = {"gae_lambda" if cls is PPOAgent else "q_lambda": 0.0}
    agent = make(cls, CELLS[name], rollout_length=8, gamma=1.0, **one_step_returns)
    state = parts.random_state(agent)
    ring, rows, values, next_values, terminated = play(agent, state.params)

    @jax.jit
    def replay(rows):
        steps = views.newest(ring, rows, agent.memory.earlier_steps + 8)
        _, batch = agent.prepare(state, agent.rollout_in(steps))
        if cls is PQNAgent:
            batch = pqn.with_history(batch)
            return agent.q_values(state.params, batch.observation).max(-1), batch.target
        inputs = batch.observation, batch.hidden_states, batch.is_first
        features = agent.encode_all(state.params, *inputs)[0]["critic"]
        return agent.values(state.params, features.reshape(16, -1))["reward"], batch.target

    parts.assert_close(replay(rows), [values[-8:].T, (next_values * ~terminated)[-8:].T])
    if name == "gtrxl":
        encoders = 2 if cls is PPOAgent else 1
        assert stored_numbers_of_a_step(rows) <= encoders * (2 * 4 + 1) + 3


@pytest.mark.parametrize(
    ("cls", "name"), [(DQNAgent, "gtrxl"), (SACAgent, "gtrxl"), (DQNAgent, "min_gru")]
)
def test_a_replay_gives_the_values_that_were_acted_on(cls, name):
    agent = make(cls, CELLS[name], replay=ReplayBuffer(replay_capacity=99))
    state, burn_in = parts.random_state(agent), agent.memory.burn_in
    ring, rows, values, next_values, _ = play(agent, state.params)
    row, column = np.array([8, 10, 14, 18]), np.array([0, 0, 1, 0])

    @jax.jit
    def replay(rows):
        batch = sequences(ring, rows, Selection(row - burn_in, column, np.ones(4)), 1, 4, burn_in)
        if cls is DQNAgent:
            batch = dqn.with_history(batch)
            both = batch.observation, batch.next_observation
            return [agent.q_values(state.params, inputs).max(-1) for inputs in both]
        both = (agent.features(state.params, role, batch) for role in ("actor", "critic"))
        return [
            agent.q_values(state.params, features, (greedy(of_actor), none)).min(1)
            for of_actor, features in zip(*both, strict=True)
        ]

    def greedy(features):
        return jax.numpy.tanh(agent.distribution(state.params, features, None).mean)

    none, learnt = np.zeros((16, 0)), (row[:, None] + np.arange(4), column[:, None])
    parts.assert_close(replay(rows), [values[learnt], next_values[learnt]])
    assert (burn_in, stored_numbers_of_a_step(rows)) == ((6, 0) if name == "gtrxl" else (0, 4))


@pytest.mark.parametrize(
    ("cls", "name"), [(PPOAgent, "s5"), (DQNAgent, "min_gru"), (SACAgent, "gtrxl")]
)
def test_a_cell_goes_into_policy_files_models_and_onnx(cls, name, tmp_path):
    agent = make(cls, CELLS[name])
    Policy(agent, parts.random_state(agent).params).save(tmp_path / "policy")
    policy = load_policy(tmp_path / "policy")
    assert policy.agent == agent
    network = policy.network("q_network" if cls is DQNAgent else "actor")
    network.save(tmp_path / "model")
    _, memory = network(observation := np.ones((1, 2), "f"))
    second = load_model(tmp_path / "model")(observation, memory=memory)
    assert support.trees_equal(second, network(observation, memory=memory))
    assert not support.trees_equal(second[1], memory)
    # Export compares the model with the policy over several steps, and raises if they differ.
    export(tmp_path / "policy", tmp_path / "policy.onnx")
    assert b"state/memories" in (tmp_path / "policy.onnx").read_bytes()


def test_a_name_takes_its_cells_bindings_into_the_policy_file(tmp_path):
    load_gin_configs([], ["GTrXL.context_length = 2"])
    agent = make(DQNAgent, "gtrxl")
    Policy(agent, parts.random_state(agent).params).save(tmp_path / "policy")
    load_gin_configs([], ["GTrXL.context_length = 5"])
    assert load_policy(tmp_path / "policy").agent.cell.window == 2


def test_a_policy_resets_only_the_marked_rows():
    agent = make(DQNAgent, "gru", stack_size=2, previous_reward=True)
    policy, frames = Policy(agent, parts.random_state(agent).params), np.ones((3, 2), "f")
    fresh = policy.q_values(frames)
    policy.act(frames)
    policy.reset(rows=np.array([False, True, False]))
    policy.observe(np.ones(3))
    after_reset = policy.q_values(frames)
    policy.reset()
    policy.act(frames)
    policy.observe(np.ones(3))
    undisturbed = policy.q_values(frames)
    assert not np.allclose(fresh, undisturbed)
    np.testing.assert_array_equal(after_reset, [undisturbed[0], fresh[1], undisturbed[2]])
    with pytest.raises(InputError, match=r"rows=mask"):
        policy.reset(np.ones(3, bool))
    for rows in ([0, 2, 1], [True]):
        with pytest.raises(InputError, match="True or False for each of the last batch's 3 rows"):
            policy.reset(rows=rows)


@pytest.mark.parametrize(
    ("actions", "total"), [("000G", 1), ("000W", 0), ("200G", -1), ("001G", -1 / 3), ("0000", 0)]
)
def test_the_t_maze_pays_for_the_cued_arm_in_time(actions, total):
    env = gymnasium.make("runners.run_experiment:TMaze-v0", length=3)
    cues = set()
    for seed in range(6):
        (at_junction, cue), _ = env.reset(seed=seed)
        cues.add(cue)
        turns = {"G": 1 if cue > 0 else 3, "W": 3 if cue > 0 else 1}
        steps = [env.step(turns.get(action) or int(action)) for action in actions]
        observations, rewards, endings, *_ = zip(*steps, strict=True)
        assert sum(rewards) == pytest.approx(total) and endings == (False, False, False, True)
        assert not at_junction and not np.any(observations[:2])
        assert observations[2].tolist() == [actions.startswith("000"), 0]
    assert cues == {-1, 1}


@pytest.mark.parametrize("name", CELLS)
def test_a_preset_solves_the_t_maze(name, tmp_path):
    short = (
        "Runner.target_return = 0.95",
        "Runner.training_steps = 10_240",
        "Runner.num_iterations = 20",
    )
    support.train(tmp_path, *short, files=[f"configs/memory/ppo_{name}.gin"])
    assert support.read_log(tmp_path)[-1]["eval_return"] >= 0.95
