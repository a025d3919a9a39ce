"""What a terminal, a pipe and a notebook are told, and when."""

import subprocess
import sys
import types

import jax
import pytest

from runners.experiment import display
from tests import support


@pytest.fixture
def clock(monkeypatch):
    clock = types.SimpleNamespace(now=0.0)
    monkeypatch.setattr(display, "time", types.SimpleNamespace(monotonic=lambda: clock.now))
    return clock


def test_the_estimate_leaves_out_compilation_and_the_warm_up(clock, capsys):
    with display.Display(0, 10_200) as shown:
        for clock.now, step, is_warm in ((1, 50, False), (2, 100, False), (3, 101, True)):
            shown.update(step, {}, is_warm)
        jax.jit(lambda x: x + 1)(1.0)
        clock.now = 4
        shown.update(102)
        clock.now = 7
        shown.update(402, {"loss": 0.25, "return": 9.0})
    assert capsys.readouterr().out.splitlines() == [
        "Warming up.",
        "step 402  100 steps/s  0:01:38 left  return 9.00  loss 0.25",
    ]


def test_a_notebook_gets_a_bar(monkeypatch):
    shown = []
    handle = types.SimpleNamespace(update=shown.append)
    module = types.SimpleNamespace(HTML=str, display=lambda *_, display_id: handle)
    monkeypatch.setitem(sys.modules, "IPython", types.SimpleNamespace(display=module))
    monkeypatch.setattr(display, "is_in_notebook", lambda: True)
    with display.Display(0, 10) as bar:
        bar.update(5, {"<b>loss": 1.0})
    assert '<progress value="5" max="10">' in shown[-2] and "&lt;b&gt;loss" in shown[-2]


def test_the_command_speaks_before_it_loads_jax_and_then_names_the_run(tmp_path):
    flags = f"--base_dir={tmp_path}", *support.binding_flags(*support.TINY_DQN)
    command = [sys.executable, "-X", "importtime", "-m", "runners.train", *flags]
    output = subprocess.run(
        command, cwd=support.ROOT, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ).stdout
    before, _, after = output.partition("Starting: loading JAX")
    assert " jax" not in before and " jax" in after
    assert f"Training DQNAgent on CartPole-v1 for 96 steps, on the cpu, in {tmp_path}\n" in after
    assert "Compiling.\n" in after
