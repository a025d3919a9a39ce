"""Ways to disturb a run, and to see whether it ended like an undisturbed one."""

import collections
import signal
from pathlib import Path

import gin
import gymnasium
import numpy as np
import pytest

from agents.policy import tensor_file
from runners.storage.checkpoints import Checkpoints
from runners.support.errors import Interrupted
from tests import support

FOUR_ITERATIONS = "Runner.num_iterations = 4"
NO_EVALUATION = "create_runner.schedule = 'continuous_train'"


@gin.configurable
class Tampered(gymnasium.Wrapper):
    """Passes results through `on_step` and `on_reset`, which a test replaces as a user edits code.

    `steps` counts the steps that this instance has taken.
    """

    steps = 0

    def on_step(self, *result):
        return result

    def on_reset(self, *result):
        return result

    def step(self, action):
        self.steps += 1
        return self.on_step(*super().step(action))

    def reset(self, **kwargs):
        return self.on_reset(*super().reset(**kwargs))


TAMPERED = "create_gym_environment.wrappers = [@Tampered]"


def clock_of(runner):
    """Returns what `on_step` calls for the training steps before this one, also inside a chunk."""
    in_chunk = collections.Counter()

    def steps_before(env):
        driver = runner.driver
        in_chunk[driver.step] += (is_training := env is driver.environments._members[0].env)
        return driver.step + is_training * (in_chunk[driver.step] - 1)

    return steps_before


def interrupt(runner, step, number=signal.SIGTERM):
    """Runs until `step`, where a real signal arrives. Returns the error that it ends with."""
    driver = runner.open().driver
    run = driver.run

    def run_until_signal(steps, **keywords):
        episodes = run(min(steps, step - driver.step), **keywords)
        if driver.step == step:
            signal.raise_signal(number)
        return episodes

    with pytest.MonkeyPatch.context() as patch, pytest.raises(Interrupted) as stop:
        patch.setattr(driver, "run", run_until_signal)
        runner.run_experiment()
    return stop.value


def run_in(folder, runner):
    """Runs a runner again, in another folder."""
    runner.base_dir = folder
    runner.run_experiment()
    return runner


def checkpoints(folder):
    return Checkpoints(Path(folder, "checkpoints")).files()


def saved_step(folder):
    return tensor_file.read(checkpoints(folder)[-1], "checkpoint").header["env_steps"]


def training_state(runner):
    """Returns the parameters, targets, optimizer state, replay, priorities and pending action."""
    driver = runner.driver
    # A run that had finished already is not loaded.
    states = driver.states() if hasattr(driver, "state") else saved_state(runner.base_dir, runner)
    leaves = tensor_file.flatten(states)
    return {path: np.array(leaf).tobytes() for path, leaf in leaves.items()}


def saved_state(folder, runner):
    """Returns the agent's and the loop's state from a folder's newest checkpoint."""
    store = Checkpoints(Path(folder, "checkpoints"))
    return store.resume(lambda saved: store.restore(_named(*runner.driver.loop.shapes), saved))


def _named(agent_state, loop_state):
    return {"agent": agent_state, "loop": loop_state}


def outcome(runner):
    """Returns the final state, the logs, and the checksums of the policies."""
    folder = Path(runner.base_dir)
    policies = folder.glob("*policy.safetensors")
    return {
        **training_state(runner),
        **{name: support.read_log(folder, name) for name in ("metrics", "episodes")},
        **{file.name: tensor_file.read(file, "policy").checksum for file in policies},
    }


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}
