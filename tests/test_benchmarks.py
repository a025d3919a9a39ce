"""The benchmarks that reach into the library's insides still fit them."""

import json
import runpy
import subprocess
import sys
from types import SimpleNamespace

import jax
import numpy as np
import pytest
from absl import flags

from agents import Replay, ReplayBuffer
from benchmarks import breakages, gpu_programs
from replay_memory import Ring
from tests import support


@pytest.fixture
def exit_status_of(monkeypatch):
    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *arguments])
        own = flags.FlagValues()
        monkeypatch.setattr(flags, "FLAGS", own)
        for kind in ("list", "bool", "integer", "multi_string"):
            define = getattr(flags._defines, f"DEFINE_{'boolean' if kind == 'bool' else kind}")
            monkeypatch.setattr(
                flags, f"DEFINE_{kind}", lambda *a, f=define, **k: f(*a, flag_values=own, **k)
            )
        with pytest.raises(SystemExit) as ended:
            runpy.run_path(f"{support.ROOT}/benchmarks/{name}.py", run_name="__main__")
        return ended.value.code

    return run


@pytest.mark.parametrize("name", breakages.BREAKAGES)
def test_each_breakage_still_applies(name):
    breakage = breakages.BREAKAGES[name]
    assert breakage.right in (support.ROOT / breakage.file).read_text(encoding="utf-8")
    assert (support.ROOT / breakage.tests).exists()


@pytest.mark.parametrize("status", [0, 1])
def test_gpu_programs_ends_as_its_child_does(exit_status_of, monkeypatch, status):
    monkeypatch.setattr(subprocess, "run", lambda *_, **__: SimpleNamespace(returncode=status))
    monkeypatch.setattr("pathlib.Path.exists", lambda _: True)
    assert exit_status_of("gpu_programs") == status


def test_gpu_programs_counts_a_preset(exit_status_of, monkeypatch, capsys):
    """The CPU stands in for the H100, whose compiler is a large download."""
    cpu = SimpleNamespace(_make_compile_only_devices=lambda: jax.devices()[:1])
    monkeypatch.setitem(jax._src.xla_bridge._topology_factories, "cuda", lambda *_, **__: cpu)
    monkeypatch.syspath_prepend(support.ROOT / ".peers" / f"cuda-{jax.__version__}")
    tiny = support.binding_flags("MLP.hidden_sizes = (4,)")

    assert exit_status_of("gpu_programs", "--json", "--presets=classic/dqn_cartpole", *tiny) == 0

    counted = json.loads(capsys.readouterr().out)
    assert counted["kernels_per_vector_step"] > 10 and counted["temporary_bytes"] > 0
    assert counted["copies_of_the_replay"] == 0


def test_gpu_programs_would_find_a_copy_of_the_replay():
    agent = SimpleNamespace(memory=Replay(settings=ReplayBuffer(), warm_up=0))
    loop = SimpleNamespace(buffer=Ring(length=997), agent=agent)
    text = jax.jit(lambda rows: (rows, rows)).lower(np.zeros((1_000, 2, 3))).compile().as_text()
    assert gpu_programs.copies_of_replay(text, loop) > 0
