"""A run as a report sees it: its log, its settings, and how it ended."""

import dataclasses
import functools
import math
import statistics
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from runners.reports.statistics import Floats
from runners.run_spec import settings

Lines = NDArray[np.intp]  # Positions in a log.
EVALUATION, TRAINING = "eval_return", "train_return"
LAST_VALUES = 3  # How many make a score.
DIVERGED, FAILED, AT_TARGET, STOPPED = "diverged", "failed", "reached target", "stopped early"
MISSING, REPEAT, TRIAL = "missing", "repeated seed", "search trial"
UNRECORDED = "unrecorded arguments of"  # Sets apart the task of an old run, by its folder.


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

    def has(self, key: str) -> bool:
        return not np.isnan(self.column(key)).all()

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

    `bindings` can change what is learnt, and `incidental` are its other settings.

    Attributes:
        task: Its `task_name` or its environment's name, until `with_labels` adds `task_arguments`.
        as_bound: The `bindings`, before those that have no effect are given their defaults.
        game: The Atari game, if it is one.
        changes: Of its method, on resuming.
        paths: Of the files that it learnt from, by their checksums.
        evaluated_since: The step up to which its evaluations were of another task.
        trains_on_task: Whether its training returns are of the environment that scores it.
        code: A checksum of each of the user's modules that trained it.
        ending: DIVERGED, FAILED, AT_TARGET or STOPPED, if it ended before its last iteration.
        left_out: MISSING, REPEAT or TRIAL, if it is to have no score.
        label: That of its sweep's point or its search's trial, which is then its group.
    """

    name: str
    task: str
    agent: str
    log: LogColumns
    bindings: dict[settings.Place, settings.Setting] = dataclasses.field(default_factory=dict)
    as_bound: frozenset[tuple[settings.Place, settings.Setting]] = frozenset()
    incidental: Sequence[settings.Setting] = ()
    seed: int | None = None
    planned_iterations: int = 0
    task_arguments: Mapping[str, str] | None = None
    game: str | None = None
    changes: tuple[str, ...] = ()
    paths: Mapping[str, str] = dataclasses.field(default_factory=dict)
    evaluated_since: int = 0
    trains_on_task: bool = True
    code: Mapping[str, str] = dataclasses.field(default_factory=dict)
    ending: str | None = None
    left_out: str | None = None
    label: str | None = None

    def missing_sibling(self, name: str, **fields: Any) -> "LoggedRun":
        """Returns a stand-in for a run of its group that cannot be read."""
        blank: dict[str, Any] = {
            "log": LogColumns.of([]),
            "seed": None,
            "ending": None,
            "left_out": MISSING,
        }
        return dataclasses.replace(self, name=name, **(blank | fields))

    @property
    def metrics(self) -> list[dict[str, Any]]:
        """The log's lines, which are built anew each time."""
        return self.log.lines()

    @property
    def score_key(self) -> str:
        return EVALUATION if self.log.has(EVALUATION) else TRAINING

    @property
    def score(self) -> float | None:
        """Its score on its own, at its end. Among other runs, `Scoring` says at which step."""
        values = self.values(self.score_key)[self.last_lines(self.score_key)]
        return statistics.fmean(values) if values.size and self.ending != DIVERGED else None

    def values(self, key: str) -> Floats:
        """Returns a column, less the evaluations that were of another task."""
        if self.evaluated_since and key.startswith("eval_"):
            return np.where(self.steps > self.evaluated_since, self.log.column(key), np.nan)
        return self.log.column(key)

    def last_lines(self, key: str, up_to: float = math.inf, since: float = math.inf) -> Lines:
        """Returns the lines of the last three values up to a step, and of any others since one.

        A run that reached its target has only that value, since earlier policies were worse.
        """
        lines = np.flatnonzero((self.steps <= up_to) & ~np.isnan(self.values(key)))
        if self.ending == AT_TARGET and up_to >= self.steps[-1]:
            return lines[-1:]
        return lines[-max(LAST_VALUES, int(np.sum(self.steps[lines] >= since))) :]

    @property
    def is_published(self) -> bool:
        return self.task_arguments is None

    @property
    def has_stopped_early(self) -> bool:
        return self.ending in (AT_TARGET, STOPPED)

    @property
    def is_unfinished(self) -> bool:
        return self.ending in (None, FAILED) and self.log.length < self.planned_iterations

    @property
    def is_offline(self) -> bool:
        return "updates" in self.log.columns and not self.env_steps

    @property
    def env_steps(self) -> int:
        return int(self.log.columns["env_steps"][-1]) if self.log.length else 0

    @functools.cached_property
    def steps(self) -> Floats:
        """Each line's environment steps or, since an offline run takes none, its updates."""
        return np.nan_to_num(self.log.column("updates" if self.is_offline else "env_steps"))


def finite(value: Any) -> float | None:
    return value if isinstance(value, int | float) and math.isfinite(value) else None
