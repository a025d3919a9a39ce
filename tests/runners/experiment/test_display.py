import io
import sys
from types import SimpleNamespace

import pytest

from agents.errors import notice
from runners.experiment import display
from runners.experiment.display import Display

METRICS = {
    "iteration": 3,
    "env_steps": 4000,
    "train_return": None,
    "eval_return": 21.0,
    "eval_episodes": 2,
    "steps_per_second": 1234.5,
}
LINE = "iteration 3  step 4,000  train -  eval 21.00  1,234 steps/s"


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    monkeypatch.setattr(display, "time", clock)
    return clock


def test_a_pipe_gets_plain_lines_and_one_a_minute_within_an_iteration(clock, capsys, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    with Display(1000, 10_000) as shown:
        for clock.now, step in [(30, 1300), (34, 1340), (100, 2000), (130, 2300)]:
            shown.update(step, {"return": 7.5})
        shown.evaluating()
        shown.iteration(METRICS)
    assert capsys.readouterr().out == f"step 2,000  10 steps/s  0:13:20 left  return 7.50\n{LINE}\n"


def test_a_terminal_gets_a_bar_and_notices_stay_on_stderr(clock, monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "80")
    monkeypatch.setattr(sys, "stdout", terminal := Terminal())
    monkeypatch.setattr(sys, "stderr", errors := io.StringIO())
    long_line = "[bold]runs/" + "a b" * 40
    with Display(1000, 10_000) as shown:
        clock.now = 100
        shown.update(2000, {"return": 7.5})
        shown.evaluating()
        shown.iteration(METRICS)
        shown.say(long_line)
        notice("mind")

    text = terminal.getvalue()
    assert "━" in text and "20%" in text and LINE in text and long_line in text
    assert "step 2,000  10 steps/s  0:13:20 left  return 7.50  evaluating" in text
    assert errors.getvalue() == "Notice: mind\n"


def test_an_endless_run_has_a_time_left(clock, capsys):
    clock.now = 0
    shown = Display(0, 10**30)
    clock.now = 100
    shown.update(1, None)
    clock.now = 200
    shown.update(2, None)
    assert "9999 days" in capsys.readouterr().out
