"""Environments in worker processes. Each worker takes seconds to start, so tests share them."""

import os
import threading

import gin
import numpy as np
import pytest

from agents import InputError
from runners.environments.host import workers
from runners.support import machine
from runners.support.errors import RunError
from tests import support
from tests.runners import disturbances
from tests.runners.environments import toys

WORKERS = "Runner.worker_processes = True"
SHARED_WORKER = (WORKERS, "Runner.num_envs = 2", "Runner.envs_per_worker = 2")


def simulated(folder):
    folder.mkdir(exist_ok=True)
    return (
        *toys.TINY_AGENT,
        "Runner.create_environment_fn = @Simulator",
        f"Simulator.folder = {str(folder)!r}",
        "Simulator.size = 4",
    )


def processes(file):
    return sorted(map(int, file.read_text().split()))


def test_workers_see_the_bindings_and_repeat_a_run_in_one_process(tmp_path):
    bindings = (
        *simulated(tmp_path),
        "LENGTH = 3",
        "Simulator.length = %LENGTH",
        "eval/Simulator.length = 7",
        "Runner.num_envs = 3",
        "Runner.envs_per_worker = 2",
        "Runner.evaluation_episodes = 1",
    )

    apart = support.train(tmp_path / "apart", *bindings, WORKERS)
    opened, closed = processes(tmp_path / "opened"), processes(tmp_path / "closed")
    together = support.train(tmp_path / "together", *bindings)

    assert sorted(map(opened.count, set(opened))) == [1, 1, 2] and os.getpid() not in opened
    assert closed == opened
    episodes = support.read_log(tmp_path / "apart", "episodes")
    assert {(line["phase"], line["length"]) for line in episodes} == {("train", 3), ("eval", 7)}
    assert episodes == support.read_log(tmp_path / "together", "episodes")
    assert support.trees_equal(apart.driver.agent_state, together.driver.agent_state)
    assert apart.spec.policy_environment == together.spec.policy_environment
    configs = [(tmp_path / run / "config.gin").read_text() for run in ("apart", "together")]
    assert configs[0].replace("processes = True", "processes = False") == configs[1]


def test_gymnasiums_own_simulators_are_shared_with_the_main_process(tmp_path, monkeypatch):
    started, start = [], workers.Worker.__init__
    monkeypatch.setattr(workers.Worker, "__init__", lambda *a: started.append(start(*a)))
    monkeypatch.setattr(machine, "usable_cores", lambda: 2)
    own = *support.TINY_DQN, "Runner.num_envs = 4", disturbances.NO_EVALUATION
    plain = support.train(tmp_path / "plain", *own)
    support.train(tmp_path / "shared", *own, WORKERS, "Runner.num_iterations = 1")
    assert len(started) == 1
    resumed = support.train(tmp_path / "shared", *own, WORKERS)
    assert disturbances.training_state(resumed) == disturbances.training_state(plain)


def test_a_workers_exception_or_crash_reaches_the_user(tmp_path):
    runner = support.build(tmp_path / "run", *simulated(tmp_path), WORKERS, toys.TRAIN_ONLY)
    environments = runner.driver.environments
    first = environments.start([0])

    def step_with(request):
        (tmp_path / request).touch()
        try:
            support.step(environments, first, np.zeros(1, int))
        finally:
            (tmp_path / request).unlink()

    with pytest.raises(ZeroDivisionError, match="the solver diverged") as raised:
        step_with("raise")
    assert 'toys.py", line' in raised.value.__notes__[0]
    with pytest.raises(RuntimeError, match="StallError: joint 3 stalled at 90"):
        step_with("stall")
    with pytest.raises(RunError, match="ended with exit code 11"):
        step_with("crash")
    runner.close()


def test_a_worker_refuses_to_hold_one_environment_twice(tmp_path):
    with pytest.raises(InputError, match="the same environment twice"):
        toys.build(tmp_path, toys.the_only_toy, *SHARED_WORKER)


def test_a_simulator_that_allows_one_instance_in_a_process_gets_its_cure(tmp_path):
    with pytest.raises(InputError, match=r"(?s)port is taken.*Runner\.envs_per_worker = 1"):
        toys.build(tmp_path, toys.toy_on_a_port, *SHARED_WORKER)


def test_a_binding_that_a_worker_cannot_see_is_refused(tmp_path):
    gin.parse_config(simulated(tmp_path))
    _, calls = workers.build_environment(workers.config_for(toys.Simulator))
    gin.bind_parameter("Simulator.length", object())
    with pytest.raises(InputError, match=r"Simulator\.length is bound to a Python object"):
        workers.record_calls(calls)


def test_a_factory_that_cannot_be_sent_is_refused(tmp_path):
    lock = threading.Lock()
    with pytest.raises(InputError, match="cannot be sent to a worker process"):
        toys.build(tmp_path, lambda: lock and toys.Toy(), WORKERS)
