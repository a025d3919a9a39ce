"""`Runner.overlap`: acting on older parameters, while host environments step during an update."""

import threading

import numpy as np
import pytest

from agents.errors import InputError
from runners.drivers import host_chunk
from tests import support
from tests.agents.test_contract import bindings_for
from tests.runners import disturbances

OVERLAP = *support.TINY_DQN, "Runner.overlap = True"


def test_an_action_comes_from_the_parameters_before_the_latest_update(tmp_path):
    own = *bindings_for("ppo", "vector"), "Runner.num_iterations = 1", "Runner.training_steps = 16"
    own = *own, "PPOAgent.normalize_observations = False"
    plain, overlapped, frozen = (
        support.train(tmp_path / str(index), *own, *more).driver
        for index, more in enumerate([[], ["Runner.overlap = True"], ["Adam.learning_rate = 0"]])
    )

    assert support.trees_equal(plain.agent_state, overlapped.agent_state)
    new, old, first = (driver.state.pending.extras.value for driver in (plain, overlapped, frozen))
    assert np.allclose(old, first, atol=1e-7) and not np.allclose(new, first, atol=1e-5)


def test_an_environment_steps_during_an_update(tmp_path, monkeypatch):
    runner = support.build(tmp_path, *OVERLAP, disturbances.TAMPERED, disturbances.NO_EVALUATION)
    programs, stepped, overlaps = runner.driver.chunks._program, threading.Semaphore(0), []
    learn, steps = programs.learn, []

    def on_step(self, *result):
        steps.append(None)
        stepped.release()
        return result

    def slow_learn(numbers, learner, own, counter):
        # The last update of an iteration has no step beside it.
        while len(steps) <= counter[1] and counter[1] % 48 and stepped.acquire(timeout=20):
            pass
        overlaps.append(len(steps) - counter[1])
        return learn(numbers, learner, own, counter)

    monkeypatch.setattr(disturbances.Tampered, "on_step", on_step)
    monkeypatch.setattr(programs, "learn", slow_learn)
    monkeypatch.setattr(host_chunk, "CHUNK_SECONDS", 1_000)
    runner.run_experiment()
    assert overlaps == [1] * 7 + [0] + [1] * 11 + [0]


def test_hindsight_may_not_ask_an_environment_that_is_stepping(tmp_path):
    with pytest.raises(InputError, match=r"Bind Hindsight\.reward_fn"):
        support.build(tmp_path, "Runner.overlap = True", files=["configs/goals/dqn_bitflip.gin"])
