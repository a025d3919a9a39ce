"""Signals, hangs, exits and lost terminals, for a run and a sweep and their child processes."""

import os
import pty
import shutil
import signal
import subprocess
import sys
import threading
import time

import numpy as np
import pytest

from runners.support.errors import RunError
from tests import support
from tests.runners import disturbances, mishaps
from tests.runners.mishaps import living, started, wait_for

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Processes are found in /proc.")

ENDLESS, WORKERS = "Runner.num_iterations = 1e6", "Runner.worker_processes = True"
RUN_FOLDERS = {"train": "run", "sweep": "run/base/seed_0"}


def command(name, *bindings):
    flags = support.binding_flags(*support.TINY_DQN, *bindings)
    return sys.executable, "-m", f"runners.{name}", "--base_dir=run", *flags


def iterations(folder):
    log = folder / "metrics.jsonl"
    return log.read_bytes().count(b"\n") if log.exists() else 0


def wait_for_more_iterations(process, folder):
    before = iterations(folder)
    wait_for(lambda: iterations(folder) > before + 3 or process.poll() is not None)
    assert process.poll() is None


@pytest.mark.parametrize(
    ("name", "number", "status"),
    [("train", signal.SIGHUP, 129), ("sweep", signal.SIGHUP, 129), ("sweep", signal.SIGUSR1, 75)],
)
def test_a_signal_to_all_processes_saves_when_the_terminal_is_gone(tmp_path, name, number, status):
    ours, terminal = pty.openpty()
    words = command(name, *mishaps.bindings("nothing"), "Runner.training_steps = 1e9", WORKERS)
    folder = tmp_path / RUN_FOLDERS[name]
    with started(tmp_path, *words, stdout=terminal, stderr=terminal) as process:
        os.close(terminal)
        wait_for((tmp_path / "reached").exists)
        os.close(ours)
        os.killpg(process.pid, number)
        assert process.wait(60) == status
        wait_for(lambda: not living(process.pid), 10)
    assert disturbances.saved_step(folder) > 0 and (tmp_path / "closed").exists()


@pytest.mark.parametrize("name", RUN_FOLDERS)
def test_nohup_and_a_closed_pipe_leave_it_going(tmp_path, name):
    words = command(name, *mishaps.bindings("chatter"), ENDLESS, WORKERS)
    folder, pipes = tmp_path / RUN_FOLDERS[name], {"stdout": subprocess.PIPE}
    with started(tmp_path, "nohup", *words, stdin=subprocess.DEVNULL, **pipes) as process:
        process.stdout.close()
        wait_for_more_iterations(process, folder)
        os.killpg(process.pid, signal.SIGHUP)
        time.sleep(0.5)
        wait_for_more_iterations(process, folder)
        # As `timeout` does.
        process.terminate()
        os.killpg(process.pid, signal.SIGTERM)
        assert process.wait(60) == 143
    assert "and saved at step" in (tmp_path / "errors").read_text()


@pytest.mark.parametrize(
    ("name", "act", "place", "bindings", "status"),
    [
        ("train", "hang", "step", [], 130),
        ("train", "hang", "step", [WORKERS], 130),
        ("train", "hang_in_c", "step", [], -signal.SIGKILL),
        ("train", "hang", "close", [], 130),
        ("sweep", "hang", "step", [WORKERS], 130),
        ("sweep", "hang_in_c", "step", [], 130),
    ],
)
def test_a_second_ctrl_c_ends_a_hang(tmp_path, name, act, place, bindings, status):
    words = command(name, *mishaps.bindings(act, place), ENDLESS, *bindings)
    errors = tmp_path / "errors"
    with started(tmp_path, *words) as process:
        wait_for((tmp_path / ("reached" if place == "step" else "run/metrics.jsonl")).exists)
        time.sleep(0.2)
        os.killpg(process.pid, signal.SIGINT)
        wait_for(lambda: "saving" in errors.read_text(), 5)
        wait_for((tmp_path / "reached").exists)
        time.sleep(1)
        assert process.poll() is None
        os.killpg(process.pid, signal.SIGINT)
        assert process.wait(20) == status
        wait_for(lambda: not living(process.pid), 5)
    assert "Traceback" not in errors.read_text()
    assert (tmp_path / "closed").exists() == ((act, place) == ("hang", "step"))


@pytest.mark.parametrize(
    ("name", "act", "place", "bindings"),
    [
        ("train", "hang", "step", [WORKERS]),
        ("train", "hang_in_c", "__init__", [WORKERS]),
        ("sweep", "hang_in_c", "step", []),
    ],
)
def test_a_child_that_hangs_ends_with_its_parent(tmp_path, name, act, place, bindings):
    with started(tmp_path, *command(name, *mishaps.bindings(act, place), *bindings)) as process:
        wait_for((tmp_path / "reached").exists)
        time.sleep(0.2)
        process.kill()
        wait_for(lambda: not living(process.pid), 10)
    assert (tmp_path / "closed").exists() == (act == "hang")
    assert (tmp_path / "errors").read_text() == ""


def test_ctrl_c_while_a_worker_starts_prints_no_traceback(tmp_path):
    with started(tmp_path, *command("train", WORKERS)) as process:
        wait_for(lambda: len(living(process.pid)) >= 3)  # With multiprocessing's own helper.
        time.sleep(0.3)
        os.killpg(process.pid, signal.SIGINT)
        assert process.wait(60) == 130
        wait_for(lambda: not living(process.pid), 10)
    assert "Traceback" not in (tmp_path / "errors").read_text()


def test_a_worker_outlives_the_thread_that_started_it_and_its_exit_is_a_failure(
    tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    built, bindings = [], (*support.TINY_DQN, *mishaps.bindings("exit"), WORKERS)
    thread = threading.Thread(target=lambda: built.append(support.build("run", *bindings)))
    thread.start()
    thread.join()
    assert np.isfinite(built[0].driver.environments.start([0])).all()
    with pytest.raises(RunError, match=r"a worker process called sys\.exit\(0\)"):
        built[0].run_experiment()
    built[0].close()


@pytest.mark.parametrize("place", ["__init__", "step"])
def test_sys_exit_in_an_environment_fails_the_run(tmp_path, monkeypatch, place):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(BaseException, match=r"mishaps\.py, line \d+, called sys\.exit") as raised:
        support.train("run", *support.TINY_DQN, *mishaps.bindings("exit", place))
    assert isinstance(raised.value, RunError)


def test_sys_exit_fails_any_command(tmp_path):
    flags = support.binding_flags(*mishaps.bindings("exit", "__init__"))
    words = "-m", "runners.check_env", "--environment_name=CartPole-v1", *flags
    result = support.run_python(*words, cwd=tmp_path)
    assert result.returncode == 1 and "called sys.exit(0) before the work" in result.stderr


@pytest.mark.parametrize(
    ("place", "acts"), [("step", ["exit", "interrupt", "os_exit"]), ("__init__", ["exit"])]
)
def test_a_run_that_exits_leaves_the_rest_of_a_sweep_going(tmp_path, place, acts):
    words = command("sweep", *mishaps.bindings("nothing", place), "Runner.seed = 4")[1:]
    grid = f"--grid=Mishap.act={[*acts, 'nothing']}"
    result = support.run_python(*words, grid, "--processes=1", cwd=tmp_path)

    assert result.returncode == 1 and "Traceback" not in result.stderr
    assert f"{len(acts)} of {len(acts) + 1} runs failed" in result.stderr
    assert all(f"Mishap.act={act}/seed_4: " in result.stderr for act in acts)
    assert "called sys.exit(0)" in result.stderr
    assert iterations(tmp_path / "run/Mishap.act=nothing/seed_4") == 2


def test_a_sweep_whose_folder_is_replaced_stops_and_writes_nothing(tmp_path):
    folder = tmp_path / "run"
    words = *command("sweep", disturbances.NO_EVALUATION, ENDLESS), "--seeds=2", "--processes=1"
    with started(tmp_path, *words) as process:
        wait_for_more_iterations(process, folder / "base/seed_0")
        shutil.copytree(folder / "logs", tmp_path / "new/logs")
        (tmp_path / "new/base/seed_0/checkpoints/replay").mkdir(parents=True)
        for name in ("sweep.json", ".lock"):
            (tmp_path / "new" / name).touch()
        folder.rename(tmp_path / "moved")
        (tmp_path / "new").rename(folder)
        before = disturbances.contents(folder)
        assert process.wait(20) == 1
        wait_for(lambda: not living(process.pid), 10)
    assert (tmp_path / "errors").read_text().startswith("Error: run was deleted or moved")
    assert disturbances.contents(folder) == before


def test_output_that_a_full_disk_lost_is_an_error(tmp_path):
    with (
        open("/dev/full", "w") as full,
        started(tmp_path, *command("train"), "--dry_run", stdout=full) as process,
    ):
        assert process.wait(60) == 1
    assert (tmp_path / "errors").read_text() == (
        "Error: Cannot write to the standard output: No space left on device.\n"
    )
