"""An AsyncVectorEnv's members start as new processes, with what a fork would have given them."""

import os

import gin
import gymnasium
import pytest
from gymnasium.vector import AsyncVectorEnv

from agents import InputError
from tests import support
from tests.runners.environments import toys


@gin.configurable
class Wage(toys.Toy):
    def __init__(self, pay=1):
        super().__init__(reward=lambda toy: pay)


def test_nothing_forks_and_members_see_the_bindings_and_the_registry(tmp_path, monkeypatch):
    def fork():
        raise AssertionError("A process that runs JAX was forked.")

    def make():
        return AsyncVectorEnv([lambda: gymnasium.make("Outer-v0")], shared_memory=False)

    def outer():
        """As in a notebook, no module has it. The id in it is not the member's own."""
        return gymnasium.make("Wage-v0").unwrapped

    monkeypatch.setattr(os, "fork", fork)
    for name, entry_point in (("Wage-v0", f"{__name__}:Wage"), ("Outer-v0", outer)):
        spec = gymnasium.envs.registration.EnvSpec(name, entry_point)
        monkeypatch.setitem(gymnasium.registry, name, spec)
    constructor = AsyncVectorEnv.__init__

    toys.train(tmp_path, make, "Wage.pay = 2", "eval/Wage.pay = 3")

    lines = support.read_log(tmp_path, "episodes")
    outcomes = {(line["phase"], line["length"], line["return"]) for line in lines}
    assert outcomes == {("train", 5, 10), ("eval", 5, 15)}
    assert AsyncVectorEnv.__init__ is constructor


def test_asking_for_a_fork_is_refused(tmp_path):
    with pytest.raises(InputError, match="Leave the context out"):
        toys.build(tmp_path, lambda: AsyncVectorEnv([toys.Toy], context="fork"))


def test_a_script_without_a_main_guard_gets_its_cure(tmp_path):
    (tmp_path / "script.py").write_text(
        "import gymnasium\n"
        "from runners.train import train\n"
        "train('dqn', lambda: gymnasium.make_vec('CartPole-v1', 1, 'async'), steps=8)\n"
    )
    result = support.run_python("script.py", cwd=tmp_path)
    assert "start the run under `if __name__ == '__main__':`" in result.stderr
    assert not (tmp_path / "runs").exists()
