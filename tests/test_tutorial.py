"""Follows docs/tutorial.md from its first training to its figure, with short runs."""

import sys
from pathlib import Path

from agents.agent import AGENTS
from runners.report import table
from tests import support
from tests.runners.gin_config.commands import run_train
from tests.runners.reports.test_command import run_command as run_report
from tests.test_examples import commands, run

PAGE = "docs/tutorial.md"
SHORT = support.binding_flags(
    *support.SHORT_RUN,
    "Runner.num_iterations = 1",
    "DQNAgent.min_replay_history = 32",
    "MLP.hidden_sizes = (8,)",
    "ReplayBuffer.replay_capacity = 256",
)


def follow(monkeypatch, module, *words):
    """Runs a command in this process where it can, since imports take most of a new one's time."""
    if module == "runners.train":
        outcome = run_train(*words, *SHORT)
        assert outcome.status == 0, outcome.err
        return outcome.out
    if module == "runners.report":
        assert run_report(monkeypatch, *words) == 0
        return ""
    smaller = [*SHORT, "--seeds=2", "--processes=1"] if module == "runners.sweep" else []
    return run([module, *words, *smaller])


def test_the_tutorial_leads_to_a_figure(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    Path("advantage.py").write_text(support.blocks(PAGE, "python")[0])
    Path("advantage.gin").write_text(support.blocks(PAGE, "gin")[0])
    try:
        printed = "".join(follow(monkeypatch, *words) for words in commands(PAGE))
    finally:
        AGENTS.pop("advantage", None)
        sys.modules.pop("advantage", None)

    assert "DQNAgent.update_horizon = 5" in printed
    assert Path("first.png").read_bytes().startswith(b"\x89PNG")
    assert Path("compared.html").is_file()
    groups = {row["group"] for row in table("runs/tutorial")}
    assert groups == {"DQNAgent.update_horizon=1", "DQNAgent.update_horizon=5"}
    logs = [support.read_log(folder) for folder in Path("runs/alpha").glob("*/seed_*")]
    assert len(logs) == len({log[-1]["loss"] for log in logs}) == 4
    assert Path("alpha.pdf").read_bytes().startswith(b"%PDF")
    latex = Path("alpha.tex").read_text(encoding="utf-8")
    assert "DQN &" in latex and "Advantage learning &" in latex
