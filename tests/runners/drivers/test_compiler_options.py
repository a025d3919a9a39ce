"""The host driver's compiler options, under any release of JAX."""

from types import SimpleNamespace

import jax
import numpy as np
import pytest
from gymnasium.spaces import Box

from runners.drivers import compiler_options

VECTOR, IMAGE = Box(0, 1, (4,)), Box(0, 255, (84, 84, 1), "uint8")


def options(space, parameters=100):
    agent, state = (
        SimpleNamespace(observation_space=space),
        SimpleNamespace(params=np.zeros(parameters)),
    )
    loop = SimpleNamespace(agent=agent, shapes=[state], num_envs=1)
    return compiler_options.of_host(loop, None, learns=True)


@pytest.mark.parametrize(("space", "count"), [(VECTOR, 3), (IMAGE, 2)], ids=["vector", "image"])
def test_the_compiler_options_depend_on_no_version_number(monkeypatch, space, count):
    """It also fails on a JAX that has dropped an option, which then needs measuring anew."""
    monkeypatch.setattr(jax, "__version__", "99.0.0")
    monkeypatch.setenv("XLA_FLAGS", "")
    assert len(options(space)) == count


def test_only_a_large_networks_kernels_are_split_among_threads():
    left_out = (options(VECTOR, size)["xla_disable_hlo_passes"] for size in (100, 100_000))
    assert ["parallel" in passes for passes in left_out] == [True, False]


def test_only_a_very_large_networks_kernels_run_side_by_side():
    in_turn = ["xla_cpu_scheduler_type" in options(VECTOR, size) for size in (100_000, 600_000)]
    assert in_turn == [True, False]


def test_an_option_that_the_compiler_lacks_is_left_out(monkeypatch):
    monkeypatch.setattr(compiler_options, "_PRODUCTS_BY_EIGEN", ("xla_cpu_no_such_option", "ON"))
    assert options(IMAGE) == compiler_options.of_any()


def test_the_users_own_flag_wins(monkeypatch):
    monkeypatch.setenv("XLA_FLAGS", "--xla_backend_optimization_level=3")
    assert compiler_options.of_any() == {}
