"""The host driver's compiler options, under any release of JAX."""

import jax
import pytest
from gymnasium.spaces import Box

from runners.drivers import compiler_options

VECTOR, IMAGE = Box(0, 1, (4,)), Box(0, 255, (84, 84, 1), "uint8")


@pytest.mark.parametrize("space", [VECTOR, IMAGE], ids=["vector", "image"])
def test_the_compiler_options_depend_on_no_version_number(monkeypatch, space):
    """It also fails on a JAX that has dropped an option, which then needs measuring anew."""
    monkeypatch.setattr(jax, "__version__", "99.0.0")
    monkeypatch.setenv("XLA_FLAGS", "")
    assert len(compiler_options.of_host(space, learns=True)) == 2


def test_an_option_that_the_compiler_lacks_is_left_out(monkeypatch):
    monkeypatch.setattr(compiler_options, "_KERNELS_IN_TURN", ("xla_cpu_no_such_option", "ON"))
    assert compiler_options.of_host(VECTOR, learns=True) == compiler_options.of_any()


def test_the_users_own_flag_wins(monkeypatch):
    monkeypatch.setenv("XLA_FLAGS", "--xla_backend_optimization_level=3")
    assert compiler_options.of_any() == {}
