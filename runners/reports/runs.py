"""Reads a run's folder, at any stage of its training."""

import dataclasses
import functools
import json
import math
import statistics
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from agents.errors import InputError
from agents.policy import tensor_file
from runners.reports import atari
from runners.reports.statistics import Floats
from runners.run_spec import settings, tasks
from runners.storage import records
from runners.storage.folder import RECORD
from runners.storage.logs import METRICS, read_lines

_LAST_SCORES = 3


class LogColumns(NamedTuple):
    """A log by columns, which take a tenth of its lines' memory. NaN stands for no value."""

    columns: dict[str, Floats]
    counts: frozenset[str]  # The keys whose values are integers.

    @classmethod
    def of(cls, lines: Sequence[dict[str, Any]]) -> "LogColumns":
        columns, counts = {}, set()
        for key in dict.fromkeys(key for line in lines for key in line):
            values = [line.get(key) for line in lines]
            kinds = set(map(type, values)) - {type(None)}
            if not kinds <= {int, float}:
                values = list(map(finite, values))
            column = np.array(values, float)
            columns[key] = np.where(np.isfinite(column), column, np.nan)
            if kinds == {int}:
                counts.add(key)
        return cls(columns, frozenset(counts))

    def column(self, key: str) -> Floats:
        return self.columns[key] if key in self.columns else np.full(self.length, np.nan)

    @property
    def length(self) -> int:
        return len(self.columns.get("env_steps", ()))

    def lines(self) -> list[dict[str, Any]]:
        def plain(key: str, value: float) -> float | None:
            return None if math.isnan(value) else int(value) if key in self.counts else value

        rows = zip(*(column.tolist() for column in self.columns.values()), strict=True)
        return [{k: plain(k, v) for k, v in zip(self.columns, row, strict=True)} for row in rows]


@dataclasses.dataclass(frozen=True, eq=False)
class LoggedRun:
    """One seed of one agent on one task. A published baseline has no settings and no seed.

    `bindings` can change what is learnt, and `incidental` are its other settings. `scored_by` names
    a metric to score in place of the return.

    Attributes:
        task: Its `task_name` or its environment's name, until `with_labels` adds `task_arguments`.
        game: The Atari game, if it is one.
        changes: Of its method, on resuming.
        paths: Of the files that it learnt from, by their checksums.
        evaluated_since: The step up to which its evaluations were of another task.
        code: A checksum of each of the user's modules that trained it.
    """

    name: str
    task: str
    agent: str
    log: LogColumns
    bindings: dict[settings.Place, settings.Setting] = dataclasses.field(default_factory=dict)
    incidental: Sequence[settings.Setting] = ()
    seed: int | None = None
    planned_iterations: int = 0
    scored_by: str | None = None
    task_arguments: Mapping[str, str] | None = None
    game: str | None = None
    changes: tuple[str, ...] = ()
    paths: Mapping[str, str] = dataclasses.field(default_factory=dict)
    evaluated_since: int = 0
    code: Mapping[str, str] = dataclasses.field(default_factory=dict)

    @property
    def metrics(self) -> list[dict[str, Any]]:
        """The log's lines, which are built anew each time."""
        return self.log.lines()

    @functools.cached_property
    def score_key(self) -> str:
        evaluates = not np.isnan(self.log.column("eval_return")).all()
        return self.scored_by or ("eval_return" if evaluates else "train_return")

    @functools.cached_property
    def score(self) -> float | None:
        """The mean of the last three evaluations, or of training returns if there is none."""
        last = self.log.column(self.score_key)[self._scored_lines[-_LAST_SCORES:]]
        return statistics.fmean(last) if last.size else None

    @property
    def scored_at(self) -> int:
        """The step of the last value that the score holds."""
        return int(self.steps[self._scored_lines[-1]]) if self._scored_lines.size else 0

    @property
    def has_stale_score(self) -> bool:
        """Whether the scored metric stopped having values while the run went on."""
        if not (lines := self._scored_lines).size:
            return False
        # An iteration in which no training episode ends has no return, and that is no fault.
        is_of_training = self.score_key.startswith("train_")
        usual = max(_LAST_SCORES, *np.diff(lines, prepend=-1)) if is_of_training else 0
        return bool(self.log.length - 1 - lines[-1] > usual)

    @property
    def status(self) -> str:
        if self.score is None:
            return "no score"
        if self.has_stale_score:
            return "stale score"
        return "incomplete" if self.log.length < self.planned_iterations else "complete"

    @property
    def is_offline(self) -> bool:
        return "updates" in self.log.columns and not self.env_steps

    @property
    def env_steps(self) -> int:
        return int(self.log.columns["env_steps"][-1]) if self.log.length else 0

    @property
    def steps(self) -> Floats:
        """Each line's environment steps or, since an offline run takes none, its updates."""
        return np.nan_to_num(self.log.column("updates" if self.is_offline else "env_steps"))

    @property
    def _scored_lines(self) -> Any:
        is_of_task = self.steps > self.evaluated_since if self.evaluated_since else True
        is_of_task |= not self.score_key.startswith("eval_")
        return np.flatnonzero(is_of_task & ~np.isnan(self.log.column(self.score_key)))


def read_run(folder: Path) -> LoggedRun:
    path = folder / RECORD
    try:
        data = json.loads(path.read_bytes())
        tensor_file.check_version(path, data["format_version"])
        spec = (record := records.parse(data, folder)).spec
        name, arguments = tasks.environment_name(spec), tasks.arguments(spec)
        game = atari.game_name(name) if tasks.ATARI_GAME in tasks.chosen_by(spec) else None
        if spec.factory_arguments is None:
            arguments["unrecorded arguments of"] = repr(str(folder))
        own_name = spec.runner["task_name"]
        return LoggedRun(
            name=str(folder),
            task=own_name or game or name,
            agent=settings.agent_name(spec.agent),
            log=_read_log(folder / METRICS),
            bindings=settings.of_method(spec),
            incidental=settings.incidental(spec),
            seed=spec.runner["seed"],
            planned_iterations=spec.runner["num_iterations"],
            task_arguments={} if own_name else arguments,
            game=game,
            changes=tuple(record.changes_of_method),
            paths=dict(settings.contents(spec).values()),
            evaluated_since=record.evaluated_since,
            code=record.modules,
        )
    except InputError:
        raise
    except OSError as error:
        raise InputError(
            f"Cannot read {error.filename}: {error.strerror}. Give the folder of a run."
        ) from None
    except (ValueError, KeyError, TypeError, AttributeError, OverflowError, SyntaxError):
        raise InputError(
            f"{path} is damaged or was not written by Levodopa. Restore it, or move it away."
        ) from None


def finite(value: Any) -> float | None:
    return value if isinstance(value, int | float) and math.isfinite(value) else None


def _read_log(path: Path) -> LogColumns:
    records = (line for line in read_lines(path) if isinstance(line, dict))
    return LogColumns.of([line for line in records if finite(line.get("env_steps")) is not None])
