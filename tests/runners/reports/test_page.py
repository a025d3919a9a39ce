import csv
import runpy
import sys

import pytest
from absl import flags

from agents import InputError
from runners.report import report
from tests.runners.reports import browser
from tests.runners.reports.sweeps import dqn, write_baselines, write_run, write_seeds

pytest.importorskip("plotly")

MARKUP = '=1+1, </script><b id="injected">%{x} & "é"</b>'
GROUP = "DQNAgent, Adam.learning_rate=1"


def run_command(monkeypatch, *arguments):
    monkeypatch.setattr(sys, "argv", ["report", *map(str, arguments)])
    monkeypatch.delitem(sys.modules, "runners.report")
    try:
        with pytest.raises(SystemExit) as ending:
            runpy.run_module("runners.report", run_name="__main__")
    finally:
        delattr(flags.FLAGS, "output")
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
    ],
)
def test_bad_input_exits_2_and_writes_nothing(arguments, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    write_run(tmp_path / "run")
    (tmp_path / "empty").mkdir()
    before = set(tmp_path.rglob("*"))
    assert run_command(monkeypatch, *arguments) == 2
    assert message in capsys.readouterr().err
    assert set(tmp_path.rglob("*")) == before


def test_a_missing_extra_is_named(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "plotly.offline", None)
    with pytest.raises(InputError, match=r"\.\[report\]"):
        report(write_run(tmp_path / "run"), tmp_path / "page.html")


@pytest.fixture(scope="module")
def chromium():
    if browser.CHROMIUM is None:
        pytest.skip("Chromium is not installed.")
    with browser.chromium() as page:
        yield page


def saved_rows(page, card):
    text = page.download(f"#{card} [name=CSV]").decode("utf-8-sig")
    return list(csv.reader(text.splitlines()))


def test_the_page_works_offline_in_a_browser(chromium, tmp_path):
    sweep, page = tmp_path / "sweep", chromium
    write_seeds(sweep / "a", [0, 3, 9], task="Pong", agent=dqn(learning_rate=1))
    write_seeds(sweep / "b", [-5, -5], task="Pong", agent=dqn(learning_rate=2))
    write_seeds(sweep / "c", [14.6], task="Pong", agent=dqn(MARKUP))
    write_run(sweep / "d", [], task="Pong", agent=dqn(learning_rate=2))
    baselines = write_baselines(tmp_path / "pong.json", C51=[[-20, -18]])
    file = report([sweep, baselines], tmp_path / "page.html")
    page.open(file)

    assert "8 runs in 4 groups on 1 task · 1 unfinished" in page.text("#summary")
    for caution in ("repeats a seed", "some training returns", "300 to 500,000 steps"):
        assert caution in page.text("#cautions")
    assert "3 of 4 have too few seeds" in page.text("#iqm .note")
    assert MARKUP in page.text("#groups")
    assert page.text("#iqm .ytick").replace(" ", "") == MARKUP.replace(" ", "")
    assert page.evaluate("document.querySelector('#injected, .modebar-btn')") is None
    assert saved_rows(page, "scores")[1:4] == [
        ["1", f"'{MARKUP}", "14.6", "", "", "1"],
        ["2", GROUP, "4", "0", "9", "3"],
        ["3", "DQNAgent, Adam.learning_rate=2", "-5", "", "", "2"],
    ]

    page.choose("#champion", GROUP)
    assert [row[1] for row in saved_rows(page, "improvement")[1:]] == ["0", "1", "1"]

    page.click("#human")
    means = [float(row[3]) for row in saved_rows(page, "returns") if row[0] == GROUP]
    assert means == pytest.approx([(4 + 20.7) / (14.6 + 20.7)] * 3)

    page.click("#seeds")
    names = page.evaluate("document.querySelector('#returns .js-plotly-plot').data.map(t=>t.name)")
    assert str(sweep / "a/seed_2") in names

    page.click("#groups button:last-child")
    svg = page.download("#returns [name=SVG]").decode()
    assert GROUP in svg and "Dopamine" not in svg
    assert page.download("#iqm [name=PNG]").startswith(b"\x89PNG")

    page.choose("#axis", "wall_seconds")
    assert page.text("#throughput .xtitle") == "wall time (seconds)"
    assert page.errors() == []
    assert page.requests() == [file.as_uri()]


def test_a_run_that_has_logged_nothing_has_a_page(chromium, tmp_path):
    chromium.open(report(write_run(tmp_path / "run", []), tmp_path / "page.html"))
    assert "1 with no score yet" in chromium.text("#summary")
    assert "has logged this" in chromium.text("#returns")
    assert chromium.errors() == []


def test_an_offline_run_is_drawn_against_its_updates(chromium, tmp_path):
    metrics = write_run(tmp_path / "run", [1.0, 2.0]) / "metrics.jsonl"
    metrics.write_text(metrics.read_text().replace('"env_steps"', '"env_steps": 0, "updates"'))
    chromium.open(report(tmp_path / "run", tmp_path / "page.html"))
    header, *rows = saved_rows(chromium, "returns")
    assert [row[2:4] for row in (header, *rows)] == [
        ["updates", header[3]],
        ["100", "1"],
        ["200", "2"],
    ]
    assert "updates" in chromium.text("#returns .xtitle")
