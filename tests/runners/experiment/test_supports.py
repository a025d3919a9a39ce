"""A run stops if its returns do not fit between `vmin` and `vmax`."""

import re

import gin
import gymnasium
import jax.numpy as jnp
import numpy as np
import pytest

from runners.errors import RunError
from runners.report import table
from tests import support


@gin.configurable
class Pays(gymnasium.Env):
    """Pays at every `period`-th of its ten steps."""

    observation_space = gymnasium.spaces.Box(0, 1, (1,))
    action_space = gymnasium.spaces.Discrete(2)

    def __init__(self, reward=-1.0, period=1, otherwise=0.0):
        self.reward, self.period, self.otherwise = reward, period, otherwise

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.time += 1
        reward = self.otherwise if self.time % self.period else self.reward
        return np.float32([self.time / 10]), reward, self.time == 10, False, {}


RUN = (
    "Runner.create_environment_fn = @Pays",
    "Runner.num_iterations = 3",
    "Runner.training_steps = 200",
    "Runner.evaluation_episodes = 1",
    "create_agent.agent_name = 'rainbow'",
    "DQNAgent.gamma = 0.9",
    "DQNAgent.update_period = 1",
    "DQNAgent.min_replay_history = 16",
    "DQNAgent.target_update_period = 4",
    "Adam.learning_rate = 0.05",
    "MLP.hidden_sizes = (8,)",
    "ReplayBuffer.replay_capacity = 256",
    "ReplayBuffer.batch_size = 8",
)
HL_GAUSS = "create_agent.agent_name = 'hl_gauss'"


@pytest.mark.parametrize(
    ("bindings", "name", "ends"),
    [
        (["RainbowAgent.vmin = 0"], "RainbowAgent", (-10, 0)),
        ([HL_GAUSS, "HLGaussAgent.vmin = 0"], "HLGaussAgent", (-10, 0)),
        (["Pays.reward = 100", "Pays.period = 10"], "RainbowAgent", (0, 100)),
    ],
)
def test_it_stops_early_with_a_range_that_trains(tmp_path, bindings, name, ends):
    with pytest.raises(RunError, match="do not fit between vmin") as error:
        support.train(tmp_path / "narrow", *RUN, *bindings)
    assert len(support.read_log(tmp_path / "narrow")) < 2
    assert table(tmp_path / "narrow")[0]["status"] == "diverged"
    cure = re.findall(r"\w+\.vm\w+ = -?\d+", error.value.message)
    assert cure == [f"{name}.vmin = {ends[0]}", f"{name}.vmax = {ends[1]}"]
    support.train(tmp_path / "wide", *RUN, *bindings, *cure)
    assert support.read_log(tmp_path / "wide")[-1]["clipped_share"] < 0.01


def test_small_rewards_that_fit_do_not_hide_a_large_one_that_does_not(tmp_path):
    own = "Pays.reward = 100", "Pays.period = 10", "Pays.otherwise = 0.01"
    with pytest.raises(RunError, match=r"RainbowAgent\.vmax = 100\b"):
        support.train(tmp_path, *RUN, *own, "DQNAgent.update_horizon = 1")


def test_a_run_that_clips_on_purpose_goes_on(tmp_path):
    own = *RUN, "RainbowAgent.vmin = 0"
    with pytest.raises(RunError):
        support.train(tmp_path, *own, "Runner.clip_rewards = True")
    support.train(
        tmp_path, *own, "Runner.clip_rewards = True", "Runner.allow_clipped_returns = True"
    )
    assert support.read_log(tmp_path)[-1]["clipped_share"] > 0.9


def test_the_published_atari_support_and_dopamines_files_go_on(tmp_path):
    endless = "Runner.max_steps_per_episode = 9", "Pays.reward = 1", "DQNAgent.gamma = 1.0"
    with pytest.raises(RunError):
        support.train(tmp_path / "ours", *RUN, HL_GAUSS, *endless)
    support.train(tmp_path / "atari", *RUN, HL_GAUSS, *endless, "Runner.clip_rewards = True")
    (file := tmp_path / "theirs.gin").write_text("import dopamine.discrete_domains.run_experiment")
    own = *RUN, HL_GAUSS, *endless, "Runner.clip_rewards = False"
    support.train(tmp_path / "dopamine", *own, files=[file])
    for name in ("atari", "dopamine"):
        assert support.read_log(tmp_path / name)[-1]["clipped_share"] > 0.6


def test_one_reward_as_wide_as_the_support_fits_before_anything_is_learnt(tmp_path):
    own = "Pays.reward = 1", "Pays.period = 6", "RainbowAgent.vmin = 0", "RainbowAgent.vmax = 1"
    support.train(tmp_path, *RUN, *own, "Adam.learning_rate = 1e-9", "DQNAgent.update_horizon = 1")
    assert support.read_log(tmp_path)[-1]["clipped_share"] > 0.3


def test_the_share_is_that_worked_by_hand():
    from agents.value.support import clipped_share

    z = jnp.array([[-1.0, 3.0], [9.0, 11.0], [-5.0, 20.0]])
    p = jnp.array([[0.5, 0.5], [0.6, 0.4], [0.5, 0.5]])
    share = clipped_share(z, p, jnp.array([-1.0, 2.0, 0.0]), jnp.array([0.0, 10.0]))
    assert share["clipped_share"].value == pytest.approx((0.5 * 1 + 0.4 * 1) / (1 + 2))
