"""What real runs leave in their folders when they end early, and how a report reads it."""

import errno
import json
import shutil

import numpy as np
import pytest

from agents.policy import tensor_file
from runners.errors import RunError
from runners.hooks import Hook
from runners.report import table
from runners.sweep import sweep
from runners.sweeps import places
from tests import support
from tests.runners.disturbances import FOUR_ITERATIONS, TAMPERED, Tampered, run_in
from tests.runners.reports.sweeps import write_run
from tests.runners.searches.in_process import jobs_in_process
from tests.support import COMPILED, TINY_DQN


@pytest.fixture(scope="module")
def runner():
    return support.build("unused", *TINY_DQN, FOUR_ITERATIONS, TAMPERED)


def failure(folder):
    record = json.loads((folder / "failure.json").read_text())
    return record["kind"], record["iteration"], table(folder)[0]["status"]


def fail(folder, runner, error=RunError, at_step=0, on_step=None, **patches):
    def late(environment, *step):
        return on_step(*step) if runner.driver.step >= at_step else step

    with pytest.MonkeyPatch.context() as patch, pytest.raises(error):
        for name, function in (patches or {"on_step": late}).items():
            patch.setattr(Tampered, name, function)
        run_in(folder, runner)


def nan_reward(seen, reward, *rest):
    return seen, np.nan, *rest


def crash(*step):
    raise ValueError("The password hunter2 is wrong.")


def test_a_divergence_stays_until_the_run_is_past_it(tmp_path, runner):
    fail(tmp_path, runner, at_step=110, on_step=nan_reward)
    assert failure(tmp_path) == ("diverged", 2, "diverged")
    fail(tmp_path, runner, ValueError, at_step=100, on_step=crash)
    assert failure(tmp_path) == ("diverged", 2, "diverged")
    fail(tmp_path, runner, ValueError, at_step=150, on_step=crash)
    assert failure(tmp_path) == ("error", 3, "failed")
    assert "hunter2" not in (tmp_path / "failure.json").read_text()
    run_in(tmp_path, runner)
    assert not (tmp_path / "failure.json").exists() and table(tmp_path)[0]["status"] == "complete"


def test_a_start_that_is_not_finite_has_diverged(tmp_path, runner):
    fail(tmp_path, runner, on_reset=lambda _, seen, info: (seen * np.nan, info))
    assert failure(tmp_path) == ("diverged", 0, "diverged")


def test_a_full_disk_is_no_divergence(tmp_path, runner, monkeypatch):
    write = tensor_file.write

    def fill_up(path, *contents):
        if runner.driver.step >= 96:
            raise OSError(errno.ENOSPC, "No space left on device")
        return write(path, *contents)

    monkeypatch.setattr(tensor_file, "write", fill_up)
    with pytest.raises(RunError, match="No space"):
        run_in(tmp_path, runner)
    assert failure(tmp_path)[::2] == ("write", "failed")
    assert table(tmp_path)[0]["score"] == support.read_log(tmp_path)[0]["eval_return"]


class Stop(Hook):
    def on_iteration(self, run):
        run.stop()


def test_a_run_that_a_hook_stopped_is_at_its_end(tmp_path):
    support.build(tmp_path, *TINY_DQN, FOUR_ITERATIONS, TAMPERED, hooks=[Stop()]).run_experiment()
    assert table(tmp_path)[0]["status"] == "stopped early"


def test_a_sweeps_closing_table_counts_the_runs_that_diverged(tmp_path, capsys):
    with jobs_in_process(), pytest.raises(RunError, match="2 of 4 runs failed"):
        grid = "RMSProp.learning_rate=[0.01, 1e38]"
        sweep([], [*TINY_DQN, COMPILED], tmp_path, grid=grid, seeds=2)
    rows = [line for line in capsys.readouterr().out.splitlines() if line[:2] in (" 1", " 2")]
    assert rows[1].split()[3:] == ["1e38", "0", "of", "2", "diverged", "-"]
    assert [row["status"] for row in table(tmp_path)] == ["complete"] * 2 + ["diverged"] * 2
    assert failure(tmp_path / "RMSProp.learning_rate=1e38/seed_1") == ("diverged", 0, "diverged")


def test_a_run_whose_process_is_killed_costs_no_other_its_last_steps(tmp_path, monkeypatch, capsys):
    def killing_one(self, own, share, tell):
        for job in own:
            done = 1 if job.runs[0].seed else 4
            write_run(tmp_path / job.runs[0].name, range(done), seed=done, num_iterations=4)
            yield job.failed("Its process was killed.") if done == 1 else {}

    monkeypatch.setattr(places.Pool, "run", killing_one)
    with pytest.raises(RunError, match="1 of 2 runs failed"):
        sweep([], [*TINY_DQN, FOUR_ITERATIONS], tmp_path, seeds=2)
    printed = capsys.readouterr().out
    assert "at step 400" in printed and "1 of 2 runs (1 failed)" in printed
    assert [(row["score"], row["status"]) for row in table(tmp_path)] == [
        (2, "complete"),
        (None, "failed"),
    ]


def test_runs_of_two_versions_of_a_module_are_two_groups(tmp_path):
    support.train(tmp_path / "base/seed_0", *TINY_DQN, "Runner.num_iterations = 0")
    shutil.copytree(tmp_path / "base/seed_0", tmp_path / "base/seed_1")
    for seed in (0, 1):
        record = json.loads((file := tmp_path / f"base/seed_{seed}/run.json").read_text())
        record["settings"]["runner"]["fields"]["seed"] = seed
        record["code"][-1]["modules"] = {"own": f"{seed}" * 16, "__main__": f"{seed}"}
        file.write_text(json.dumps(record))

    def groups(**options):
        return [row["group"] for row in table(tmp_path, **options)]

    assert groups() == ["DQNAgent, own #000000", "DQNAgent, own #111111"]
    assert groups(allow_code_change=True) == ["DQNAgent"] * 2
    (tmp_path / "sweep.json").write_text("{}")
    assert groups() == ["DQNAgent"] * 2
