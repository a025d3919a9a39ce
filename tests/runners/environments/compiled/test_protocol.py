"""`JaxEnvironment`: what the library adds around it, with a pool and with thousands of copies."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete

from agents.errors import InputError
from replay_memory import views
from runners import run_experiment
from runners.experiment import open_run, progress
from tests import support

A2C = (
    "create_agent.agent_name = 'a2c'",
    "A2CAgent.rollout_length = 16",
    "MLP.hidden_sizes = (4,)",
    "Runner.num_envs = 4",
    "Runner.num_iterations = 2",
    "Runner.training_steps = 64",
    "Runner.evaluation_episodes = 12",
)


class Level(run_experiment.JaxEnvironment):
    """Shows a random level and the step count, and pays the level. A high one ends at once."""

    observation_space, action_space = Box(0.0, 9.0, (2,)), Discrete(2)
    max_episode_steps = 2

    def reset(self, key):
        state = jnp.stack([jax.random.uniform(key), 0.0])
        return state, state

    def step(self, key, state, action):
        state = state.at[1].add(1)
        return state, state, state[0], state[0] > 0.7, False, {"level": state[0]}


class PooledLevel(Level):
    reset_pool_period = 8


def train(folder, factory, *bindings):
    run_experiment.load_gin_configs([], [*A2C, *bindings])
    runner = run_experiment.Runner(folder, create_environment_fn=factory)
    runner.run_experiment()
    return runner


def rollout_of(runner):
    steps = views.newest(runner.driver.loop.buffer, runner.driver.state.buffer_state, 16)
    return jax.tree.map(np.array, steps)


def test_the_library_resets_limits_and_keeps_final_observations(tmp_path):
    steps = rollout_of(train(tmp_path, Level))

    level, count = np.moveaxis(steps.observation, -1, 0)
    np.testing.assert_array_equal(steps.next_observation, np.stack([level, count + 1], -1))
    np.testing.assert_array_equal(steps.terminated, level > 0.7)
    np.testing.assert_array_equal(steps.truncated, count == 1)
    assert len(np.unique(level)) == (count == 0).sum() + (count[0] == 1).sum()


def test_a_pool_is_refreshed_and_never_repeats_in_evaluation(tmp_path):
    runner = train(tmp_path, PooledLevel)

    # Each environment shows the last level of the previous pool, and those of two more.
    levels = rollout_of(runner).observation[..., 0].T
    assert [len(set(own)) for own in levels] == [3] * 4
    episodes = support.read_log(tmp_path, "episodes")
    evaluated = [line["return"] for line in episodes if line["phase"] == "eval"]
    assert len(set(evaluated)) == len(evaluated) == 24


def test_past_the_cap_episodes_are_only_summed_and_means_stay_exact(tmp_path, monkeypatch, capsys):
    many = "Runner.num_envs = 4096", "Runner.training_steps = 65536", "Runner.num_iterations = 1"
    train(tmp_path / "all", Level, *many)
    for module in open_run, progress:
        monkeypatch.setattr(module, "MOST_LISTED_EPISODES", 100)
    train(tmp_path / "capped", Level, *many)

    every, listed = (support.read_log(tmp_path / name, "episodes") for name in ("all", "capped"))
    assert listed == every[:100] + every[-12:] and len(every) > 32_000
    (line,) = support.read_log(tmp_path / "capped")
    assert line == pytest.approx(support.read_log(tmp_path / "all")[0], rel=1e-6)
    assert line["train_episodes"] == len(every) - 12
    assert line["train_return"] == pytest.approx(np.mean([e["return"] for e in every[:-12]]))
    assert capsys.readouterr().err.count("lists only the first 100 episodes") == 1


@pytest.mark.parametrize(
    ("member", "value", "message"),
    [
        ("action_space", lambda self: Discrete(2), "needs the attribute action_space"),
        ("max_episode_steps", 0, "max_episode_steps"),
        ("reset", lambda self, key: jnp.zeros(2), r"must return \(observation, state\)"),
        ("step", lambda self, key, state, action: (state, state, 0.0, False, {}), "must return"),
        ("observation_space", Box(0.0, 1.0, (3,)), r"shape \(2,\), but"),
    ],
)
def test_a_wrong_environment_is_refused_with_the_cure(tmp_path, member, value, message):
    with pytest.raises(InputError, match=message):
        train(tmp_path / "run", type("Wrong", (Level,), {member: value}))
    assert not (tmp_path / "run").exists()


def test_a_pool_costs_one_reset_for_each_period(tmp_path):
    calls = []

    class Counted(PooledLevel):
        def reset(self, key):
            state, _ = super().reset(key)
            count = functools.partial(jax.pure_callback, vmap_method="broadcast_all")
            state = count(lambda own: calls.append(None) or own, state, state)
            return state, state

    train(tmp_path, Counted, "Runner.evaluation_episodes = 0")
    assert len(calls) == 1 + 32 // 8
