"""Runs the training command in this process, and builds agents with no emulator behind them."""

import contextlib
import io
import sys
from typing import NamedTuple
from unittest import mock

import gymnasium
import numpy as np
import pytest
from absl.testing import flagsaver
from gymnasium.spaces import Box, Discrete

from runners import run_experiment, train
from runners.support import command


class Outcome(NamedTuple):
    status: int
    out: str
    err: str


def run_train(*arguments):
    """An argument that is not a flag is a binding."""
    argv = [a if a.startswith("--") else f"--gin_bindings={a}" for a in map(str, arguments)]
    with (
        flagsaver.flagsaver(),
        mock.patch.object(sys, "argv", ["train", *argv]),
        contextlib.redirect_stdout(io.StringIO()) as out,
        contextlib.redirect_stderr(io.StringIO()) as err,
        pytest.raises(SystemExit) as stop,
    ):
        command.run(train.launch_experiment, train.__doc__)
    return Outcome(stop.value.code, out.getvalue(), err.getvalue())


class Stub(gymnasium.Env):
    def __init__(self, observation_space, stack_size):
        self.observation_space, self.action_space = observation_space, Discrete(2)
        self.default_stack_size = stack_size

    def reset(self, **_):
        return self.observation_space.sample(), {}


def vectors():
    return Stub(Box(-1, 1, (4,)), stack_size=1)


def screens():
    return Stub(Box(0, 255, (84, 84), np.uint8), stack_size=4)


def agent_of(*bindings, files=(), env=None):
    run_experiment.load_gin_configs(files, bindings)
    return run_experiment.create_agent(env or vectors())


def write(path, *lines):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("\n".join(lines) + "\n", encoding="utf-8")
    return path
