"""`Runner.debug_nans` names the line that made a NaN. Here each such line ends in a mark."""

import re
from pathlib import Path

import flax.linen as nn
import gin
import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import agents
from agents.settings import configurable
from runners.errors import RunError
from runners.experiment.nans.origins import Origins, Place
from runners.run_experiment import JaxEnvironment
from runners.sweep import sweep
from tests import support
from tests.runners.disturbances import NO_EVALUATION, contents
from tests.runners.searches.in_process import jobs_in_process

LINES = Path(__file__).read_text().splitlines()
TINY = (
    *(own for own in support.TINY_DQN if "environment_name" not in own),
    "import tests.runners.experiment.test_debug_nans",
    "Runner.create_environment_fn = @Countdown",
)
DEBUG, ON_HOST = "Runner.debug_nans = True", "Runner.create_environment_fn = @HostCountdown"
PPO = (
    "create_agent.agent_name = 'ppo'",
    "PPOAgent.rollout_length = 16",
    "PPOAgent.minibatch_size = 8",
    "PPOAgent.num_epochs = 1",
)


@gin.configurable
class Countdown(JaxEnvironment):
    """It shows the steps left of 60. Its hidden state is NaN from step `sound` + 1 on."""

    observation_space = gymnasium.spaces.Box(-99, 99, (1,))
    action_space, max_episode_steps = gymnasium.spaces.Discrete(2), 80

    def __init__(self, sound=99):
        self.sound = sound

    def reset(self, key):
        return jnp.full(1, 60.0), (0.0, 0.0)

    def step(self, key, state, action):
        time, reward = state[0] + 1, state[1]
        hidden = jnp.sqrt(self.sound - time)  # environment
        return 60 - time[None], (time, hidden), reward, False, False, {}


@gin.configurable
class HostCountdown(gymnasium.Env):
    observation_space, is_strict = Countdown.observation_space, False

    def __init__(self, sound=99, is_continuous=False):
        self.sound = sound
        self.action_space = self.observation_space if is_continuous else Countdown.action_space

    def reset(self, **_):
        self.time = 0
        return np.float32([60]), {}

    def step(self, action):
        assert np.isfinite(action).all() or not self.is_strict
        self.time += 1
        reward = np.sqrt(self.sound - self.time)  # host
        return np.float32([60 - self.time + 0 * np.sum(action)]), reward, False, self.time == 80, {}


@gin.configurable
class Rooted(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.Dense(2)(jnp.sqrt(x))  # network


@configurable
class SteepAgent(agents.DQNAgent):
    """Its loss is finite, and so is its gradient until it sees a 0."""

    def auxiliary_loss(self, params, state, batch, key):
        discarded = jnp.where(batch.reward < 0, jnp.log(-1 - batch.reward), 0)
        size = batch.observation[:, 0] ** 2 * (1 + params["head"]["bias"][0] ** 2)  # product
        return discarded + 1e-6 * jnp.sqrt(size), {"unread": jnp.log(-size.sum())}  # gradient


def named(message):
    """Returns the marks of this file's lines in a message."""
    numbers = re.findall(rf'File "{re.escape(__file__)}", line (\d+)', message)
    return [LINES[int(number) - 1].partition("  # ")[2] for number in numbers]


def failure(folder, *bindings):
    with pytest.raises(RunError) as error:
        support.train(folder, *TINY, *bindings)
    assert str(error.value) == error.value.message
    return error.value.message


def test_jaxs_switch_finds_a_hidden_state_and_changes_no_file(tmp_path):
    bindings = NO_EVALUATION, "Countdown.sound = 47"
    assert "bind Runner.debug_nans = True" in failure(tmp_path, *bindings)
    written = contents(tmp_path)
    with jax.debug_nans(True):
        message = failure(tmp_path, *bindings)
    # The checkpoint of step 48 holds the NaN already, so it takes the one before.
    assert "reward is NaN or infinite at training step 49" in message
    assert "A NaN came from `sqrt`, at training step 48" in message
    assert named(message) == ["environment"]
    changed = [path for path, own in contents(tmp_path).items() if written.get(path) != own]
    assert {path.parent.name for path in changed} <= {"tensorboard"}


def test_a_gradient_is_told_from_nans_that_do_no_harm(tmp_path):
    steep = "create_agent.agent_name = @SteepAgent", "ReplayBuffer.batch_size = 32"
    message = failure(tmp_path, NO_EVALUATION, DEBUG, *steep)
    assert "A NaN came from `mul` in the gradient" in message and "An infinity" in message
    assert named(message) == ["product", "gradient"]


@pytest.mark.parametrize("cause", ["observation .* step 62", "action .* 61, .* AssertionError"])
def test_an_action_is_followed_through_an_environment_on_the_host(tmp_path, monkeypatch, cause):
    monkeypatch.setattr(HostCountdown, "is_strict", cause.startswith("action"))
    own = "PPOAgent.network = @Rooted()", "HostCountdown.is_continuous = True"
    message = failure(tmp_path, NO_EVALUATION, DEBUG, ON_HOST, *PPO, *own)
    assert re.search(cause, message) and "`sqrt`, at training step 61" in message
    assert named(message) == ["network"]


@pytest.mark.filterwarnings("ignore:invalid value")
def test_an_environment_on_the_host_in_evaluation(tmp_path):
    message = failure(tmp_path, DEBUG, ON_HOST, "eval/HostCountdown.sound = 5")
    assert "The environment returned it at evaluation step 6" in message
    assert named(message) == ["host"]


def test_each_run_of_a_batch_is_explained(tmp_path):
    bindings = *TINY, NO_EVALUATION, DEBUG, "Countdown.sound = 3"
    with jobs_in_process(), pytest.raises(RunError, match="2 of 2 runs failed") as error:
        sweep([], bindings, tmp_path, seeds=2, processes=1)
    assert named(error.value.message) == ["environment"] * 2


def mixed(x):
    harmless = jnp.sqrt(x)
    harmful = jnp.log(-x)  # mixed
    return jnp.where(x > 0, harmless + harmful, 0).sum()


def scanned(x):
    def turn(carry, own):
        return carry - 1, own * jnp.log(carry)  # scanned

    return jax.lax.scan(turn, 0.5, x, reverse=True)[1].sum()


def branched(x):
    def root(x):
        return jnp.linalg.norm(x) / (x[0] + 1)  # branched

    return jax.lax.cond(x[0] < 0, jax.checkpoint(root), jnp.sum, x)


def constant(x):
    return jnp.where(x > 0, jnp.nan, x).sum()  # constant


@pytest.mark.parametrize("function", [mixed, scanned, branched, constant])
def test_one_element_is_followed_through_any_control_flow(function):
    origins, x = Origins(), jnp.array([-1.0, 2.0])
    assert origins.in_program(jax.make_jaxpr(function)(x), [x], Place(0, ())) is None
    operation = origins.of_nan or origins.of_infinity
    assert named(str(operation.frames[0])) == [function.__name__]
