"""Small environments such as users write. Worker processes import this module too."""

import functools
import os
from pathlib import Path

import gin
import gymnasium
import numpy as np
from gymnasium.spaces import Box, Discrete

from runners import run_experiment
from tests import support

# With CartPole's shapes, these share its compiled programs.
VECTOR, TWO_ACTIONS = Box(-np.inf, np.inf, (4,)), Discrete(2)
TINY_AGENT = tuple(line for line in support.TINY_DQN if "environment_name" not in line)
TRAIN_ONLY = "create_runner.schedule = 'continuous_train'"


class Toy(gymnasium.Env):
    """Ends after `length` steps, and keeps the actions that it gets.

    `observe`, `reward` and `info` are functions of the toy, whose `time` is the episode's step.
    """

    def __init__(
        self,
        observation_space=VECTOR,
        action_space=TWO_ACTIONS,
        length=5,
        observe=lambda toy: np.zeros(toy.observation_space.shape, toy.observation_space.dtype),
        reward=lambda toy: 1.0,
        info=lambda toy: {},
    ):
        self.observation_space, self.action_space = observation_space, action_space
        self.length, self.observe, self.reward, self.info = length, observe, reward, info
        self.actions, self.closes = [], 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.observe(self), self.info(self)

    def step(self, action):
        self.actions.append(action)
        self.time += 1
        ended = self.time == self.length
        return self.observe(self), self.reward(self), ended, False, self.info(self)

    def close(self):
        self.closes += 1


def build(folder, factory, *bindings, evaluates=True):
    run_experiment.load_gin_configs([], [*TINY_AGENT, *bindings])
    cls = run_experiment.Runner if evaluates else run_experiment.TrainRunner
    return cls(folder, create_environment_fn=factory)


def train(folder, factory, *bindings, evaluates=True):
    runner = build(folder, factory, *bindings, evaluates=evaluates)
    runner.run_experiment()
    return runner


def keeping(made, make):
    """Returns a factory that appends each environment to `made`."""

    def factory():
        made.append(make())
        return made[-1]

    return factory


@functools.cache
def the_only_toy():
    return Toy()


def toy_on_a_port():
    if the_only_toy.cache_info().currsize:
        raise OSError("the port is taken")
    return the_only_toy()


class StallError(Exception):
    """Cannot be unpickled, like many an exception with arguments of its own."""

    def __init__(self, joint, angle):
        super().__init__(f"joint {joint} stalled at {angle}")


@gin.configurable
class Simulator(Toy):
    """Notes its process in `folder`, and fails in the way that a file there asks for."""

    def __init__(self, folder, size=1, length=2):
        super().__init__(Box(0, 1, (size,)), length=length, reward=lambda toy: toy.actions[-1])
        self.observe = lambda toy: toy.np_random.random(size)
        self.folder = Path(folder)
        with (self.folder / "opened").open("a") as file:
            print(os.getpid(), file=file)

    def step(self, action):
        if (self.folder / "raise").exists():
            raise ZeroDivisionError("the solver diverged")
        if (self.folder / "stall").exists():
            raise StallError(3, 90)
        if (self.folder / "crash").exists():
            os._exit(11)
        return super().step(action)

    def close(self):
        with (self.folder / "closed").open("a") as file:
            print(os.getpid(), file=file)
