"""The host driver's compiler options, under any release of JAX."""

import jax
import pytest
from gymnasium.spaces import Box

from runners.drivers import host_steps

VECTOR, IMAGE = Box(0, 1, (4,)), Box(0, 255, (84, 84, 1), "uint8")


@pytest.mark.parametrize("space", [VECTOR, IMAGE], ids=["vector", "image"])
def test_the_compiler_options_depend_on_no_version_number(monkeypatch, space):
    """It also fails on a JAX that has dropped an option, which then needs measuring anew."""
    monkeypatch.setattr(jax, "__version__", "99.0.0")
    assert host_steps._compiler_options(space, learns=True)


def test_an_option_that_the_compiler_lacks_is_left_out(monkeypatch):
    monkeypatch.setattr(host_steps, "_KERNELS_IN_TURN", ("xla_cpu_no_such_option", "ON"))
    assert host_steps._compiler_options(VECTOR, learns=True) is None
