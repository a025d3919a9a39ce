"""Runs that share a vmapped program, in this process."""

import os
import shutil
import signal
import sys
import threading
from pathlib import Path

import gin
import jax
import numpy as np
import pytest

from agents import DQNAgent, InputError, load_policy, register_agent
from agents.agent import AGENTS
from runners.drivers.batches import VmappedRuns
from runners.experiment.evaluation import Evaluation
from runners.sweep import sweep
from runners.sweeps import grid, jobs
from tests import support
from tests.runners.sweeps.planning import Planned

BINDINGS = (*support.TINY_DQN, support.COMPILED, "Runner.num_iterations = 3")
RATES = "RMSProp.learning_rate=[0.01, 0.1]"
# What the callback does at each of its next calls, in the order of the lanes.
ACTS = []


@gin.configurable
def act_out(metrics):
    if ACTS and (act := ACTS.pop(0)):
        act()


def planned(folder, flags=(RATES,), bindings=(), seeds=2):
    return Planned(folder, (*BINDINGS, *bindings), flags, seeds)


def train(folder, flags=(RATES,), bindings=()):
    own = "Runner.callbacks = [@act_out]", *bindings
    (job,) = planned(folder, flags, own).jobs([], workers=1, memory=1e9)
    job.log.parent.mkdir(parents=True, exist_ok=True)
    return jobs.run_job(job), [folder / run.name for run in job.runs]


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    failures, folders = train(tmp_path_factory.mktemp("sweep"))
    assert not failures
    return folders


def test_a_lane_agrees_with_its_run_alone_and_can_be_continued(undisturbed, tmp_path):
    lane = undisturbed[-1]
    assert lane.parts[-2:] == ("RMSProp.learning_rate=0.1", "seed_1")
    runner = support.train(tmp_path / "alone", files=[lane / "config.gin"])
    assert (runner.seed, runner.agent.optimizer.learning_rate) == (1, 0.1)
    assert support.read_log(lane, "episodes") == support.read_log(tmp_path / "alone", "episodes")
    params = [
        load_policy(run).params["head"]["kernel"] for run in (*undisturbed, tmp_path / "alone")
    ]
    close = [np.allclose(own, params[-1], atol=1e-5) for own in params[:-1]]
    assert close == [False, False, False, True]

    shutil.copytree(lane, tmp_path / "longer")
    support.train(tmp_path / "longer", "Runner.num_iterations = 4", files=[lane / "config.gin"])
    assert support.read_log(tmp_path / "longer")[:-1] == support.read_log(lane)


def test_a_failure_and_a_signal_leave_the_results_as_they_were(undisturbed, tmp_path):
    ACTS[:] = [None, lambda: 1 / 0, None, None, None, lambda: signal.raise_signal(signal.SIGTERM)]
    failures, folders = train(tmp_path)
    assert len(failures) == 4 and all("SIGTERM" in cause for cause in failures.values())
    assert [len(support.read_log(folder)) for folder in folders] == [2, 1, 2, 2]
    ACTS[:] = [lambda: 1 / 0]
    failures, _ = train(tmp_path)
    assert failures == {"RMSProp.learning_rate=0.01/seed_1": "ZeroDivisionError: division by zero"}
    assert train(tmp_path)[0] == {}
    for ours, whole in zip(folders, undisturbed, strict=True):
        assert support.read_log(ours) == support.read_log(whole)
        assert support.trees_equal(load_policy(ours).params, load_policy(whole).params)


def test_a_lane_that_exits_or_loses_its_folder_fails_alone(undisturbed, tmp_path):
    lost = tmp_path / "RMSProp.learning_rate=0.1/seed_0"
    ACTS[:] = [lambda: sys.exit(0), None, lambda: shutil.rmtree(lost)]
    failures, folders = train(tmp_path)
    exited, deleted = failures.values()
    assert "called sys.exit(0)" in exited and "was deleted or moved" in deleted
    assert not lost.exists()
    assert support.read_log(folders[3]) == support.read_log(undisturbed[3])


def test_a_batch_evaluates_as_one_and_trains_on_while_it_saves(undisturbed, tmp_path, monkeypatch):
    trained, run = threading.Event(), VmappedRuns.run

    def watched(batch, *arguments):
        endings = run(batch, *arguments)
        if batch.step > 48:
            trained.set()
        return endings

    monkeypatch.setattr(VmappedRuns, "run", watched)
    monkeypatch.setattr(Evaluation, "run", None)
    ACTS[:] = [lambda: trained.wait(30) or 1 / 0]
    failures, folders = train(tmp_path)
    assert not failures
    assert list(map(support.read_log, folders)) == list(map(support.read_log, undisturbed))


def test_a_run_that_leaves_or_joins_a_batch_gets_a_notice(undisturbed, tmp_path, capsys):
    copy = shutil.copytree(undisturbed[0].parents[1], tmp_path / "sweep")
    lane = copy / undisturbed[-1].relative_to(undisturbed[0].parents[1])
    support.train(lane, "Runner.num_iterations = 4", files=[lane / "config.gin"])
    assert "runs_in_vmapped_batch from 4 to 1." in capsys.readouterr().err

    assert train(copy, bindings=["Runner.num_iterations = 5"])[0] == {}
    (log,) = copy.glob("logs/*")
    assert log.read_text().count("resumes with a change of") == 1
    assert "runs_in_vmapped_batch from 1 to 4." in log.read_text()


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="No /dev/full.")
@pytest.mark.parametrize(
    ("spoil", "cause"),
    [(Path.mkdir, "Is a directory"), (lambda log: log.symlink_to("/dev/full"), "No space left")],
)
def test_a_log_that_cannot_be_written_is_named(tmp_path, spoil, cause):
    (job,) = planned(tmp_path, [], seeds=1).jobs([], workers=1, memory=1e9)
    job.log.parent.mkdir()
    spoil(job.log)
    assert jobs.run_job(job)["base/seed_0"].startswith(f"Cannot write to {job.log}: {cause}")


def test_a_lane_that_diverges_fails_alone(undisturbed, tmp_path):
    failures, folders = train(tmp_path, ["RMSProp.learning_rate=[0.01, 1e38]"])
    assert sorted(failures) == [f"RMSProp.learning_rate=1e38/seed_{seed}" for seed in (0, 1)]
    assert all("NaN or infinite" in cause for cause in failures.values())
    assert support.read_log(folders[0]) == support.read_log(undisturbed[0])


def test_earlier_runs_are_checked_against_new_settings(undisturbed, capsys):
    folder, same = undisturbed[0].parents[1], "Runner.callbacks = [@act_out]"
    planned(folder, bindings=[same, "Runner.num_iterations = 4"])
    assert capsys.readouterr().err.count("changes Runner.num_iterations from 3 to 4") == 1
    for binding in "DQNAgent.gamma = 0.5", "MLP.hidden_sizes = (9,)":
        with pytest.raises(InputError, match=f"cannot go on with a change of {binding.split()[0]}"):
            planned(folder, bindings=[same, binding])


def sizes(batches):
    return [len(job.runs) for job in batches]


def test_batches_follow_programs_memory_workers_and_earlier_commands(tmp_path):
    checked = planned(
        tmp_path, ["DQNAgent.update_horizon=[1, 2]", "DQNAgent.gamma=[0.5, 1]"], seeds=4
    )
    size = max(needs.size for needs in checked.needs)
    assert sizes(checked.jobs([], workers=1, memory=1e9)) == [8, 8]
    assert sizes(checked.jobs([], workers=64, memory=1e9)) == [4] * 4
    assert sizes(checked.jobs([], workers=1, memory=8 * size)) == [3, 3, 2] * 2
    stored = [[run.name for run in checked.runs[:3]]]
    assert sizes(checked.jobs(stored, workers=1, memory=1e9)) == [3, 5, 8]
    assert not any(tmp_path.iterdir())


def test_an_agent_that_branches_on_a_number_gets_a_batch_for_each_value(tmp_path):
    @register_agent("branching")
    class Branching(DQNAgent):
        def target(self, state, batch, key):
            return batch.reward if self.gamma == 0 else super().target(state, batch, key)

    del AGENTS["branching"]
    checked = planned(tmp_path, ["DQNAgent.gamma=[0, 1]"], ["create_agent.agent_name = @Branching"])
    assert sizes(checked.jobs([], workers=1, memory=1e9)) == [2, 2]


def test_values_may_be_any_gin_text():
    flags = ["MLP.hidden_sizes = [(8,), (8, 8)]", """a/b.c=[@Adam(), 'x, y', "Pong", -1e-3,]"""]
    points = grid.points(flags, seeds=1)
    assert [point.bindings[1] for point in points[:4]] == [
        f"a/b.c = {value}" for value in ("@Adam()", "'x, y'", '"Pong"', "-1e-3")
    ]
    assert points[4].bindings[0] == "MLP.hidden_sizes = (8,8)"
    names = {point.name for point in points}
    assert names == {point.name for point in grid.points(flags[::-1], 1)} and len(names) == 8
    (escaping,) = grid.points(["a.b=['../../x']"], 1)
    assert "/" not in escaping.name and grid.points(["a.b=['Pong']"], 1)[0].name == "a.b=Pong"


def test_listed_points_are_crossed_with_the_grid(tmp_path, capsys):
    listed = [
        {"DQNAgent.gamma": np.float64(0.5), "DQNAgent.optimizer": "@Adam()"},
        ["DQNAgent.gamma = 0.9"],
    ]
    sweep([], BINDINGS, tmp_path, points=listed, grid=["DQNAgent.tau=[0.1, 1]"], dry_run=True)
    assert [line.partition(": ")[2] for line in capsys.readouterr().out.splitlines()[1:]] == [
        f"DQNAgent.gamma = {start}, DQNAgent.tau = {tau}"
        for start in ("0.5, DQNAgent.optimizer = @Adam()", "0.9")
        for tau in ("0.1", "1")
    ]
    (point,) = grid.points([], 1, [{"a.b": (8,), "a.c": ["x", None]}])
    assert point == grid.points(["a.b=[(8,)]", "a.c=[['x', None]]"], 1)[0]


@pytest.mark.parametrize(
    ("listed", "message"),
    [
        ([], "is empty"),
        ([["a.b"]], "not a name and a value"),
        ([{"a.b": 1}, ["a.b=1"]], "listed twice"),
        ([{"a.c": 1}], "Both the grid and a point set a.c"),
        ([{"Runner.seed": 1}], "Use --seeds"),
    ],
)
def test_mistakes_in_listed_points(listed, message):
    with pytest.raises(InputError, match=message):
        grid.points(["a.c=[1, 2]"], 1, listed)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["DQNAgent.gamma=0.9"], "a list of values"),
        (["DQNAgent.gamma=[]"], "a list of values"),
        (["DQNAgent.gamma=[0.9"], "a list of values"),
        (["DQNAgent.gamma=[0.9, 0.9]"], "twice"),
        (["DQNAgent.update_horizon=[1 3]"], "With DQNAgent.update_horizon = 1 3"),
        (["DQNAgent.gamma=[0.9]", "DQNAgent.gamma=[1]"], "twice"),
        (["Runner.seed=[1, 2]"], "Use --seeds"),
        (["DQNAgent.gama=[0.9]"], "Did you mean DQNAgent.gamma"),
        (["DQNAgent.gamma=[0.9, 9]"], "With DQNAgent.gamma = 9: DQNAgent.gamma must be"),
        ([f"a.x{i}=[1, 2]" for i in range(40)], "the limit is 10,000"),
    ],
)
def test_mistakes(flags, message, tmp_path):
    with pytest.raises(InputError, match=message):
        planned(tmp_path, flags)


def test_a_notice_names_its_points_unless_it_holds_for_all(tmp_path, capsys):
    planned(tmp_path, bindings=["RainbowAgent.vmax = 5"])
    assert capsys.readouterr().err == "Notice: nothing in this run uses RainbowAgent.vmax.\n"
    planned(tmp_path, ["create_agent.agent_name=['dqn', 'rainbow']"], ["RainbowAgent.vmax = 5"])
    assert "vmax. (With create_agent.agent_name = 'dqn'.)\n" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["crossq", "bbf"])
def test_statistics_and_resets_are_vmapped(name, tmp_path):
    owner, task = ("SACAgent", "Pendulum-v1") if name == "crossq" else ("BBFAgent", "CartPole-v1")
    own = [
        f"create_agent.agent_name = {name!r}",
        f"create_gym_environment.environment_name = {task!r}",
    ]
    own += [f"{owner}.min_replay_history = 16", f"{owner}.resets = @ShrinkAndPerturb()"]
    own += ["ShrinkAndPerturb.period = 20", "BBFAgent.projection_size = 4"]
    own += ["Runner.num_iterations = 1", "create_runner.schedule = 'continuous_train'"]
    failures, (first, *_, last) = train(tmp_path / "sweep", [f"{owner}.gamma=[0.5, 0.9]"], own)
    support.train(tmp_path / "alone", files=[last / "config.gin"])
    kept = [
        np.hstack([leaf.ravel() for leaf in jax.tree.leaves(load_policy(run).params["statistics"])])
        for run in (first, last, tmp_path / "alone")
    ]
    assert not failures
    assert [np.allclose(own, kept[-1], atol=1e-3) for own in kept[:2]] == [False, True]
