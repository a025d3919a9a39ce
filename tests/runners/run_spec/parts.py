"""Tiny tasks and runs, and what a report makes of them."""

import json

import gin
import gymnasium
import jax.numpy as jnp
import numpy as np
from gymnasium.spaces import Box, Discrete

from agents import MLP
from runners.report import table
from runners.run_experiment import JaxEnvironment
from runners.train import train

RECORD_ONLY = "Runner.num_iterations = 0"
TINY = {
    "network": MLP(hidden_sizes=(8,)),
    "num_envs": 1,
    "min_replay_history": 16,
    "training_steps": 32,
    "evaluation_episodes": 1,
}


class Pay(gymnasium.Env):
    """Pays the same for each of its two steps. It has CartPole's shapes."""

    observation_space, action_space = Box(-1.0, 1.0, (4,)), Discrete(2)

    def __init__(self, pay=1, api_key=None, url=None):
        self.pay, self.api_key = pay, api_key

    def reset(self, *, seed=None, options=None):
        self.steps = 0
        return np.zeros(4, np.float32), {}

    def step(self, action):
        self.steps += 1
        pay = self.pay + len(self.api_key or "")
        return np.zeros(4, np.float32), float(pay), self.steps == 2, False, {}


gymnasium.registry["Pay-v0"] = gymnasium.envs.registration.EnvSpec("Pay-v0", Pay)
PAY = "create_gym_environment.environment_name = 'Pay-v0'"


@gin.configurable
class Named(JaxEnvironment):
    observation_space, action_space, max_episode_steps = Pay.observation_space, Discrete(2), 2

    def __init__(self, name="a"):
        self.name = name

    def reset(self, key):
        return jnp.zeros(4), ()

    def step(self, key, state, action):
        return jnp.zeros(4), state, float(len(self.name)), False, False, {}


def dqn(folder, environment, steps=32, **settings):
    return train("dqn", environment, steps=steps, base_dir=folder, **TINY | settings)


def cells(folder):
    return [(row["task"], row["group"]) for row in table(folder)]


def record_of(folder):
    return json.loads((folder / "run.json").read_text())
