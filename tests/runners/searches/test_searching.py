"""Whole searches, on tiny runs."""

import contextlib
import csv
import errno
import functools
import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import gin
import numpy as np
import pytest

from agents import InputError, load_policy
from runners.drivers import compiled
from runners.drivers.batches import VmappedRuns
from runners.errors import RunError
from runners.experiment.building import effects
from runners.hooks import Hook, MLflow
from runners.report import table
from runners.reports.runs import read_run
from runners.search import search
from runners.storage import searches
from runners.storage.checkpoints import Checkpoints
from runners.sweeps import jobs
from tests import support
from tests.runners.searches.in_process import jobs_in_process

pytest.importorskip("optuna")

RATE = "RMSProp.learning_rate"
BINDINGS = (
    *support.TINY_DQN,
    support.COMPILED,
    "import tests.runners.sweeps.stalling",
    "Runner.callbacks = [@stall]",
)
SPACE = f"{RATE}=log(1e-4, 1e-1)", "DQNAgent.gamma=uniform(0.5, 0.9)"
OPTIONS = {"trials": 4, "seeds": 2, "batch_size": 2, "finalists": 1, "fresh_seeds": 3}
TRACED = []


def run(folder, *bindings, space=SPACE, **options):
    search([], [*BINDINGS, *bindings], folder, space=space, processes=1, **OPTIONS | options)
    return searches.read(folder)


@pytest.fixture(scope="module", autouse=True)
def count_programs():
    run_chunk = compiled.run_chunk

    def counting(loop, *arguments):
        TRACED.extend(["training"] * loop.learns)
        return run_chunk(loop, *arguments)

    with jobs_in_process(), pytest.MonkeyPatch.context() as patch:
        patch.setattr(compiled, "run_chunk", counting)
        yield


@pytest.fixture(scope="module", autouse=True)
def compare_agents_once():
    """Each search lowers the programs of its space's ends, and most here have the same space."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(effects, "behaviour", functools.cache(effects.behaviour))
        yield


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("search")
    TRACED.clear()
    assert run(folder).rounds == 3 and TRACED == ["training"]
    return folder


@pytest.fixture
def copied(undisturbed, tmp_path):
    return shutil.copytree(undisturbed, tmp_path / "search")


def weights(folder):
    return load_policy(folder).params["head"]["kernel"]


def test_poor_trials_stop_and_the_best_meets_the_start_on_fresh_seeds(undisturbed):
    record = searches.read(undisturbed)
    finished, stopped = record.having("finished"), record.having("stopped")
    assert len(finished) == len(stopped) == 2
    firsts = [[np.mean(own.results[0].scores) for own in some] for some in (finished, stopped)]
    assert min(firsts[0]) >= max(firsts[1])
    for trial in record.trials:
        runs = [read_run(undisturbed / trial.name / f"seed_{seed}") for seed in (0, 1)]
        assert [[own.score for own in runs]] == trial.results[-1].scores
        assert {len(own.metrics) for own in runs} == {2 if trial in finished else 1}

    best = record.ranked(finished, -1)[0]
    fresh = {own.number: own.scores for own in record.finalists}
    for number, name in ((best.number, best.name), (None, "start")):
        folders = [undisturbed / "fresh" / name / f"seed_{seed}" for seed in (2, 3, 4)]
        assert fresh.pop(number) == [[read_run(own).score for own in folders]]
    assert not fresh and load_policy(folders[0]).agent.gamma == 0.99

    with (undisturbed / "trials.csv").open(newline="") as file:
        rows = list(csv.DictReader(file))
    assert [row[RATE] for row in rows] == [own.values[RATE] for own in record.trials]
    (row,) = (row for row in rows if row["fresh_score"])
    assert int(row["trial"]) == best.number
    assert float(row["fresh_low"]) <= float(row["fresh_score"]) <= float(row["fresh_high"])


def test_a_trial_in_a_kept_program_is_an_ordinary_run(undisturbed, tmp_path):
    record = searches.read(undisturbed)
    support.train(tmp_path / "best", "Runner.seed = 2", files=[undisturbed / "best.gin"])
    fresh = {own.name: undisturbed / "fresh" / own.name / "seed_2" for own in record.finalists}
    best = weights(tmp_path / "best")
    same = [name for name, own in fresh.items() if np.allclose(weights(own), best, 0, 1e-5)]
    assert same == [record.winner.name]
    winner = fresh[record.winner.name]
    assert support.read_log(winner, "episodes") == support.read_log(tmp_path / "best", "episodes")


@pytest.mark.parametrize(
    ("name", "path", "is_read"), [("ppo", "gamma", False), ("dqn", "epsilon_train", True)]
)
def test_trials_share_a_start_unless_it_reads_a_searched_number(name, path, is_read, tmp_path):
    own = f"create_agent.agent_name = {name!r}", "DQNAgent.epsilon_train = 0.1"
    runner = support.build(tmp_path, *BINDINGS, *own)
    assert VmappedRuns([runner.driver], [path]).acting_reads_numbers() == is_read


def test_a_killed_command_resumes_to_the_same_result(undisturbed, tmp_path, monkeypatch):
    flags = [f"--{name}={value}" for name, value in OPTIONS.items()]
    flags += [*support.binding_flags(*BINDINGS), *(f"--space={own}" for own in SPACE)]
    command = [sys.executable, "-m", "runners.search", "--base_dir=search", "--processes=1", *flags]
    monkeypatch.chdir(tmp_path)
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as first:
        # The process of the first round goes on to the second, where a run then stalls.
        assert any("Training trials 2 to 3" in line for line in first.stdout)
        Path("stall").touch()
        while not Path("stalled").exists():
            assert first.poll() is None
            time.sleep(0.05)
        first.kill()
    assert not searches.read(tmp_path / "search").finalists

    assert run(tmp_path / "search") == searches.read(undisturbed)
    for name in ("trials.csv", "best.gin"):
        assert Path("search", name).read_text() == (undisturbed / name).read_text()
    for whole in undisturbed.glob("**/seed_?"):
        ours = "search" / whole.relative_to(undisturbed)
        assert support.read_log(ours) == support.read_log(whole)
        assert np.array_equal(weights(ours), weights(whole))


def test_the_same_command_trains_nothing_and_more_trials_extend_it(copied, capsys):
    def logs():
        return {path: path.stat().st_mtime_ns for path in copied.rglob("metrics.jsonl")}

    before, written = searches.read(copied), logs()
    assert run(copied) == before and logs() == written
    assert "95% interval" in capsys.readouterr().out
    after = run(copied, trials=5)
    assert after.trials[:4] == before.trials and after.trials[4].state == "finished"


@pytest.mark.parametrize(
    ("bindings", "options", "what"),
    [
        ([], {"space": SPACE[:1]}, "--space"),
        ([], {"seeds": 3}, "the seeds"),
        ([], {"min_iterations": 2}, "the rungs"),
        (["DQNAgent.epsilon_train = 0.5"], {}, "DQNAgent.epsilon_train"),
    ],
)
def test_a_search_goes_on_only_as_it_began(undisturbed, bindings, options, what):
    with pytest.raises(InputError, match=f"cannot go on with a change of {what}"):
        run(undisturbed, *bindings, **options)


def test_a_damaged_record_is_named(copied):
    record = copied / "search.json"
    record.write_text(record.read_text().replace('"results"', '"other"'))
    with pytest.raises(InputError, match=r"search\.json is damaged"):
        run(copied)


def test_a_trial_that_diverges_fails_alone(tmp_path):
    record = run(tmp_path, space=[f"{RATE}=[0.01, 1e38]", "DQNAgent.gamma=[0.5, 0.9]"])
    failed = record.having("failed")
    assert [own.values[RATE] for own in failed] == ["1e38"] * 2
    assert all("NaN or infinite" in own.cause for own in failed)
    assert {own.values[RATE] for own in record.finalists} == {"0.01", "0.00025"}


def test_a_search_in_which_all_fail_says_why(tmp_path):
    with pytest.raises(RunError, match=r"All 2 trials so far have failed.*NaN or infinite"):
        run(tmp_path, space=[f"{RATE}=[1e38]", "DQNAgent.gamma=[0.5, 0.9]"])


def test_the_start_wins_if_it_does_best(tmp_path, capsys):
    """An episode of CartPole lasts at least eight steps, unless it is cut."""
    space = ["Runner.max_steps_per_episode=[3]"]
    record = run(tmp_path / "search", space=space, trials=1)
    assert record.finalists[1].scores == [[3] * 3] and min(record.finalists[0].scores[0]) >= 8
    assert "max_steps_per_episode = None" in (tmp_path / "search/best.gin").read_text()
    assert record.winner.values == {"Runner.max_steps_per_episode": "None"}
    assert "start wins" in capsys.readouterr().out


def break_saving(monkeypatch, error, is_broken):
    """`is_broken` takes a run's folder, and the iterations that it has done."""
    save = Checkpoints.save

    def breaking(self, states, header, *more):
        if is_broken(self._folder.resolve().parent, header["progress"]["iteration"]):
            raise error
        return save(self, states, header, *more)

    monkeypatch.setattr(Checkpoints, "save", breaking)


def assert_is_undisturbed(folder, undisturbed):
    for name in ("search.json", "trials.csv", "best.gin"):
        assert (folder / name).read_text() == (undisturbed / name).read_text()
    assert sorted(os.listdir(folder)) == sorted(os.listdir(undisturbed))


def best_trial(folder):
    record = searches.read(folder)
    return record.ranked(record.having("finished"), -1)[0].name


def wrapped(error):
    outer = ValueError("The simulator could not start.")
    outer.__context__ = error
    return outer


FULL_DISK = OSError(errno.ENOSPC, "No space left on device")


@pytest.mark.parametrize(
    ("error", "where", "iteration"),
    [
        (FULL_DISK, "search/{best}", 0),
        (FULL_DISK, "fresh/{best}", 2),
        (MemoryError(), "search/{best}", 2),
        (wrapped(ConnectionResetError()), "search/{best}", 1),
        (RuntimeError("The licence server is down."), "search", 1),
    ],
)
def test_a_failure_of_the_machine_decides_nothing(undisturbed, tmp_path, error, where, iteration):
    folder, where = tmp_path / "search", where.format(best=best_trial(undisturbed))
    with pytest.MonkeyPatch.context() as patch:
        break_saving(patch, error, lambda path, done: where in str(path) and done == iteration)
        with pytest.raises(RunError, match="goes on as if undisturbed") as stop:
            run(folder)
    assert (getattr(error, "strerror", None) or type(error).__name__) in str(stop.value)
    assert not searches.read(folder).having("failed")
    run(folder)
    assert_is_undisturbed(folder, undisturbed)


def test_a_trial_whose_process_is_lost_fails_only_if_it_is_dropped(undisturbed, tmp_path):
    """A pool says this of a killed process, and a cluster likewise of a lost node."""
    folder, run_job = tmp_path / "search", jobs.run_job

    def losing(job, *more):
        is_lost = any(own.name.startswith("trial_002") for own in job.runs)
        return job.failed("Its process was killed.") if is_lost else run_job(job, *more)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(jobs, "run_job", losing)
        with pytest.raises(RunError, match="Its process was killed"):
            run(folder)
        with pytest.raises(InputError, match="--drop_trials=4 names no trial"):
            run(folder, drop_trials=[4])
        dropped = run(shutil.copytree(folder, tmp_path / "copy"), drop_trials=[2])
    assert [own.number for own in dropped.having("failed")] == [2] and dropped.winner
    run(folder)
    assert_is_undisturbed(folder, undisturbed)


@pytest.fixture(scope="module")
def before_the_last_round(undisturbed, tmp_path_factory):
    folder = tmp_path_factory.mktemp("stopped") / "search"
    with pytest.MonkeyPatch.context() as patch, contextlib.suppress(RunError):
        break_saving(patch, FULL_DISK, lambda path, done: done == 2)
        run(folder)
    return folder


@pytest.mark.parametrize(
    ("lost", "refusal"),
    [
        ("", None),
        ("*", None),
        ("checkpoints", "no checkpoint"),
        ("run.json", "not a run's folder"),
        ("checkpoints/replay/*", "may not lie in its settings"),
        ("metrics.jsonl", None),
    ],
)
def test_a_partial_copy_ends_as_the_whole_or_is_refused(
    undisturbed, before_the_last_round, tmp_path, lost, refusal
):
    folder = shutil.copytree(before_the_last_round, tmp_path / "moved")
    damaged = folder / best_trial(undisturbed) / "seed_1"
    for path in list(damaged.glob(lost)) if lost else [damaged.parent]:
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    if refusal:
        with pytest.raises(RunError, match=refusal):
            run(folder)
        shutil.rmtree(damaged)
    run(folder)
    assert_is_undisturbed(folder, undisturbed)


def test_a_copy_whose_runs_are_ahead_of_its_record_ends_as_the_whole(undisturbed, copied):
    record = json.loads((copied / "search.json").read_text())
    (copied / "search.json").write_text(
        json.dumps(record | {"rounds": 0, "trials": [], "finalists": []})
    )
    run(copied)
    assert_is_undisturbed(copied, undisturbed)


def test_a_log_that_has_lost_a_line_is_not_scored(undisturbed, copied):
    log = copied / "fresh/start/seed_2/metrics.jsonl"
    log.write_text(log.read_text().splitlines(keepends=True)[1] * 2)
    with pytest.raises(RunError, match="has lost lines"):
        run(copied)


def test_an_error_that_only_some_settings_meet_is_final(undisturbed, tmp_path, monkeypatch, capsys):
    """Trial 3 fails as a whole. Another fails on one fresh seed, which counts as the worst."""

    def is_broken(path, done):
        is_fresh_seed = path.match("fresh/trial_*/seed_3") and done == 2
        return is_fresh_seed or (path.parent.name == "trial_003" and done == 1)

    break_saving(monkeypatch, ValueError("These values do not go together."), is_broken)
    record = run(tmp_path)
    (failed,) = record.having("failed")
    assert failed.number == 3 and "do not go together" in failed.cause
    assert not (tmp_path / "control").exists()

    (finalist,) = (own for own in record.finalists if own.number is not None)
    logs = [support.read_log(own) for own in tmp_path.glob("fresh/*/seed_*")]
    assert finalist.scores[0][1] == min(line["eval_return"] for log in logs for line in log)
    printed, rows = capsys.readouterr().out, table(tmp_path, "scores")
    assert "2 of 3" in printed and "Evaluation return at step 96" in printed
    assert [(own.name, own.rank, own.estimate) for own in record.finalists] == [
        (row["group"], row["rank"], [row["iqm"], row["low"], row["high"]]) for row in rows
    ]
    assert run(tmp_path) == record


def test_values_that_are_wrong_only_together_fail_their_trial(tmp_path):
    space = ["DQNAgent.update_horizon=[1, 30]", "ReplayBuffer.replay_capacity=[64, 32]"]
    (failed,) = run(tmp_path, space=space, batch_size=4, fresh_seeds=1).having("failed")
    assert list(failed.values.values()) == ["30", "32"] and "replay_capacity" in failed.cause


def test_no_tracker_sees_the_run_that_clears_other_settings(tmp_path, monkeypatch):
    seen = set()
    for event in ("on_iteration", "on_end", "_on_saved"):
        monkeypatch.setattr(MLflow, event, lambda self, run: None)
    monkeypatch.setattr(MLflow, "on_start", lambda self, run: seen.add(run.base_dir.parent.name))

    @gin.configurable
    class PlainHook(Hook):
        def on_start(self, run):
            seen.add(f"of {run.base_dir.parent.name}")

    hooks = "Runner.hooks = [@MLflow(), @PlainHook()]", "MLflow.tracking_uri = 'sqlite://'"
    space = ["DQNAgent.update_horizon=[1, 30]", "ReplayBuffer.replay_capacity=[64, 32]"]
    run(tmp_path, *hooks, space=space, batch_size=4, fresh_seeds=1)
    assert {"start", "of control"} <= seen and "control" not in seen


def test_tasks_on_the_host(tmp_path):
    tasks = ["CartPole-v1", "MountainCar-v0"]
    grid = [f"create_gym_environment.environment_name={tasks}"]
    options = {"trials": 2, "seeds": 1, "finalists": 1, "fresh_seeds": 1, "grid": grid}
    bindings = *support.TINY_DQN, "Runner.max_steps_per_episode = 20"
    search([], bindings, tmp_path, space=[f"{RATE}=[0.01, 0.1]"], **options)
    record = searches.read(tmp_path)
    (stopped,) = record.having("stopped")
    runs = [read_run(own) for own in sorted((tmp_path / stopped.name).glob("*/seed_0"))]
    assert [(own.task, len(own.metrics)) for own in runs] == [(task, 1) for task in tasks]
    assert stopped.results[0].scores == [[own.score] for own in runs]
    assert (tmp_path / "trials.csv").read_text().count("score on ") == 2
    # No run reaches MountainCar's flag, so CartPole decides.
    assert [list(own.on_tasks) for own in record.finalists] == [tasks] * 2
    assert record.finalists[0].scores[0] >= record.finalists[1].scores[0]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"space": ["DQNAgent.gama=uniform(0, 1)"]}, "Did you mean DQNAgent.gamma"),
        ({"space": ["DQNAgent.gamma=uniform(0.5, 2)"]}, "DQNAgent.gamma must be"),
        ({"space": ["DQNAgent.update_horizon=uniform(1, 3)"]}, "DQNAgent.update_horizon must be"),
        ({"space": ["Adam.learning_rate=log(1e-4, 1)"]}, "no run would use it"),
        ({"grid": ["DQNAgent.gamma=[0.5, 1]"]}, "Both --grid and --space"),
        ({"trials": 0}, "--trials must be"),
        ({"trials": 10_000}, "the limit is 10,000"),
    ],
)
def test_mistakes_are_refused_before_anything_is_written(options, message, tmp_path):
    with pytest.raises(InputError, match=message):
        run(tmp_path / "search", **options)
    assert not any(tmp_path.iterdir())
