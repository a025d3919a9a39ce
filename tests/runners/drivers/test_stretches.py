"""The programs that an accelerator gets, run on the CPU beside its own."""

import functools
import signal

import jax
import numpy as np
import pytest
from jax.extend import core

from agents.components import control
from runners.drivers import pacing
from runners.drivers.pacing import Segment, Stretch
from runners.support.errors import Interrupted
from tests import support
from tests.agents.test_contract import bindings_for
from tests.runners import disturbances

LONGER = "Runner.training_steps = 160", "Runner.num_iterations = 3"
CASES = {
    "rainbow": ["RainbowAgent.update_period = 3", "RainbowAgent.min_replay_history = 21"],
    "ppo": ["PPOAgent.target_kl = 1e-4", "create_gym_environment.max_episode_steps = 7"],
    "sac": ["SACAgent.update_period = 1"],
}
close = functools.partial(np.testing.assert_allclose, rtol=1e-4, atol=1e-5)
terminate = functools.partial(signal.raise_signal, signal.SIGTERM)


@pytest.fixture
def as_accelerator(monkeypatch):
    def switch():
        monkeypatch.setattr(control, "on_accelerator", lambda: True)
        monkeypatch.setattr(pacing, "_SHORTEST", 8)
        monkeypatch.setattr(pacing, "_LONGEST", 16)

    return switch


def primitives(jaxpr):
    for equation in jaxpr.eqns:
        yield equation.primitive.name
        for inner in core.jaxprs_in_params(equation.params):
            yield from primitives(inner)


@pytest.mark.parametrize("name", CASES)
def test_stretches_give_the_cpus_results_wherever_chunks_end(
    tmp_path, monkeypatch, as_accelerator, name
):
    own = *bindings_for(name, "compiled"), *LONGER, *CASES[name]
    expected = support.train(tmp_path / "cpu", *own)
    as_accelerator()
    plans, begin = [], pacing.Pacer.begin
    monkeypatch.setattr(pacing.Pacer, "begin", lambda *a: plans.append(begin(*a)) or plans[-1])
    runner = support.train(tmp_path / "whole", *own)

    assert sum(plan.length for plan in plans if plan.stretch) >= 190
    whole, driver = disturbances.outcome(runner), runner.driver
    # Another program rounds in other places.
    jax.tree.map(close, driver.states(), expected.driver.states())
    for line, other in zip(whole["metrics"], support.read_log(tmp_path / "cpu"), strict=True):
        jax.tree.map(close, line, other)
    states, (counters, length, stretch) = (
        (driver.agent_state, driver.state, driver.world),
        next(plan for plan in plans if plan.stretch),
    )
    found = list(
        primitives(
            driver.chunks.compiled.trace(
                states[0], states[1:], driver.loop.numbers, (), counters, length, None, stretch
            ).jaxpr
        )
    )
    assert (found.count("while"), found.count("cond")) == (1, 0)

    driver = runner.open().driver
    monkeypatch.setattr(driver.chunks.pacer, "affordable", 1)
    runner.base_dir = tmp_path / "parts"
    with monkeypatch.context() as patch, pytest.raises(Interrupted):
        patch.setattr(pacing.Pacer, "end", lambda *_: driver.step > 200 and terminate())
        runner.run_experiment()
    assert 200 < disturbances.saved_step(tmp_path / "parts") < 320
    assert disturbances.outcome(disturbances.run_in(tmp_path / "parts", runner)) == whole


@pytest.mark.parametrize(
    ("bindings", "iteration", "expected"),
    [
        (["DQNAgent.update_period = 4"], 1_000, Stretch((Segment(3, 0), Segment(1, 1)), 50)),
        (["Runner.num_envs = 8"], 625, Stretch((Segment(1, 2),), 125)),
        (["Runner.num_envs = 4"], 10, Stretch((Segment(1, 1),), 10)),
        (["DQNAgent.update_period = 512"], 100, None),
        (["Runner.num_envs = 5", "DQNAgent.update_period = 13"], 1_000, None),
    ],
)
def test_a_stretch_divides_the_iteration(tmp_path, bindings, iteration, expected):
    own = support.build(tmp_path, *support.TINY_DQN, *bindings).driver.loop
    assert pacing.choose_stretch(own, iteration, 2048) == expected


def test_a_stretch_fits_only_its_own_pattern():
    stretch, counters = Stretch((Segment(2, 0), Segment(1, 3)), 2), np.zeros((6, 3))
    counters[2, 2] = 3
    assert stretch.fits(counters[:3]) and not stretch.fits(counters)
