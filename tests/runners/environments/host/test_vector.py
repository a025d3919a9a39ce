"""Vector environments in each auto-reset mode, beside the same environments one by one."""

import functools
import importlib.util

import gymnasium
import jax
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorWrapper

from agents.errors import InputError
from replay_memory import views
from runners import run_experiment
from tests import support
from tests.runners import disturbances
from tests.runners.environments import toys

DQN = (*support.TINY_DQN, "Runner.num_envs = 3", "Runner.training_steps = 96")
PPO = (
    "create_agent.agent_name = 'ppo'",
    "Runner.num_iterations = 1",
    "Runner.training_steps = 12",
    "PPOAgent.rollout_length = 6",
    "PPOAgent.num_epochs = 1",
    "PPOAgent.gamma = 0.5",
    "PPOAgent.gae_lambda = 1",
    "Adam.learning_rate = 0",
    "MLP.hidden_sizes = (8,)",
)
needs_envpool = pytest.mark.skipif(not importlib.util.find_spec("envpool"), reason="No EnvPool.")


def cartpole():
    return gymnasium.make("CartPole-v1", max_episode_steps=12)


def vector(mode, member=cartpole, count=3):
    return SyncVectorEnv([member] * count, autoreset_mode=mode)


def wrapped(*arguments):
    """A wrapper leaves the vector to reset its members itself."""
    return VectorWrapper(vector(*arguments))


def build(folder, factory, *bindings):
    run_experiment.load_gin_configs([], bindings)
    return run_experiment.TrainRunner(folder, create_environment_fn=factory)


def train(*arguments):
    runner = build(*arguments)
    runner.run_experiment()
    return runner


class Counter(gymnasium.Env):
    """Shows its step count and pays it. Episodes end at 2, 3, 2, ... steps, the longer by time."""

    observation_space, action_space = Box(0.0, 9.0, (1,)), Discrete(2)

    def __init__(self, first=0):
        self.episode = first

    def reset(self, *, seed=None, options=None):
        self.count, self.episode = 0, self.episode + 1
        return np.float32([0]), {}

    def step(self, action):
        self.count += 1
        ended, is_long = self.count == 2 + self.episode % 2, self.episode % 2 == 1
        flags = ended and not is_long, ended and is_long
        return np.float32([self.count]), float(self.count), *flags, {"count": self.count}


def counters(mode):
    members = [Counter, functools.partial(Counter, 1)]
    return VectorWrapper(SyncVectorEnv(members, autoreset_mode=mode))


@pytest.fixture(scope="module")
def separate(tmp_path_factory):
    return disturbances.outcome(train(tmp_path_factory.mktemp("separate"), cartpole, *DQN))


@pytest.mark.parametrize("mode", AutoresetMode)
def test_a_vector_gives_the_transitions_of_separate_environments(tmp_path, separate, mode):
    runner = train(tmp_path, functools.partial(vector, mode), *DQN)

    ours = disturbances.outcome(runner)
    assert {line["length"] == 12 for line in ours["episodes"]} == {True, False}
    assert {name for name in ours if ours[name] != separate[name]} <= {"policy.safetensors"}


@pytest.mark.parametrize("mode", AutoresetMode)
def test_a_step_that_only_resets_is_neither_stored_nor_counted(tmp_path, mode):
    runner = train(tmp_path, functools.partial(counters, mode), *PPO)

    driver = runner.driver
    rollout = views.newest(driver.loop.buffer, driver.state.buffer_state, 6)
    before, after = (
        np.array(rollout.observation[..., 0]),
        np.array(rollout.next_observation[..., 0]),
    )
    np.testing.assert_array_equal(after, before + 1)
    np.testing.assert_array_equal(rollout.reward, after)
    np.testing.assert_array_equal(before[1:], np.where(rollout.ended, 0, after)[:-1])
    assert set(after[rollout.terminated]) == {2} and set(after[rollout.truncated]) == {3}
    (line,) = support.read_log(tmp_path)
    assert (line["env_steps"], line["updates"]) == (int(driver.state.buffer_state.size.sum()), 1)
    assert line["train_count"] == line["train_length"]

    # With a rate of 0 the critic is still the one that acted, and with lambda 1 GAE is the return.
    agent, params = runner.agent, driver.agent_state.params
    values = np.array(agent.readouts(params, agent.init_carry(1), np.arange(4.0)[:, None])["value"])
    expected, following = np.zeros((6, 2)), values[after[-1].astype(int)]
    for t in reversed(range(6)):
        following = np.where(rollout.truncated[t], values[3], following)
        following = expected[t] = after[t] + 0.5 * np.where(rollout.terminated[t], 0, following)
    _, examples = agent.prepare(driver.agent_state, rollout)
    np.testing.assert_allclose(examples.target.reshape(2, 6).T, expected, rtol=1e-5)


def envpool_cartpole():
    return run_experiment.create_gym_environment("CartPole-v1", backend="envpool")


RESUMED = {
    "one array": lambda: gymnasium.make_vec("CartPole-v1", 3, "vector_entry_point"),
    "envpool": envpool_cartpole,
}


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[needs_envpool] * (name == "envpool")) for name in RESUMED]
)
def test_a_vector_resumes_exactly(tmp_path, capsys, name):
    whole = disturbances.outcome(train(tmp_path / "whole", RESUMED[name], *DQN))
    train(tmp_path / "parts", RESUMED[name], *DQN, "Runner.num_iterations = 1")

    assert disturbances.outcome(train(tmp_path / "parts", RESUMED[name], *DQN)) == whole
    assert "did not repeat" not in capsys.readouterr().err


def test_a_vector_too_long_to_replay_restarts_with_a_notice(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("runners.environments.host.vector.MOST_REPLAYED_STEPS", 30)
    same_step = functools.partial(wrapped, AutoresetMode.SAME_STEP)
    train(tmp_path, same_step, *DQN, "Runner.num_iterations = 1")
    train(tmp_path, same_step, *DQN)

    assert "3 of 3 environments did not repeat" in capsys.readouterr().err
    assert support.read_log(tmp_path)[-1]["env_steps"] == 192


class Masked(Counter):
    def reset(self, **keywords):
        return super().reset(**keywords)[0], {"action_mask": np.int8([1, 0])}

    def step(self, action):
        assert action == self.count % 2
        *results, _ = super().step(action)
        return *results, {"action_mask": np.int8([self.count % 2 == 0, self.count % 2])}


@pytest.mark.parametrize("mode", AutoresetMode)
def test_a_vectors_masks_are_obeyed_and_it_is_evaluated(tmp_path, mode):
    run_experiment.load_gin_configs([], support.TINY_DQN)
    factory = functools.partial(wrapped, mode, Masked, 2)
    runner = run_experiment.Runner(tmp_path, create_environment_fn=factory)
    runner.run_experiment()

    assert runner.num_envs == 2
    assert support.read_log(tmp_path)[-1]["eval_length"] in (2, 2.5, 3)


def test_a_vector_decides_the_number_of_environments(tmp_path, capsys):
    runner = build(
        tmp_path, functools.partial(wrapped, AutoresetMode.SAME_STEP), *DQN, "Runner.num_envs = 2"
    )

    assert runner.num_envs == 3 and "Runner.num_envs = 3" in runner.spec.as_gin()
    assert "in place of Runner.num_envs = 2" in capsys.readouterr().err


@needs_envpool
def test_envpool_keeps_final_observations_and_time_limits(tmp_path):
    bindings = "create_gym_environment.backend = 'envpool'", "Runner.num_envs = 4"
    limit = "create_gym_environment.max_episode_steps = 12"
    own = *PPO, "PPOAgent.rollout_length = 40", support.TINY_DQN[3], limit, *bindings
    driver = support.train(tmp_path, *own, "Runner.evaluation_episodes = 2").driver

    steps = jax.tree.map(np.array, views.newest(driver.loop.buffer, driver.state.buffer_state, 40))
    has_fallen = np.abs(steps.next_observation[..., 2]) > np.radians(12)
    assert steps.terminated.any() and steps.truncated.any()
    assert has_fallen[steps.terminated].all() and not has_fallen[~steps.ended].any()
    # CartPole moves by Euler steps of 0.02 s, so a reset would break this.
    moved = steps.observation[..., 0] + 0.02 * steps.observation[..., 1]
    np.testing.assert_allclose(steps.next_observation[..., 0], moved, atol=1e-6)
    assert (steps.reward == 1).all() and driver.step == 160


def test_resets_get_their_options_and_seeds_in_range(tmp_path, monkeypatch):
    seen, reset = [], gymnasium.envs.classic_control.CartPoleEnv.reset

    def watched(self, *, seed=None, options=None):
        seen.append((seed, options))
        return reset(self, seed=seed, options=options)

    monkeypatch.setattr(gymnasium.envs.classic_control.CartPoleEnv, "reset", watched)
    support.train(
        tmp_path,
        *DQN,
        "create_gym_environment.reset_options = {'low': 0.1, 'high': 0.15}",
        "create_gym_environment.seed_range = (5, 7)",
        "eval/create_gym_environment.seed_range = (100, 101)",
    )

    assert {seed for seed, _ in seen} == {5, 6, 100}
    assert all(options == {"low": 0.1, "high": 0.15} for _, options in seen)
    with pytest.raises(InputError, match="low below high"):
        run_experiment.create_gym_environment("CartPole-v1", seed_range=(3, 3))


@pytest.mark.parametrize("mode", [AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP])
def test_a_cut_that_a_vector_cannot_make_is_refused_before_anything_is_written(tmp_path, mode):
    def limited(steps):
        return lambda: gymnasium.wrappers.TimeLimit(toys.Toy(length=None), steps)

    def make(*limits):
        return lambda: VectorWrapper(SyncVectorEnv([*map(limited, limits)], autoreset_mode=mode))

    cut = *DQN, "Runner.max_steps_per_episode = 4"
    with pytest.raises(InputError, match="after 4 steps, but this vector cannot reset one member"):
        train(tmp_path / "run", make(4, 4, 5), *cut)
    assert not (tmp_path / "run").exists()

    train(tmp_path / "run", make(4, 3, 4), *cut)
    assert {line["length"] for line in support.read_log(tmp_path / "run", "episodes")} == {3, 4}


@pytest.mark.parametrize("mode", [AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP])
def test_evaluation_cuts_whole_episodes_of_such_a_vector_at_its_cap(tmp_path, monkeypatch, mode):
    monkeypatch.setattr("runners.experiment.evaluation.DEFAULT_EPISODE_CAP", 7)

    def make():
        lengths = 3, None, 5
        paid = [functools.partial(toys.Toy, length=n, reward=lambda toy: toy.time) for n in lengths]
        return VectorWrapper(SyncVectorEnv(paid, autoreset_mode=mode))

    toys.train(tmp_path, make, *DQN, "Runner.evaluation_episodes = 9", "Runner.num_iterations = 1")

    played = [line for line in support.read_log(tmp_path, "episodes") if line["phase"] == "eval"]
    outcomes = sorted((line["length"], line["return"]) for line in played)
    assert outcomes == [(3, 6)] * 3 + [(5, 15)] * 3 + [(7, 28)] * 3
