"""Runs of one process share their programs, but never one that is out of date."""

import contextlib
import gc
import weakref

import gin
import gymnax
import jax
import pytest
from gymnax.environments.classic_control import CartPole

from agents import DQNAgent, register_agent
from agents.agent import AGENTS
from runners import run_experiment
from runners.drivers import sharing
from runners.environments.curricula import Uniform
from tests import support
from tests.runners.disturbances import outcome

OTHER_NUMBERS = "Runner.seed = 5", "DQNAgent.gamma = 0.5", "RMSProp.learning_rate = 0.1"


@contextlib.contextmanager
def compiled_programs():
    names = []

    def note(event, seconds, fun_name="", **_):
        if event.endswith("backend_compile_duration"):
            names.append(fun_name)

    jax.monitoring.register_event_duration_secs_listener(note)
    try:
        yield names
    finally:
        jax.monitoring.unregister_event_duration_listener(note)


@pytest.mark.parametrize("driver", [(), (support.COMPILED,)], ids=["host", "compiled"])
def test_other_numbers_compile_nothing_and_give_their_own_results(tmp_path, monkeypatch, driver):
    own = *support.TINY_DQN, *driver
    monkeypatch.setattr(sharing, "_loops", {})
    first = outcome(support.train(tmp_path / "first", *own))
    with compiled_programs() as for_second:
        second = support.train(tmp_path / "second", *own, *OTHER_NUMBERS)
    monkeypatch.setattr(sharing, "_loops", {})
    with compiled_programs() as for_fresh:
        fresh = support.train(tmp_path / "fresh", *own, *OTHER_NUMBERS)

    assert for_fresh and not for_second
    assert outcome(second) == outcome(fresh) != first


@pytest.mark.parametrize(
    "change",
    [
        "DQNAgent.double_dqn = True",
        "MLP.activation = 'tanh'",
        "Runner.clip_rewards = False",
        "Runner.max_steps_per_episode = 5",
        "create_gym_environment.gravity = 50.0",
    ],
)
def test_any_other_change_gets_its_own_program(tmp_path, monkeypatch, change):
    own = *support.TINY_DQN, support.COMPILED
    support.train(tmp_path / "first", *own)
    second = outcome(support.train(tmp_path / "second", *own, change))
    monkeypatch.setattr(sharing, "_loops", {})
    assert second == outcome(support.train(tmp_path / "fresh", *own, change))


def test_a_method_that_a_notebook_replaces_takes_effect(tmp_path, monkeypatch):
    update, losses = DQNAgent.update, []

    def scaled(self, state, batch, *rest):
        return update(self, state, batch._replace(reward=batch.reward * 3 ** len(losses)), *rest)

    for name in ("plain", "patched", "again"):
        support.train(tmp_path / name, *support.TINY_DQN)
        losses.append(support.read_log(tmp_path / name)[0]["loss"])
        monkeypatch.setattr(DQNAgent, "update", scaled)
    assert losses[2] > 2 * losses[1] > 4 * losses[0]


def test_a_task_that_no_plain_value_describes_is_not_shared(tmp_path, monkeypatch):
    class Own(CartPole):
        pass

    own = *support.TINY_DQN, support.COMPILED
    assert support.build(tmp_path, *own).driver.name
    gin.bind_parameter("environment_parameters.force_mag", Uniform(low=1, high=2))
    assert run_experiment.create_runner(tmp_path).driver.name is None
    monkeypatch.setattr(gymnax, "make", lambda *_: (Own(), Own().default_params))
    assert support.build(tmp_path, *own).driver.name is None


@pytest.mark.parametrize("driver", [(), (support.COMPILED,)], ids=["host", "compiled"])
def test_a_kept_program_holds_no_state(tmp_path, monkeypatch, request, driver):
    # Searching what earlier tests have left would take seconds.
    gc.freeze()
    request.addfinalizer(gc.unfreeze)
    monkeypatch.setattr(sharing, "_loops", {})
    kept = weakref.ref(support.train(tmp_path, *support.TINY_DQN, *driver).driver)
    gc.collect()
    assert kept() is None


def test_a_users_agent_sees_a_global_that_has_changed(tmp_path):
    scale = [1.0]

    @register_agent("scaled_by_a_global")
    class ScaledByAGlobal(DQNAgent):
        def update(self, state, batch, *rest):
            return super().update(state, batch._replace(reward=batch.reward * scale[0]), *rest)

    own = *support.TINY_DQN, "create_agent.agent_name = 'scaled_by_a_global'"
    try:
        support.train(tmp_path / "first", *own)
        scale[0] = 10.0
        support.train(tmp_path / "second", *own)
    finally:
        del AGENTS["scaled_by_a_global"]
    first, second = (support.read_log(tmp_path / name)[0]["loss"] for name in ("first", "second"))
    assert second > 2 * first
