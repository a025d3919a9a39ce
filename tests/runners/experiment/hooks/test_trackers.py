"""Wandb runs offline and MLflow on a file, so nothing here opens a connection outside."""

import json
import sys

import pytest

from agents import InputError
from runners.errors import RunError
from runners.experiment.hooks import mlflow as mlflow_hook
from runners.hooks import MLflow, WandB
from runners.sweep import sweep
from tests import support
from tests.runners.experiment import test_metrics
from tests.runners.experiment.hooks import trackers


@pytest.fixture(autouse=True)
def local_only(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(support.ROOT))
    monkeypatch.setenv("WANDB_MODE", "offline")
    for name in ("WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path / "wandb_home"))


@pytest.fixture
def uri(tmp_path):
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


@pytest.mark.parametrize(("hook", "extra"), [(WandB, "wandb"), (MLflow, "mlflow")])
def test_a_missing_extra_is_named(hook, extra, monkeypatch):
    monkeypatch.setitem(sys.modules, extra, None)
    with pytest.raises(InputError, match=f"needs the '{extra}' extra"):
        hook()
