"""The examples of docs/environments.md and docs/suites.md, read from the pages."""

import shlex

import pytest

from runners.drivers import CompiledDriver
from tests import support
from tests.support import blocks

PAGE = "docs/environments.md"


@pytest.fixture
def folder(tmp_path, monkeypatch):
    (tmp_path / "corridor.py").write_text(blocks(PAGE, "python")[0])
    (tmp_path / "corridor.gin").write_text(blocks(PAGE, "gin")[0])
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    return tmp_path


def test_the_corridor_is_checked_and_learnt(folder):
    check, train = map(shlex.split, blocks(PAGE, "sh")[0].splitlines())
    flags = dict(word.split("=") for word in train[3:])

    checked = support.run_python(*check[1:], cwd=folder)
    support.train(flags["--base_dir"], files=[flags["--gin_files"]])

    assert (checked.returncode, checked.stderr) == (0, "")
    assert checked.stdout.startswith("No problems found.\nAgents that fit: a2c, bbf, bc, dqn")
    last = support.read_log("runs/corridor")[-1]
    assert (last["eval_return"], last["eval_is_success"]) == (pytest.approx(-0.4), 1)


def test_the_evaluation_scope_reaches_a_wrapper(tmp_path):
    support.train(tmp_path, *support.TINY_DQN, blocks(PAGE, "gin")[1])

    episodes = support.read_log(tmp_path, "episodes")
    assert {(line["phase"], line["length"]) for line in episodes} == {("train", 5), ("eval", 7)}


def test_the_jax_corridor_is_learnt_in_the_compiled_loop(folder):
    exec(blocks("docs/suites.md", "python")[0], names := {"__name__": "__main__"})

    assert isinstance(names["runner"].driver, CompiledDriver)
    assert support.read_log("runs/jax_corridor")[-1]["eval_return"] == pytest.approx(-0.4)


def test_the_vector_example_trains_on_all_its_members(folder):
    exec(blocks("docs/suites.md", "python")[1], names := {"__name__": "__main__"})

    assert names["run"].settings["num_envs"] == 8 and names["run"].env_steps >= 4_000
