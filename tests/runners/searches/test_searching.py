"""Whole searches, on tiny runs."""

import csv
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

from agents import InputError, load_policy
from runners.drivers import compiled
from runners.drivers.batches import VmappedRuns
from runners.errors import RunError
from runners.reports.runs import read_run
from runners.search import search
from runners.storage import searches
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
    support.train(tmp_path / "best", files=[undisturbed / "best.gin"])
    same = [
        np.allclose(weights(undisturbed / own.name / "seed_0"), weights(tmp_path / "best"), 0, 1e-5)
        for own in record.trials
    ]
    assert same == [own is record.winner for own in record.trials]
    winner = undisturbed / record.winner.name / "seed_0"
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
    variables = {**os.environ, "PYTHONPATH": str(support.ROOT)}
    monkeypatch.chdir(tmp_path)
    with subprocess.Popen(command, env=variables, stdout=subprocess.PIPE, text=True) as first:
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
    assert record.winner.values[RATE] == "0.01"


def test_a_search_in_which_all_fail_says_why(tmp_path):
    with pytest.raises(RunError, match=r"All 2 trials so far have failed.*NaN or infinite"):
        run(tmp_path, space=[f"{RATE}=[1e38]", "DQNAgent.gamma=[0.5, 0.9]"])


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
