"""Sends runs to MLflow."""

import dataclasses
import functools
import os
import re
import uuid
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import gin
import numpy as np

from runners.experiment.hooks.live_run import Outcome
from runners.experiment.hooks.tracker import Connection, Films, Line, Tracker
from runners.experiment.run import Run
from runners.storage.logs import position
from runners.support import extras

_ID_TAG, _FILMS = "levodopa_id", "videos"
_STATUS = {"finished": "FINISHED", "stopped": "KILLED", "failed": "FAILED"}
_PERCENTILES = (5, 50, 95)


@gin.configurable
@dataclasses.dataclass(eq=False, kw_only=True)
class MLflow(Tracker):
    """Sends the settings, each line of metrics.jsonl and any films to MLflow.

    Attributes:
        tracking_uri: Such as 'sqlite:///mlflow.db'. By default, MLflow's own choice.
        seconds_at_end: The longest that a run's end waits for MLflow to take what it lacks.
    """

    tracking_uri: str | None = None
    experiment_name: str = "levodopa"

    def _library(self) -> Any:
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
        # By default, a server that is down would hold up each call for minutes.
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
        send_settings = functools.partial(client.log_batch, own.info.run_id, (), params, tags)
        return _MLflowRun(mlflow, client, own, send_settings)

    def _experiment_id(self, mlflow: Any, client: Any) -> str:
        if (found := client.get_experiment_by_name(self.experiment_name)) is None:
            try:
                return str(client.create_experiment(self.experiment_name))
            except mlflow.exceptions.MlflowException:
                # Another process of the same sweep may have created it meanwhile.
                if (found := client.get_experiment_by_name(self.experiment_name)) is None:
                    raise
        return str(found.experiment_id)


class _MLflowRun(Connection):
    """The settings and each film follow the lines. Those that fail get another try at the end."""

    def __init__(
        self, mlflow: Any, client: Any, run: Any, send_settings: Callable[[], Any]
    ) -> None:
        super().__init__(int(run.data.metrics.get("iteration", -1)) + 1)
        self._mlflow, self._client, self._run = mlflow, client, run.info
        self._parts: dict[str, Callable[[], Any]] = {}
        self._send_settings = send_settings

    def send(self, lines: Sequence[Line], films: Films) -> None:
        if lines:
            self._log([metric for line in lines for metric in self._metrics(line)])
            self.next_iteration = lines[-1]["iteration"] + 1
        parts = {"the settings": self._send_settings}
        for film in (film for own in films.values() for film in own):
            parts[f"the film {film.name}"] = functools.partial(self._send_film, film)
        new = [name for name in parts if name not in self._parts]
        self._parts = parts
        self._send_parts(new)

    def close(self, outcome: Outcome) -> None:
        self._client.set_terminated(self._run.run_id, _STATUS[outcome])
        self._send_parts([name for name in self._parts if name in self.left_out])

    def _metrics(self, line: Line) -> list[Any]:
        numbers: dict[str, float] = {}
        for name, value in line.items():
            numbers |= _percentiles(name, value) if isinstance(value, dict) else {name: value}
        # It marks the line as whole, so it goes last.
        numbers["iteration"] = numbers.pop("iteration")
        # A row that is sent twice with the same time is stored once.
        when, metric = (
            self._run.start_time + int(1000 * line["wall_seconds"]),
            self._mlflow.entities.Metric,
        )
        return [metric(_key(name), value, when, position(line)) for name, value in numbers.items()]

    def _log(self, metrics: list[Any]) -> None:
        """One metric that the server refuses fails its whole request, so that is then halved."""
        try:
            self._client.log_batch(self._run.run_id, metrics=metrics)
        except self._mlflow.exceptions.MlflowException as error:
            names = list(dict.fromkeys(metric.key for metric in metrics))
            if error.error_code != "INVALID_PARAMETER_VALUE" or names == ["iteration"]:
                raise
            if len(names) == 1:
                self.left_out[f"the metric {names[0]!r}"] = error
                return
            names.sort(key=lambda name: name == "iteration")
            for half in set(names[: len(names) // 2]), set(names[len(names) // 2 :]):
                self._log([metric for metric in metrics if metric.key in half])

    def _send_parts(self, names: Sequence[str]) -> None:
        for name in names:
            with self._optional(name):
                self._parts[name]()

    def _send_film(self, film: Path) -> None:
        if f"{_FILMS}/{film.name}" not in self._stored_films:
            self._client.log_artifact(self._run.run_id, str(film), _FILMS)

    @functools.cached_property
    def _stored_films(self) -> set[str]:
        return {own.path for own in self._client.list_artifacts(self._run.run_id, _FILMS)}


def _key(name: str) -> str:
    """MLflow takes few characters, and no name that reads as another path."""
    parts = re.sub(r"[^\w\-. /]", "_", name)[:240].split("/")
    return "/".join(part.lstrip(".") or "_" for part in parts)


def _percentiles(name: str, histogram: dict[str, list[float]]) -> dict[str, float]:
    """MLflow has no histograms."""
    shares = 100 * np.cumsum([0, *histogram["counts"]]) / sum(histogram["counts"])
    return {f"{name}/p{p}": float(np.interp(p, shares, histogram["edges"])) for p in _PERCENTILES}
