"""The agents for continuous actions reach a return, which they can only do by bootstrapping."""

import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Box

from tests import support

# The best return is 1. Ignoring the target gives 0 at best.
PASS_MARK = 0.8


class Throw(gymnasium.Env):
    """The first action throws at a target. The second step, whatever its action, pays for that."""

    observation_space = Box(-1.0, 1.0, (3,))
    action_space = Box(-2.0, 2.0, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.target, self.landed = self.np_random.choice([-1.0, 1.0]), None
        return np.float32([self.target, 0, 0]), {}

    def step(self, action):
        is_over = self.landed is not None
        if not is_over:
            self.landed = float(action[0])
        reward = 1 - abs(self.landed - self.target) if is_over else 0.0
        return np.float32([self.target, 1, self.landed / 2]), reward, is_over, False, {}


gymnasium.register("Throw-v0", Throw, max_episode_steps=2)


def bindings(name):
    return [
        "create_gym_environment.environment_name = 'Throw-v0'",
        f"create_agent.agent_name = {name!r}",
        "Runner.num_iterations = 1",
        "Runner.num_envs = 4",
        "Runner.training_steps = 1_200",
        "Runner.evaluation_episodes = 20",
        "MLP.hidden_sizes = (32,)",
        "Adam.learning_rate = 1e-2",
        "ReplayBuffer.replay_capacity = 2_000",
        "ReplayBuffer.batch_size = 32",
        "SACAgent.initial_temperature = 0.1",
        "TQCAgent.num_quantiles = 5",
        "TQCAgent.dropped_quantiles = 1",
        *(f"{cls}.tau = 0.05" for cls in ("SACAgent", "TD3Agent")),
        *(f"{cls}.min_replay_history = 400" for cls in ("SACAgent", "TD3Agent")),
    ]


@pytest.mark.parametrize("name", ["sac", "tqc", "td3", "ddpg"])
def test_an_agent_learns_a_delayed_reward(name, tmp_path):
    support.train(tmp_path, *bindings(name))
    assert support.read_log(tmp_path)[-1]["eval_return"] > PASS_MARK
