"""Wandb runs offline or against a socket of the test's own, and MLflow on a file."""

import contextlib
import json
import shutil
import socket
import sys
import threading
import time

import pytest

from agents import InputError
from runners.errors import RunError
from runners.experiment.hooks import mlflow as mlflow_hook
from runners.hooks import Hook, MLflow, WandB
from runners.sweep import sweep
from runners.sweeps.jobs import run_job
from tests import support
from tests.runners.experiment import test_metrics
from tests.runners.experiment.hooks import trackers
from tests.runners.sweeps.planning import Planned


@pytest.fixture(autouse=True)
def local_only(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("WANDB_MODE", "offline")
    for name in ("WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path / "wandb_home"))


@pytest.fixture
def uri(tmp_path, empty_store):
    shutil.copy(empty_store, tmp_path)
    return f"sqlite:///{tmp_path}/mlflow.db"


def lines_of(folder):
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


def test_a_killed_sweep_leaves_whole_runs_in_both(tmp_path, uri):
    bindings = [
        *(*support.TINY_DQN, support.COMPILED, "Runner.num_iterations = 4"),
        f"import {trackers.__name__}",
        "Runner.hooks = [@WandB(), @MLflow(), @KillOnce()]",
        f"MLflow.tracking_uri = {uri!r}",
    ]
    with pytest.raises(RunError, match="killed"):
        sweep([], bindings, tmp_path / "sweep", seeds=4, processes=1)
    sweep([], bindings, tmp_path / "sweep", seeds=4, processes=1)

    client = trackers.mlflow_client(uri)
    runs = sorted(trackers.in_mlflow(client), key=lambda run: run.data.params["seed"])
    folders = sorted(tmp_path.glob("sweep/*/seed_*"))
    assert len(folders) == 4
    for seed, (folder, run) in enumerate(zip(folders, runs, strict=True)):
        expected = [(line["env_steps"], line["wall_seconds"]) for line in lines_of(folder)]
        settings, rows = trackers.in_wandb(folder)
        assert len(expected) == 4 and (settings["seed"], settings["gamma"]) == (seed, 0.99)
        assert [(row["env_steps"], row["wall_seconds"]) for row in rows] == expected
        history = client.get_metric_history(run.info.run_id, "wall_seconds")
        assert sorted((own.step, own.value) for own in history) == expected
        assert (run.info.status, run.data.params["seed"]) == ("FINISHED", str(seed))


def test_histograms_films_and_a_changed_setting_arrive(tmp_path, uri, capsys):
    bindings = [
        *test_metrics.reporting("spread [odd]", "histogram"),
        "Runner.hooks = [@WandB(), @MLflow(), @Video()]",
        f"MLflow.tracking_uri = {uri!r}",
    ]
    for iterations in (1, 2):
        support.train(tmp_path / "run", *bindings, f"Runner.num_iterations = {iterations}")
    assert "failed" not in capsys.readouterr().err

    _, rows = trackers.in_wandb(tmp_path / "run")
    assert len(rows) == 2 and all("video" in str(row) and "histogram" in str(row) for row in rows)
    (run,) = trackers.in_mlflow(client := trackers.mlflow_client(uri))
    assert run.data.metrics["spread _odd_/p50"] == pytest.approx(2, rel=0.1)
    assert (run.data.params["num_iterations"], run.data.tags["now.num_iterations"]) == ("1", "2")
    assert len(client.list_artifacts(run.info.run_id, "videos")) == 2


def test_an_outage_gives_a_notice_and_is_made_up_for(tmp_path, uri, monkeypatch, capsys):
    bindings = *support.TINY_DQN, "Runner.hooks = [@MLflow()]", f"MLflow.tracking_uri = {uri!r}"
    with monkeypatch.context() as patch:
        patch.setattr(mlflow_hook._MLflowRun, "send", lambda *_: 1 / 0)
        support.train(tmp_path / "run", *bindings)
    assert "MLflow failed with ZeroDivisionError" in capsys.readouterr().err
    assert len(lines_of(tmp_path / "run")) == 2

    support.train(tmp_path / "run", *bindings)
    (run,) = trackers.in_mlflow(client := trackers.mlflow_client(uri))
    assert [own.step for own in client.get_metric_history(run.info.run_id, "updates")] == [48, 96]


def steps_in_mlflow(uri, name="updates"):
    (run,) = trackers.in_mlflow(client := trackers.mlflow_client(uri))
    return sorted(own.step for own in client.get_metric_history(run.info.run_id, name))


def with_mlflow(uri, *others):
    hooks = f"Runner.hooks = [{', '.join(['@MLflow()', *others])}]"
    return *support.TINY_DQN, hooks, f"MLflow.tracking_uri = {uri!r}"


def refusing(reason, code="INVALID_PARAMETER_VALUE"):
    from mlflow.exceptions import MlflowException
    from mlflow.protos import databricks_pb2

    def refuse(*_, **__):
        raise MlflowException(reason, getattr(databricks_pb2, code))

    return refuse


@pytest.fixture(scope="module")
def empty_store(tmp_path_factory):
    """MLflow takes seconds to make one."""
    folder = tmp_path_factory.mktemp("store")
    with contextlib.chdir(folder):
        trackers.mlflow_client(f"sqlite:///{folder}/mlflow.db")
    return folder / "mlflow.db"


@pytest.fixture
def client_class(uri):
    return type(trackers.mlflow_client(uri))


def test_a_film_that_mlflow_cannot_store_costs_no_line(tmp_path, uri, client_class, capsys):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(client_class, "log_artifact", refusing("The bucket is full"))
        support.train(tmp_path / "run", *with_mlflow(uri, "@Video()"))
    (run,) = trackers.in_mlflow(client := trackers.mlflow_client(uri))
    assert steps_in_mlflow(uri) == [48, 96] and run.info.status == "FINISHED"
    assert "the film step_48.mp4: MlflowException: The bucket is full" in capsys.readouterr().err

    support.train(tmp_path / "run", *with_mlflow(uri, "@Video()"))
    assert len(client.list_artifacts(run.info.run_id, "videos")) == 2


def test_a_refused_metric_or_setting_costs_no_line(
    tmp_path, uri, client_class, monkeypatch, capsys
):
    log_batch = client_class.log_batch

    def choosy(client, run_id, metrics=(), params=(), tags=()):
        if params or any(own.key == "loss" for own in metrics):
            refusing("Not that one")()
        return log_batch(client, run_id, metrics, params, tags)

    monkeypatch.setattr(client_class, "log_batch", choosy)
    support.train(tmp_path / "run", *with_mlflow(uri))

    assert steps_in_mlflow(uri) == steps_in_mlflow(uri, "iteration") == [48, 96]
    told = capsys.readouterr().err
    assert told.count("the metric 'loss': ") == told.count("the settings: ") == 1


def test_a_refused_experiment_gets_the_servers_reason(
    tmp_path, uri, client_class, monkeypatch, capsys
):
    monkeypatch.setattr(client_class, "create_experiment", refusing("A name must be a path"))
    support.train(tmp_path / "run", *with_mlflow(uri))
    assert "A name must be a path" in capsys.readouterr().err


def test_a_moved_folder_keeps_its_tracker_run_and_a_copy_gets_its_own(tmp_path, uri):
    support.train(tmp_path / "first", *with_mlflow(uri))
    (tmp_path / "first").rename(tmp_path / "moved")
    support.train(tmp_path / "moved", *with_mlflow(uri), "Runner.num_iterations = 3")
    shutil.copytree(tmp_path / "moved", tmp_path / "copy")
    support.train(tmp_path / "copy", *with_mlflow(uri), "Runner.num_iterations = 4")

    runs = trackers.in_mlflow(trackers.mlflow_client(uri))
    assert {run.info.run_name: run.data.metrics["iteration"] for run in runs} == {
        "first": 2,
        "copy": 3,
    }


@pytest.mark.parametrize("tracker", [WandB, MLflow])
def test_training_goes_on_while_a_tracker_hangs(tmp_path, monkeypatch, tracker):
    has_trained, waits = threading.Event(), []

    def connect(*_):
        waits.append(has_trained.wait(20))
        raise ConnectionError

    class Last(Hook):
        def on_iteration(self, run):
            if len(run.metrics) == 2:
                has_trained.set()

    monkeypatch.setattr(tracker, "connect", connect)
    support.build(tmp_path / "run", *support.TINY_DQN, hooks=[tracker(), Last()]).run_experiment()
    assert waits and all(waits)


def test_a_batch_waits_once_for_a_tracker_that_hangs(tmp_path, uri, monkeypatch, capsys):
    is_over, waited, on_end = threading.Event(), [], MLflow.on_end

    def timed_end(self, run):
        began = time.monotonic()
        on_end(self, run)
        waited.append(time.monotonic() - began)

    monkeypatch.setattr(MLflow, "connect", lambda *_: is_over.wait(60) and 1 / 0)
    monkeypatch.setattr(MLflow, "on_end", timed_end)
    bindings = *with_mlflow(uri), support.COMPILED, "MLflow.seconds_at_end = 1"
    (job,) = Planned(tmp_path / "sweep", bindings, seeds=4).jobs([], workers=1, memory=1e9)
    job.log.parent.mkdir(parents=True)
    try:
        assert run_job(job) == {}
    finally:
        is_over.set()
    assert 1 <= waited[0] < 10 and sum(waited[1:]) < 1
    assert job.log.read_text().count("took more than MLflow.seconds_at_end = 1") == 4


def test_a_repeated_sweep_sends_what_an_outage_kept_back(tmp_path, uri, empty_store):
    (tmp_path / "mlflow.db").write_text("This is no database.")
    sweep([], [*with_mlflow(uri), "MLflow.seconds_at_end = 0.1"], tmp_path / "sweep")
    shutil.copy(empty_store, tmp_path)

    sweep([], with_mlflow(uri), tmp_path / "sweep")

    assert steps_in_mlflow(uri) == [48, 96]


def test_the_process_ends_though_wandbs_server_never_answers(tmp_path):
    bindings = *support.TINY_DQN, "Runner.hooks = [@WandB()]", "WandB.seconds_at_end = 2"
    with socket.create_server(("127.0.0.1", 0)) as server:
        began = time.monotonic()
        result = support.run_python(
            *("-m", "runners.train", "--base_dir=run", *support.binding_flags(*bindings)),
            cwd=tmp_path,
            WANDB_MODE="online",
            WANDB_BASE_URL=f"http://127.0.0.1:{server.getsockname()[1]}",
            WANDB_API_KEY="0" * 40,
            HOME=str(tmp_path),
        )
        server.settimeout(0)
        server.accept()[0].close()  # It has been tried.
    assert result.returncode == 0 and "when the same command runs again" in result.stderr
    assert len(lines_of(tmp_path / "run")) == 2 and time.monotonic() - began < 80


@pytest.mark.parametrize(("hook", "extra"), [(WandB, "wandb"), (MLflow, "mlflow")])
def test_a_missing_extra_is_named(hook, extra, monkeypatch):
    monkeypatch.setitem(sys.modules, extra, None)
    with pytest.raises(InputError, match=f"needs the '{extra}' extra"):
        hook()
