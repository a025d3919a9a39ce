"""The precision of JAX simulators, and copies whose physics reaches NaN."""

import re
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import pytest
from gymnasium.spaces import Box

from runners import run_experiment
from runners.environments import factories
from runners.environments.suites import physics
from runners.errors import RunError
from tests import support

PPO = (
    "create_agent.agent_name = 'ppo'",
    "PPOAgent.rollout_length = 8",
    "PPOAgent.minibatch_size = 32",
    "MLP.hidden_sizes = (4,)",
    "Runner.num_envs = 4",
    "Runner.num_iterations = 1",
    "Runner.training_steps = 128",
    "Runner.evaluation_episodes = 4",
)


class State(NamedTuple):
    obs: Any
    reward: Any
    done: Any
    metrics: Any


class Fragile:
    """Has Playground's interface. About half of its episodes reach NaN at their third step."""

    action_size = 1

    def __init__(self, says_done=True):
        self.says_done = says_done

    def reset(self, key):
        start = jnp.eye(2) @ jnp.array([0.0, jax.random.bernoulli(key)])
        return State(start, 0.0, 0.0, {"paid": 0.0})

    def step(self, state, action):
        time, is_fragile = moved = jnp.eye(2) @ state.obs + jnp.array([1, 0])
        observation = jnp.where((time >= 3) & (is_fragile > 0), jnp.nan, moved)
        reward, done = 1 + 0 * observation[0], jnp.isnan(observation).any() * self.says_done
        return State(observation, reward, done.astype(float), {"paid": reward})


def train(folder, env):
    run_experiment.load_gin_configs([], PPO)
    run_experiment.Runner(folder, create_environment_fn=lambda: env).run_experiment()


@pytest.mark.parametrize("repeat", [1, 2])
def test_a_copy_that_reaches_nan_and_says_done_ends_its_episode(tmp_path, repeat):
    train(tmp_path, physics.Physics("fragile", Fragile(), 6, repeat))

    (line,) = support.read_log(tmp_path)
    episodes = [own for own in support.read_log(tmp_path, "episodes") if own["phase"] == "train"]
    returns = [own["return"] for own in episodes]
    assert set(returns) == {2, 6} and line["train_paid"] == pytest.approx(line["train_return"])
    assert line["train_simulator_diverged"] == pytest.approx(returns.count(2) / len(returns))
    assert "eval_simulator_diverged" in line


def test_a_nan_that_ends_no_episode_stops_the_run(tmp_path):
    with pytest.raises(RunError, match="observation is NaN"):
        train(tmp_path, physics.Physics("fragile", Fragile(says_done=False), 6, 1))


class Own(run_experiment.JaxEnvironment):
    observation_space = action_space = Box(-1.0, 1.0, (1,))

    def reset(self, key):
        return (jnp.eye(1) @ jnp.zeros(1),) * 2

    def step(self, key, state, action):
        return state, jnp.convolve(jnp.eye(1) @ state, action), 0.0, False, False, {}


class GymnaxStyle:
    def observation_space(self, params):
        return Own.observation_space

    action_space = observation_space

    def reset(self, key, params):
        return Own().reset(key)

    def step(self, key, state, action, params):
        return *Own().step(key, state, action)[:4], {}


def brax():
    pytest.importorskip("brax")
    return physics.Brax("inverted_pendulum", physics="spring")


@pytest.mark.parametrize(
    "create", [Own, GymnaxStyle, lambda: physics.Physics("fragile", Fragile(), 6, 2), brax]
)
def test_every_product_of_a_simulator_has_the_highest_precision(create):
    env = factories.adapt(create())

    def reset_and_step(key):
        return env.step(key, env.reset(key).episode, jnp.zeros(1), 5)

    text = str(jax.make_jaxpr(reset_and_step)(jax.random.key(0)))
    products = re.findall(r"= (?:dot_general|conv_general_dilated)\[", text)
    assert len(re.findall(r"precision=\S*HIGHEST", text)) == len(products) > 0


def test_the_agents_networks_keep_the_default_precision(tmp_path):
    run_experiment.load_gin_configs([], PPO)
    loop = run_experiment.Runner(tmp_path, create_environment_fn=Own).driver.loop
    text = str(jax.make_jaxpr(loop.learner_step)(*loop.learner_step_shapes()))
    assert "dot_general" in text and "HIGHEST" not in text
