"""The manual's commands and scripts that no other test runs. Long trainings are only built."""

import functools
import inspect
import os
import re
import shlex
import shutil
from pathlib import Path

import pytest

from agents import load_policy
from agents.agent import AGENTS, LEARNERS
from agents.settings import annotations
from examples import nim, own_cell, ppo_lagrangian
from runners.train import train
from tests import support
from tests.conftest import JAX_RELEASE
from tests.release.store import STORED
from tests.runners.gin_config.commands import run_train

UNEVALUATED = {"evaluation_episodes": 0}
PAGES = ["README.md", *sorted(f"docs/{p.name}" for p in (support.ROOT / "docs").glob("*.md"))]


def commands(page):
    """Returns the words after each `python -m`."""
    text = "".join(support.blocks(page, "sh")).replace("\\\n", "")
    return [shlex.split(line, comments=True) for line in re.findall(r"python -m (.*)", text)]


def run(words):
    result = support.run_python("-m", *words, cwd=Path.cwd())
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.fixture
def home(tmp_path, monkeypatch):
    shutil.copytree(STORED / "v1/prioritized", tmp_path / "runs/cartpole")
    shutil.copytree(STORED / "v1/sweep", tmp_path / "runs/horizon")
    (tmp_path / "benchmarks").symlink_to(support.ROOT / "benchmarks")
    monkeypatch.chdir(tmp_path)
    return tmp_path


@functools.cache
def flags_of(module):
    return re.findall(r"^  (--\w+)", support.run_python("-m", module, "--help").stdout, re.M)


@pytest.mark.parametrize("page", PAGES)
def test_each_command_exists_with_its_flags(page):
    for module, *words in commands(page):
        assert (support.ROOT / f"{module.replace('.', '/')}.py").is_file()
        for flag in [word.partition("=")[0] for word in words if word.startswith("--")]:
            assert not module.startswith("runners.") or flag in flags_of(module)


@pytest.mark.filterwarnings("ignore:.*CartPole-v0 is out of date")
@pytest.mark.parametrize(
    "page",
    [
        "README",
        "docs/agents",
        "docs/configuration",
        "docs/migrating",
        "docs/presets",
        "docs/self_play",
    ],
)
def test_the_training_commands_build(page, home):
    trainings = [words for module, *words in commands(f"{page}.md") if module == "runners.train"]
    outcomes = [run_train(*words, "--dry_run") for words in trainings]
    assert outcomes and [(o.status, o.err) for o in outcomes if o.status] == []


@pytest.mark.skipif(JAX_RELEASE >= (0, 12), reason="The ONNX exporter needs an older JAX.")
def test_the_exported_model_plays(home, capsys):
    printed = run(commands("docs/export.md")[0])
    exec(support.blocks("docs/export.md", "python")[0], {})
    assert printed == support.blocks("docs/export.md", "text")[0]
    assert float(capsys.readouterr().out) >= 8


def test_the_notebook_gets_a_table_and_a_report(home):
    exec(support.blocks("docs/reports.md", "python")[0], names := {})
    assert names["scores"]["runs"].tolist() == [2]
    assert (home / "horizon.html").stat().st_size > 1_000_000


def test_the_imports_convert_and_act(home, capsys):
    if not (data := Path(os.environ.get("LEVODOPA_DATA", "absent"))).is_dir():
        pytest.skip("LEVODOPA_DATA does not name the folder of public data.")
    for source in [*data.glob("competition/*"), *data.glob("unity/*")]:
        (home / source.name).symlink_to(source)
    for words in commands("docs/imports.md"):
        run(words)
    exec(support.blocks("docs/imports.md", "python")[0], {})
    assert float(capsys.readouterr().out.split()[0]) == pytest.approx(22.378, abs=0.01)
    assert load_policy("runner.safetensors").agent.action_space.high.max() == pytest.approx(0.4)
    assert (home / "datasets/basic-v0/data").is_dir()


def test_an_agent_runs_without_jit(home):
    (script,) = support.blocks("docs/contributing.md", "python")
    try:
        exec(script, names := {"__name__": "__main__", "breakpoint": lambda: None})
    finally:
        AGENTS.pop("watched", None)
    assert support.read_log("runs/watched")[0]["loss"] == pytest.approx(sum(names["losses"]) / 2)


def test_the_lagrangian_keeps_under_the_limit_that_plain_ppo_breaks(tmp_path):
    limit = ppo_lagrangian.LagrangianPPO.cost_limit
    total, cost = ppo_lagrangian.main(
        "ppo_lagrangian", 200_000, base_dir=tmp_path / "a", **UNEVALUATED
    )
    assert total > 400 and cost < limit
    assert ppo_lagrangian.main("ppo", 100_000, base_dir=tmp_path / "b", **UNEVALUATED)[1] > limit


def test_a_cell_of_ones_own_solves_the_t_maze(tmp_path):
    assert own_cell.main(base_dir=tmp_path, target_return=0.95).metrics[-1]["eval_return"] >= 0.95
    source = inspect.getsource(own_cell.Traces)
    assert source[source.index("    longest:") :] in support.blocks("docs/memory.md", "python")[0]


@pytest.mark.parametrize("example", [own_cell, ppo_lagrangian])
def test_an_example_has_under_50_lines(example):
    assert inspect.getsource(example).count("\n") < 50


@pytest.mark.parametrize(
    ("index", "name", "metric"),
    [
        (0, "wary_sac", "critic_loss"),
        (1, "smooth_ppo", "action_change"),
        (2, "q_learning", "loss"),
        (2, "reinforce", "loss"),
    ],
)
def test_the_worked_actor_critics_and_learners_train(index, name, metric, tmp_path):
    before = set(AGENTS)
    try:
        exec(support.blocks("docs/actor_critics.md", "python")[index], {"__name__": "__main__"})
        fields = {"min_replay_history": 16, "rollout_length": 16}
        fields = {key: n for key, n in fields.items() if key in annotations(AGENTS[name])}
        task, small = "CartPole-v1" if index == 2 else "Pendulum-v1", ["MLP.hidden_sizes = (4,)"]
        options = {"base_dir": tmp_path, "num_envs": 1, "num_iterations": 1, **UNEVALUATED}
        run = train(name, task, steps=64, gin_bindings=small, **options, **fields)
    finally:
        for added in set(AGENTS) - before:
            del AGENTS[added]
    assert run.metrics[-1]["updates"] > 0 and abs(run.metrics[-1][metric]) > 0


def test_the_manuals_game_is_the_examples():
    assert inspect.getsource(nim.Nim) in support.blocks("docs/multi_agent.md", "python")[0]


def test_the_manuals_search_learns_that_game(tmp_path):
    preset = ["configs/self_play/alpha_zero_tic_tac_toe.gin"]
    try:
        exec(support.blocks("docs/self_play.md", "python")[0], {"__name__": "__main__"})
        own = {"steps": 40_000, "num_envs": 64, "base_dir": tmp_path, **UNEVALUATED}
        player = train("one_ply", nim.Nim, gin_files=preset, **own).policy["ann"]
    finally:
        LEARNERS.pop("one_ply", None)
    assert [1 + player.act(n, action_mask=[1, 1, 1]) for n in (3, 5, 6, 7)] == [3, 1, 2, 3]
