"""Whoever builds a run closes its environments, and looking at one imports nothing unasked."""

import functools
import sys
import uuid

import gymnasium
import pytest

from agents import InputError, load_policy
from runners.evaluate import evaluate
from runners.train import load_run, train
from tests import support
from tests.runners.run_spec.parts import TINY


class Diary(gymnasium.Wrapper):
    """Writes its steps and closings to a file of its own, from whichever process it is in."""

    def __init__(self, folder):
        super().__init__(gymnasium.make("CartPole-v1"))
        self._file = folder / f"{uuid.uuid4().hex}.txt"

    def step(self, action):
        self._note("step")
        return super().step(action)

    def close(self):
        self._note("close")

    def _note(self, event):
        with self._file.open("a") as file:
            print(event, file=file)


def in_async_vector(folder):
    return gymnasium.vector.AsyncVectorEnv([functools.partial(Diary, folder)], context="spawn")


@pytest.mark.parametrize(
    ("factory", "settings"),
    [(Diary, {}), (Diary, {"worker_processes": True}), (in_async_vector, {})],
    ids=["alone", "workers", "vector"],
)
def test_an_environment_is_closed_once_after_its_last_step(factory, settings, tmp_path):
    make = functools.partial(factory, tmp_path)
    run = train("dqn", make, steps=32, base_dir=tmp_path / "run", **TINY, **settings)
    if factory is Diary and not settings:
        run.train(32)
    diaries = [file.read_text().split() for file in tmp_path.glob("*.txt")]
    assert sum(diary.count("step") for diary in diaries) > run.env_steps
    assert all(diary.index("close") == len(diary) - 1 for diary in diaries)


@pytest.fixture
def extra(tmp_path, monkeypatch):
    """The name of a module that can be imported, and has not been."""
    (tmp_path / "run_extra.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    yield "run_extra"
    sys.modules.pop("run_extra", None)


@pytest.mark.parametrize(
    "stored",
    [
        {"environment_name": "'run_extra:CartPole-v1'"},
        {"environment_name": "'run'", "version": "'v1:CartPole-v1'"},
        {"environment_name": "'run_extra:CartPole'", "version": "'v1'"},
    ],
)
def test_a_policy_file_imports_nothing(stored, extra, tmp_path):
    (tmp_path / "run-v1.py").write_text("raise SystemExit('imported')")
    support.train(tmp_path / "run", *support.TINY_DQN)
    policy = load_policy(tmp_path / "run")
    policy.origin["environment"] |= {f"create_gym_environment.{k}": v for k, v in stored.items()}
    policy.save(tmp_path / "other.safetensors")
    with pytest.raises(InputError, match="--imports="):
        evaluate(tmp_path / "other.safetensors", episodes=1)
    assert extra not in sys.modules


def test_a_loaded_run_imports_only_what_is_named(extra, tmp_path):
    support.train(tmp_path / "run", *support.TINY_DQN, f"import {extra}")
    del sys.modules[extra]
    run = load_run(tmp_path / "run")
    for use in (lambda: run.state, lambda: run.sample(1), lambda: run.train(1)):
        with pytest.raises(InputError, match=f"imports=.*{extra}"):
            use()
    assert run.env_steps == 96 and extra not in sys.modules
    assert load_run(tmp_path / "run", imports=[extra]).state.params
