"""Sends runs to MLflow."""

import contextlib
import dataclasses
import os
import re
import uuid
from pathlib import Path
from typing import Any

import gin
import numpy as np

from runners.experiment.hooks.live_run import Outcome
from runners.experiment.hooks.tracker import Connection, Tracker
from runners.experiment.run import Run
from runners.storage.logs import position
from runners.support import extras

_ID_TAG = "levodopa_id"
_STATUS = {"finished": "FINISHED", "stopped": "KILLED", "failed": "FAILED"}
_PERCENTILES = (5, 50, 95)


@gin.configurable
@dataclasses.dataclass(eq=False, kw_only=True)
class MLflow(Tracker):
    """Sends the settings, each line of metrics.jsonl and any films to MLflow.

    Attributes:
        tracking_uri: Such as 'sqlite:///mlflow.db'. By default, MLflow's own choice.
    """

    tracking_uri: str | None = None
    experiment_name: str = "levodopa"

    def _library(self) -> Any:
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
        # By default, a server that is down would hold up training for minutes.
        os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "1")
        os.environ.setdefault("MLFLOW_HTTP_REQUEST_TIMEOUT", "20")
        return extras.require("mlflow", "mlflow", "The MLflow hook")

    def connect(self, run: Run, run_id: str, name: str) -> Connection:
        mlflow = self._library()
        client = mlflow.MlflowClient(self.tracking_uri)
        experiment = self._experiment_id(mlflow, client)
        found = client.search_runs([experiment], f"tags.{_ID_TAG} = '{uuid.UUID(run_id).hex}'")
        own = found[0] if found else client.create_run(experiment, None, {_ID_TAG: run_id}, name)
        client.update_run(own.info.run_id, "RUNNING")
        settings = {_key(key): str(value) for key, value in run.settings.items()}
        # MLflow refuses to change a parameter, so a later value is a tag.
        first = own.data.params
        params = [mlflow.entities.Param(k, v) for k, v in settings.items() if k not in first]
        tags = [
            mlflow.entities.RunTag(f"now.{key}", value)
            for key, value in settings.items()
            if first.get(key, value) != value or f"now.{key}" in own.data.tags
        ]
        client.log_batch(own.info.run_id, params=params, tags=tags)
        return _MLflowRun(mlflow, client, own)

    def _experiment_id(self, mlflow: Any, client: Any) -> str:
        if client.get_experiment_by_name(self.experiment_name) is None:
            # Another process of the same sweep may be creating it too.
            with contextlib.suppress(mlflow.exceptions.MlflowException):
                return str(client.create_experiment(self.experiment_name))
        return str(client.get_experiment_by_name(self.experiment_name).experiment_id)


class _MLflowRun(Connection):
    def __init__(self, mlflow: Any, client: Any, run: Any) -> None:
        self._metric, self._client, self._run = mlflow.entities.Metric, client, run.info
        self.next_iteration = int(run.data.metrics.get("iteration", -1)) + 1

    def send(self, line: dict[str, Any], films: list[Path]) -> None:
        for film in films:
            self._client.log_artifact(self._run.run_id, str(film), "videos")
        numbers: dict[str, float] = {}
        for name, value in line.items():
            numbers |= _percentiles(name, value) if isinstance(value, dict) else {name: value}
        # It marks the line as whole, so it goes last.
        numbers["iteration"] = numbers.pop("iteration")
        # A row that is sent twice with the same time is stored once.
        when = self._run.start_time + int(1000 * line["wall_seconds"])
        metrics = [self._metric(_key(k), v, when, position(line)) for k, v in numbers.items()]
        self._client.log_batch(self._run.run_id, metrics=metrics)

    def close(self, outcome: Outcome) -> None:
        self._client.set_terminated(self._run.run_id, _STATUS[outcome])


def _key(name: str) -> str:
    """MLflow takes few characters, and no name that reads as another path."""
    parts = re.sub(r"[^\w\-. /]", "_", name)[:240].split("/")
    return "/".join(part.lstrip(".") or "_" for part in parts)


def _percentiles(name: str, histogram: dict[str, list[float]]) -> dict[str, float]:
    """MLflow has no histograms."""
    shares = 100 * np.cumsum([0, *histogram["counts"]]) / sum(histogram["counts"])
    return {f"{name}/p{p}": float(np.interp(p, shares, histogram["edges"])) for p in _PERCENTILES}
