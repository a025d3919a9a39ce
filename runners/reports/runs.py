"""Reads a run's folder, at any stage of its training."""

import dataclasses
import functools
import json
import math
import statistics
from pathlib import Path
from typing import Any

from agents.errors import InputError
from agents.policy import tensor_file
from runners.experiment.building import descriptions
from runners.reports import settings
from runners.storage.folder import RECORD
from runners.storage.logs import METRICS

_LAST_SCORES = 3


@dataclasses.dataclass(frozen=True, eq=False)
class Run:
    """One seed of one agent on one task. A published baseline has no settings and no seed."""

    name: str
    task: str
    agent: str
    metrics: list[dict[str, Any]]
    bindings: dict[settings.Place, settings.Binding] = dataclasses.field(default_factory=dict)
    seed: int | None = None
    planned_iterations: int = 0

    @functools.cached_property
    def score_key(self) -> str:
        evaluates = any(line.get("eval_return") is not None for line in self.metrics)
        return "eval_return" if evaluates else "train_return"

    @functools.cached_property
    def score(self) -> float | None:
        """The mean of the last three evaluations, or of training returns if there is none."""
        returns = [line.get(self.score_key) for line in self.metrics]
        last = [value for value in returns if value is not None][-_LAST_SCORES:]
        return statistics.fmean(last) if last else None

    @property
    def is_offline(self) -> bool:
        return bool(self.metrics) and not self.env_steps and "updates" in self.metrics[-1]

    @property
    def env_steps(self) -> int:
        return self.metrics[-1]["env_steps"] if self.metrics else 0


def read_run(folder: Path) -> Run:
    path = folder / RECORD
    try:
        record = json.loads(path.read_bytes())
        tensor_file.check_version(path, record["format_version"])
        described = record["settings"]
        return Run(
            name=str(folder),
            task=settings.task_name(described),
            agent=descriptions.agent_name(described["agent"]),
            metrics=_read_metrics(folder / METRICS),
            bindings=settings.flatten(described),
            seed=described["runner"]["fields"]["seed"],
            planned_iterations=described["runner"]["fields"]["num_iterations"],
        )
    except InputError:
        raise
    except OSError as error:
        raise InputError(
            f"Cannot read {error.filename}: {error.strerror}. Give the folder of a run."
        ) from None
    except (ValueError, KeyError, TypeError, AttributeError):
        raise InputError(
            f"{path} is damaged or was not written by Levodopa. Restore it, or move it away."
        ) from None


def finite(value: Any) -> float | None:
    return value if isinstance(value, int | float) and math.isfinite(value) else None


def _read_metrics(path: Path) -> list[dict[str, Any]]:
    lines = path.read_bytes().splitlines() if path.exists() else []
    return [parsed for line in lines if (parsed := _parse(line))]


def _parse(line: bytes) -> dict[str, Any] | None:
    """Returns None for a torn line: the run may be writing it now."""
    try:
        numbers = {key: finite(value) for key, value in json.loads(line).items()}
    except (ValueError, AttributeError):
        return None
    return numbers if numbers.get("env_steps") is not None else None
