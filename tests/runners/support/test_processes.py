"""Runs in processes of their own, which real signals stop."""

import os
import signal
import subprocess
import sys
import time

import numpy as np
import pytest

from agents.errors import InputError
from runners.support.signals import Signals
from tests import support
from tests.runners import disturbances
from tests.runners.disturbances import FOUR_ITERATIONS, NO_EVALUATION, outcome
from tests.support import TINY_DQN

KILLED_WHILE_SAVING = """
import os, runpy, signal, sys

def kill(event, arguments):
    if event == "os.rename" and str(arguments[1]).endswith("00000003.safetensors"):
        os.kill(os.getpid(), signal.SIGKILL)

sys.addaudithook(kill)
runpy.run_module("runners.train", run_name="__main__")
"""


def test_a_run_killed_while_saving_ends_like_an_undisturbed_one(tmp_path, capsys):
    bindings, folder = (*TINY_DQN, FOUR_ITERATIONS, NO_EVALUATION), tmp_path / "killed"
    runner = support.train(tmp_path / "undisturbed", *bindings)
    expected = outcome(runner)

    flags = (f"--base_dir={folder}", *support.binding_flags(*bindings))
    killed = support.run_python("-c", KILLED_WHILE_SAVING, *flags)
    assert killed.returncode == -signal.SIGKILL, killed.stderr
    assert (folder / "checkpoints/00000003.safetensors.partial").exists()

    assert outcome(disturbances.run_in(folder, runner)) == expected
    assert "at step 96" in capsys.readouterr().out
    assert not any(folder.rglob("*.partial"))


def test_a_run_holds_its_folder_until_sigterm_reaches_it_and_its_workers(tmp_path):
    bindings = (*TINY_DQN, NO_EVALUATION, "Runner.num_iterations = 1e6")
    flags = support.binding_flags(*bindings, "Runner.worker_processes = True")
    second = support.build(tmp_path, *bindings)
    with subprocess.Popen(
        [sys.executable, "-m", "runners.train", f"--base_dir={tmp_path}", *flags],
        cwd=support.ROOT,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as first:
        try:
            assert any(line.startswith("iteration 0  step 48  train ") for line in first.stdout)
            with pytest.raises(InputError, match="Another process is already training"):
                second.run_experiment()
            os.killpg(first.pid, signal.SIGTERM)
            _, errors = first.communicate(timeout=60)
        finally:
            if first.poll() is None:
                os.killpg(first.pid, signal.SIGKILL)

    step = disturbances.saved_step(tmp_path)
    assert first.returncode == 128 + signal.SIGTERM
    *saving, saved = errors.splitlines()
    assert saving and all(line.startswith("Got SIGTERM: saving") for line in saving)
    assert saved == f"Stopped by SIGTERM and saved at step {step:,}. The same command resumes."


def test_only_a_late_second_signal_stops_without_saving(monkeypatch):
    signals, now = Signals(), time.monotonic()
    with signals.deferred():
        signal.raise_signal(signal.SIGTERM)
        signal.raise_signal(signal.SIGINT)
        assert signals.received == signal.SIGTERM
        monkeypatch.setattr(time, "monotonic", lambda: now + 1)
        signal.raise_signal(signal.SIGHUP)
        with pytest.raises(KeyboardInterrupt):
            signal.raise_signal(signal.SIGINT)


def test_atari_with_sticky_actions_resumes_in_mid_episode_in_a_new_process(tmp_path):
    pytest.importorskip("ale_py")
    bindings = (
        NO_EVALUATION,
        "create_agent.agent_name = 'dqn'",
        "create_atari_environment.game_name = 'Qbert'",
        "create_atari_environment.sticky_actions = True",
        "Runner.num_iterations = 1",
        "Runner.training_steps = 300",
        "DQNAgent.network = @MLP()",
        "MLP.hidden_sizes = (2,)",
        "ReplayBuffer.replay_capacity = 400",
    )
    runner = support.train(tmp_path / "undisturbed", *bindings)
    expected = np.array(runner.driver.state.buffer_state.observations.data)
    runner.base_dir = folder = tmp_path / "run"
    disturbances.interrupt(runner, 100)

    flags = (f"--base_dir={folder}", *support.binding_flags(*bindings))
    resumed = support.run_python("-m", "runners.train", *flags)

    assert (resumed.returncode, resumed.stderr) == (0, "")
    assert "at step 100" in resumed.stdout
    assert all(episode["step"] > 100 for episode in support.read_log(folder, "episodes"))
    assert len({frame.tobytes() for frame in expected[101:301]}) > 50
    frames = disturbances.saved_state(folder, runner)["loop"].buffer_state.observations.data
    np.testing.assert_array_equal(frames, expected)
