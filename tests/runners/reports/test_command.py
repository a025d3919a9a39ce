import runpy
import struct
import sys
from pathlib import Path

import pytest
from absl import flags

from agents import InputError
from runners.report import report
from tests.runners.reports.sweeps import dqn, write_run, write_seeds, write_two_agents

pytest.importorskip("plotly")
pytest.importorskip("matplotlib")


def run_command(monkeypatch, *arguments):
    monkeypatch.setattr(sys, "argv", ["report", *map(str, arguments)])
    monkeypatch.delitem(sys.modules, "runners.report", raising=False)
    try:
        with pytest.raises(SystemExit) as ending:
            runpy.run_module("runners.report", run_name="__main__")
    finally:
        for name in (
            "output",
            "figure",
            "metric",
            "axis",
            "width",
            "rename",
            "step",
            "allow_code_change",
        ):
            delattr(flags.FLAGS, name)
    return ending.value.code


def test_the_command_takes_several_folders_and_repeats_itself(tmp_path, monkeypatch):
    inputs = tmp_path / "a", tmp_path / "b"
    write_seeds(inputs[0], [1, 5, 2, 8, 3])
    write_run(inputs[1], [], seed=9)
    file = tmp_path / "new/page.html"
    assert run_command(monkeypatch, inputs[0], f"--output={file}", inputs[1]) == 0
    assert file.read_bytes() == report(inputs, tmp_path / "again.html").read_bytes()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "Give at least one folder"),
        (["run", "absent"], "absent does not exist"),
        (["run", "empty"], "empty holds no run"),
        (["run/run.json"], "not one of Dopamine's baseline files"),
        (["run", "--output=run/run.json"], "must name an .html file"),
        (["run", "--output=run/run.json/page.html"], "Cannot write"),
        (["run", "--output=a.md", "--output=run/run.json/b.md"], "Cannot write"),
        (["run", "--output=a.md", "--output=b.docx"], "not 'b.docx'"),
        (["run", "--output=a.md", "--output=./a.md"], "names a file twice"),
        (["run", "--output=a.pdf", "--figure=curve"], "Did you mean 'curves'"),
        (["run", "--output=a.pdf", "--figure=curves", "--figure=scores"], "given 2 times"),
        (["run", "--output=a.pdf", "--axis=steps"], "Did you mean 'env_steps'"),
        (["run", "--output=a.md", "--output=a.pdf", "--axis=updates"], "return against updates"),
        (["run", "--output=a.html", "--output=a.md", "--metric=los"], "Did you mean 'loss'"),
        (["run", "--output=a.pdf", "--width=240"], "2 to 20 inches"),
        (["run", "--output=a.pdf", "--width=nan"], "2 to 20 inches"),
        (["run", "--metric=loss"], "--metric changes none of these files"),
        (["run", "--rename=DQNagent=DQN"], "Did you mean 'DQNAgent'"),
        (["run", "--rename=DQNAgent"], "has no new name"),
        (["run", "--rename=DQNAgent="], "an empty name"),
        (["run", "new", "--rename=DQNAgent=PPOAgent"], "2 groups called 'PPOAgent'"),
        (["run", "--step=1.5"], "--step must be a whole number"),
        (["run", "--output=a.tex", "--step=900"], "1 no value at that step"),
        (["new", "--output=a.tex"], "No run has logged a return yet"),
    ],
)
def test_bad_input_exits_2_and_writes_nothing(arguments, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    write_run(tmp_path / "run", [1, 2])
    write_run(tmp_path / "new", [], dqn("PPOAgent"))
    (tmp_path / "empty").mkdir()
    before = set(tmp_path.rglob("*"))
    assert run_command(monkeypatch, *arguments) == 2
    assert message in capsys.readouterr().err
    assert set(tmp_path.rglob("*")) == before


@pytest.mark.parametrize(
    ("module", "output"), [("plotly.offline", "a.html"), ("matplotlib.figure", "a.pdf")]
)
def test_a_missing_extra_is_named_and_a_table_needs_none(module, output, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(InputError, match=r"\.\[report\]"):
        report(write_run(tmp_path / "run"), tmp_path / output)
    assert "DQNAgent" in report(tmp_path / "run", tmp_path / "a.md").read_text()


def test_one_command_makes_a_papers_figures_and_table(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_two_agents(tmp_path / "sweep")
    outputs = [f"--output={name}" for name in ("curves.pdf", "scores.tex", "profile.PNG")]
    options = "--figure=curves", "--figure=profile", "--rename=PPOAgent=PPO, clip=0.2"
    assert run_command(monkeypatch, "sweep", *outputs, *options) == 0
    assert "PPO, clip=0.2 & " in Path("scores.tex").read_text()
    assert struct.unpack(">I", Path("profile.PNG").read_bytes()[16:20]) == (3.25 * 300,)
    pdf = Path("curves.pdf").read_bytes()
    assert b"/MediaBox [ 0 0 486 " in pdf  # 6.75 inches.
    assert b"/FontFile2" in pdf and b"/Type3" not in pdf and b"/CreationDate" not in pdf
