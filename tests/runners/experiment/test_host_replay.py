"""A replay whose observations lie in the host's memory."""

import jax
import pytest

from runners.experiment import memory_checks
from runners.support import machine
from tests import support

STACKED = (*support.TINY_DQN, "DQNAgent.stack_size = 2", "Runner.num_envs = 2")
ON_HOST = "Runner.replay_on_host = True"


@pytest.mark.parametrize("driver", [(), (support.COMPILED,)], ids=["host", "compiled"])
def test_it_trains_alike_and_resumes_from_either_place(driver, tmp_path):
    whole = support.train(tmp_path / "whole", *STACKED, *driver, "Runner.num_iterations = 3")
    for iterations, place in enumerate([[ON_HOST], [], [ON_HOST]], 1):
        own = f"Runner.num_iterations = {iterations}", *place
        parts = support.train(tmp_path / "parts", *STACKED, *driver, *own)
    assert [
        leaf.size for leaf in jax.tree.leaves(parts.driver.state.buffer_state.observations.data)
    ] == [1]
    assert support.read_log(tmp_path / "whole") == support.read_log(tmp_path / "parts")
    assert support.trees_equal(whole.driver.agent_state, parts.driver.agent_state)


def test_it_is_chosen_when_an_accelerator_is_too_small(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    monkeypatch.setattr(machine, "available", lambda: 2e6)
    small, large = (
        support.build(tmp_path, *STACKED, f"ReplayBuffer.replay_capacity = {capacity}").dry_run()
        for capacity in (1_000, 100_000)
    )
    assert "on the host" not in small and "Another 1.6 MB of observations lie on the host" in large
    assert capsys.readouterr().err.count("XLA_PYTHON_CLIENT_MEM_FRACTION") == 1


@pytest.mark.parametrize(("batch_size", "is_moved"), [(4, False), (20_000, True)])
def test_it_stays_on_an_accelerator_as_long_as_the_update_fits_too(
    tmp_path, monkeypatch, batch_size, is_moved
):
    own = "ReplayBuffer.replay_capacity = 100_000", f"ReplayBuffer.batch_size = {batch_size}"
    loop = support.build(tmp_path, *STACKED, *own).driver.loop
    monkeypatch.setattr(machine, "shares_memory", lambda: False)
    monkeypatch.setattr(machine, "available", lambda: 1.15 * machine.size_of(loop.shapes))
    assert memory_checks.crowds_device(loop) == is_moved


def test_an_update_calls_the_host_once_for_each_stack_of_frames(tmp_path):
    loop = support.build(tmp_path, *STACKED, ON_HOST, "DQNAgent.stack_size = 4").driver.loop
    agent_state, state = loop.shapes
    traced = jax.make_jaxpr(loop.learner_step)(
        agent_state, state.buffer_state, jax.random.key(0), 0.0
    )
    assert str(traced).count("pure_callback") == 2
