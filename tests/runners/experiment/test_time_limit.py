"""`Runner.max_wall_seconds` and SIGUSR1 stop with status 75, and the same call goes on."""

import signal
import subprocess
import sys

import pytest

from runners.errors import OutOfTime
from runners.experiment import display, trainer
from runners.search import search
from runners.storage import records
from runners.sweep import sweep
from runners.train import load_run
from tests import support
from tests.doors import folders
from tests.runners import disturbances
from tests.runners.gin_config.commands import run_train
from tests.runners.searches.in_process import jobs_in_process
from tests.support import TINY_DQN

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="It has no SIGUSR1.")

NO_TIME = "Runner.max_wall_seconds = 1e-9"


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    support.train(folder := tmp_path_factory.mktemp("undisturbed"), *TINY_DQN)
    return folder


def count_stops(call):
    for stops in range(20):
        try:
            call()
        except OutOfTime:
            continue
        return stops
    pytest.fail("It makes no progress.")


def test_each_command_gets_further_and_the_limit_may_change(tmp_path, undisturbed, monkeypatch):
    monkeypatch.setattr(trainer, "_LEAST_SECONDS", 0)
    monkeypatch.setattr("runners.drivers.host_chunk.LONGEST_CHUNK", 24)
    monkeypatch.setattr("runners.drivers.host_chunk.CHUNK_SECONDS", 600)
    reached = []
    for limit in [NO_TIME] * 4:
        outcome = run_train(f"--base_dir={tmp_path}", *TINY_DQN, limit)
        step = disturbances.saved_step(tmp_path)
        assert outcome.status == 75
        assert f"Runner.max_wall_seconds and saved at step {step}. The same" in outcome.err
        reached.append((step, len(support.read_log(tmp_path))))
    # The third has only the evaluation to do, which the second broke off.
    assert reached == [(24, 0), (48, 0), (48, 1), (72, 1)]

    assert not run_train(f"--base_dir={tmp_path}", *TINY_DQN, "Runner.max_wall_seconds=99").status
    folders.check_same(tmp_path, undisturbed)
    assert not records.read(tmp_path).changes_of_method


def test_a_notebook_gets_its_run_and_a_script_exits(tmp_path, monkeypatch):
    monkeypatch.setattr(trainer, "_LEAST_SECONDS", 60)
    with pytest.raises(SystemExit) as stop:
        support.train(tmp_path, *TINY_DQN, NO_TIME, "Runner.num_iterations = 4")
    assert stop.value.code == 75
    monkeypatch.setattr(display, "is_in_notebook", iter([False, True]).__next__)
    assert load_run(tmp_path).train().env_steps == 96


def test_an_uncaught_stop_is_the_exit_status():
    errors = support.ROOT / "runners/support/errors.py"
    script = f"import runpy; raise runpy.run_path({str(errors)!r})['OutOfTime'](None, 0)"
    assert subprocess.run([sys.executable, "-c", script], cwd=support.ROOT).returncode == 75


def test_sigusr1_saves(tmp_path):
    stop = disturbances.interrupt(support.build(tmp_path, *TINY_DQN), 20, signal.SIGUSR1)
    assert (stop.code, str(stop)) == (75, "Stopped by SIGUSR1 and saved at step 20.")
    assert disturbances.saved_step(tmp_path) == 20


def test_sigusr1_before_the_run_opens_has_the_same_status(tmp_path, monkeypatch):
    monkeypatch.setattr(trainer, "train", lambda _: signal.raise_signal(signal.SIGUSR1))
    outcome = run_train(f"--base_dir={tmp_path}", *TINY_DQN)
    signal.set_wakeup_fd(-1)
    assert (outcome.status, outcome.err) == (75, "Stopped by SIGUSR1. The same command resumes.\n")


def test_the_limit_is_that_of_the_whole_sweep(tmp_path, undisturbed, monkeypatch):
    monkeypatch.setattr(trainer, "_LEAST_SECONDS", 60)
    grid = ["Runner.num_iterations=[1, 2]"]
    with jobs_in_process():
        stops = count_stops(lambda: sweep([], [*TINY_DQN, NO_TIME], tmp_path, grid=grid))
    assert stops == 2  # Once between the jobs, and once inside the second.
    folders.check_same(sorted(tmp_path.glob("*/seed_0"))[-1], undisturbed)


def test_a_search_stops_between_its_rounds(tmp_path, undisturbed, monkeypatch):
    monkeypatch.setattr(trainer, "_LEAST_SECONDS", 60)
    counts = dict.fromkeys(["trials", "seeds", "finalists", "fresh_seeds", "min_iterations"], 1)
    own = {"space": ["DQNAgent.gamma=[0.99]"], **counts}
    with jobs_in_process():
        stops = count_stops(lambda: search([], [*TINY_DQN, NO_TIME], tmp_path, **own))
    assert stops == 5 and (tmp_path / "best.gin").exists()  # Three runs have two iterations each.
    folders.check_same(tmp_path / "trial_000/seed_0", undisturbed)
