"""A replay whose observations lie in the host's memory."""

import jax
import pytest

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
    assert [leaf.size for leaf in jax.tree.leaves(parts.driver.state.ring.observations.data)] == [1]
    assert support.read_log(tmp_path / "whole") == support.read_log(tmp_path / "parts")
    assert support.trees_equal(whole.driver.agent_state, parts.driver.agent_state)


def test_it_is_chosen_when_an_accelerator_is_too_small(tmp_path, monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    monkeypatch.setattr(machine, "available", lambda: 2e6)
    small, large = (
        support.build(tmp_path, *STACKED, f"ReplayBuffer.replay_capacity = {capacity}").dry_run()
        for capacity in (1_000, 100_000)
    )
    assert "on the host" not in small and "Another 1.6 MB of observations lie on the host" in large
