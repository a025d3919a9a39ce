"""Scores the runs of one task: by one kind of return, at one step, and with their failures."""

import collections
import dataclasses
import functools
import math
import re
import statistics
from collections.abc import Iterable, Mapping, Sequence
from typing import Literal, NamedTuple

import numpy as np

from runners.reports.logged_run import (
    DIVERGED,
    EVALUATION,
    FAILED,
    LAST_VALUES,
    REPEAT,
    TRAINING,
    TRIAL,
    Lines,
    LoggedRun,
)
from runners.reports.statistics import Floats

RETURN = "return"  # Whichever of eval_return and train_return scores the task.
NO_SCORE, JUST_BEGUN, TOO_SHORT = "no score", "just begun", "no value at that step"
Step = int | Literal["end"] | None  # None stands for the last step that all have reached.

# An unfinished run with less than this share of the others' steps does not hold them back.
_SHARE_OF_A_BEGINNING = 0.1
# Agents round an iteration up to whole rollouts, so their logs do not meet exactly.
_STEP_TOLERANCE = 0.05
_NAMES = {EVALUATION: "Evaluation return", TRAINING: "Training return"}


class Count(NamedTuple):
    """Of the runs that there should be, those with a score of their own."""

    scored: int
    total: int

    def __str__(self) -> str:
        return f"{self.scored} of {self.total}" if self.is_short else str(self.total)

    @property
    def is_short(self) -> bool:
        return self.scored < self.total


class Basis(NamedTuple):
    """Scores are means of the `key`'s values from step `first` to step `last`."""

    key: str
    unit: str
    step: int | None  # None if each run is scored at its own end.
    first: int
    last: int

    @property
    def name(self) -> str:
        return name_of(self.key)

    def __str__(self) -> str:
        window = f"from {self.unit} {self.first:,} to {self.last:,}"
        if not self.step:
            return f"{self.name} at each run's own end, from its last values, which lie {window}."
        if self.first == self.last == self.step:
            return f"{self.name} at {self.unit} {self.step:,}, from one value of each run."
        return f"{self.name} at {self.unit} {self.step:,}, averaged {window}."


def name_of(key: str) -> str:
    return _NAMES.get(key, key)


def direction(key: str) -> int:
    """Returns 1 if more is better, -1 if less is, and 0 if the name does not say."""
    if re.search("loss|error", key):
        return -1
    return 1 if re.search("return|score|success", key) else 0


@dataclasses.dataclass(frozen=True)
class Scoring:
    """`runs` are all those on the task, by their groups' labels."""

    task: str
    runs: Mapping[str, Sequence[LoggedRun]]
    metric: str = RETURN
    asked_step: Step = None

    @functools.cached_property
    def key(self) -> str:
        """Every run has training returns, so they decide if some run has no evaluation."""
        if self.metric != RETURN:
            return self.metric
        logged = [run for run in self._all if run.log.has(run.score_key)]
        runs = [run for run in logged if not run.left_out and run.ending != DIVERGED] or logged
        if all(run.score_key == EVALUATION for run in runs):
            return EVALUATION
        can_train = (run.trains_on_task for run in runs if run.score_key == EVALUATION)
        return TRAINING if all(can_train) else EVALUATION

    @property
    def game(self) -> str | None:
        return self._all[0].game

    @functools.cached_property
    def scores(self) -> dict[str, list[float]]:
        """By the label of each group that has any. They include the worst for each divergence."""
        found = {
            label: [score for run in runs if (score := self.score(run)) is not None]
            for label, runs in self.runs.items()
        }
        return {label: own for label, own in found.items() if own}

    def divergences(self, label: str) -> list[bool]:
        """Says of each of a group's `scores` whether it stands for a divergence."""
        return [self.has_diverged(run) for run in self.runs[label] if self.score(run) is not None]

    def score(self, run: LoggedRun) -> float | None:
        if self.has_diverged(run):
            return self.worst(self.key)
        lines = self._lines.get(run)
        return None if lines is None else statistics.fmean(run.values(self.key)[lines])

    def scored_steps(self, run: LoggedRun) -> list[int]:
        """Returns those of the values that make its score."""
        return [int(step) for step in run.steps[self._lines[run]]] if run in self._lines else []

    def count(self, label: str) -> Count:
        runs = [run for run in self.runs.get(label, ()) if run.left_out not in (REPEAT, TRIAL)]
        return Count(sum(run in self._lines for run in runs), len(runs))

    def status(self, run: LoggedRun) -> str:
        return (
            self._why_unscored(run)
            or run.ending
            or ("incomplete" if run.is_unfinished else "complete")
        )

    def shortfall(self, label: str) -> collections.Counter[str]:
        """Counts a group's runs that have no score of their own, by their status."""
        return collections.Counter(filter(None, map(self._why_unscored, self.runs[label])))

    def has_diverged(self, run: LoggedRun) -> bool:
        if run.ending != DIVERGED or run.left_out:
            return False
        return not isinstance(self.asked_step, int) or self._reach(run) < self.asked_step

    def worst(self, key: str) -> float | None:
        """The worst value of the runs that count, which is most often that of no skill."""
        if key not in self._worst:
            runs = [run for run in self._all if not run.left_out] or self._all
            values = np.concatenate([run.values(key) for run in runs]) * direction(key)
            is_known = direction(key) and not np.isnan(values).all()
            self._worst[key] = float(np.nanmin(values)) * direction(key) if is_known else None
        return self._worst[key]

    @functools.cached_property
    def basis(self) -> Basis | None:
        """Is None if no run has a score of its own."""
        running = [run for run in self._lines if not self._has_stopped_before(run)]
        if not (used := [run.steps[self._lines[run]] for run in running or self._lines]):
            return None
        unit = "update" if any(run.is_offline for run in self._lines) else "step"
        step = int(self._step) if math.isfinite(self._step) else None
        steps = np.concatenate(used)
        return Basis(self.key, unit, step, int(steps.min()), int(steps.max()))

    def holding_back(self) -> LoggedRun | None:
        """Returns the shortest run, if it keeps the step from the others' ends."""
        if self.asked_step is not None or not self._pacing:
            return None
        furthest = max(map(self._reach, self._pacing))
        is_short = self._step < (1 - _STEP_TOLERANCE) * furthest
        return min(self._pacing, key=self._reach) if is_short else None

    @functools.cached_property
    def _all(self) -> list[LoggedRun]:
        return [run for runs in self.runs.values() for run in runs]

    @functools.cached_property
    def _worst(self) -> dict[str, float | None]:
        return {}

    def _why_unscored(self, run: LoggedRun) -> str | None:
        if run in self._lines:
            return None
        if run.left_out or self.has_diverged(run):
            return run.left_out or DIVERGED
        if not self._reach(run):
            return run.ending or NO_SCORE
        return run.ending or (JUST_BEGUN if run in self._just_begun else TOO_SHORT)

    def _logged_steps(self, run: LoggedRun) -> Floats:
        """An iteration in which no training episode ends has no return, but has been reached."""
        has_value = ~np.isnan(run.values(self.key))
        if self.key.startswith("train_"):
            return run.steps[np.logical_or.accumulate(has_value)]
        return run.steps[has_value]

    def _reach(self, run: LoggedRun) -> float:
        return float(self._logged_steps(run).max(initial=0))

    @functools.cached_property
    def _candidates(self) -> list[LoggedRun]:
        return [r for r in self._all if not (r.left_out or self.has_diverged(r)) and self._reach(r)]

    @functools.cached_property
    def _just_begun(self) -> set[LoggedRun]:
        """Our runs are not measured against published ones, which are most often far longer."""
        found = set[LoggedRun]()
        for is_published in (False, True) if self.asked_step is None else ():
            runs = [run for run in self._candidates if run.is_published == is_published]
            ends = [self._reach(r) for r in runs if not (r.is_unfinished or r.has_stopped_early)]
            others = min(ends) if ends else max(map(self._reach, runs), default=0)
            short = (run for run in runs if self._reach(run) < _SHARE_OF_A_BEGINNING * others)
            found.update(run for run in short if run.is_unfinished)
        return found

    @functools.cached_property
    def _pacing(self) -> list[LoggedRun]:
        """The runs that must have reached the step. One that stopped early is at its end.

        One that failed will get no further, and must not cost the others their later scores.
        """
        runs = [r for r in self._candidates if not (r.has_stopped_early or r in self._just_begun)]
        others_go_on = any(run.ending != FAILED and not run.is_published for run in runs)
        return [run for run in runs if not (others_go_on and run.ending == FAILED)]

    @functools.cached_property
    def _step(self) -> float:
        if self.asked_step is not None:
            return math.inf if self.asked_step == "end" else self.asked_step
        return min(map(self._reach, self._pacing), default=math.inf)

    def _has_stopped_before(self, run: LoggedRun) -> bool:
        return run.has_stopped_early and self._reach(run) < self._step

    @functools.cached_property
    def _lines(self) -> dict[LoggedRun, Lines]:
        """Those of each run's score. All span the window of the run that logs least often."""
        step, windows = self._step, {}
        runs = [run for run in self._candidates if run not in self._just_begun]
        if math.isinf(step):
            return {run: run.last_lines(self.key) for run in runs}
        for run in runs:
            steps = self._logged_steps(run)
            nearest = steps[np.abs(steps - step).argmin()]
            is_near = abs(nearest - step) <= _STEP_TOLERANCE * step
            if is_near or steps[0] <= step <= steps[-1]:
                windows[run] = steps[steps <= (nearest if is_near else step)][-LAST_VALUES:]
        since = min((own[0] for own in windows.values()), default=step)
        found = {run: run.last_lines(self.key, own[-1], since) for run, own in windows.items()}
        return found | {r: r.last_lines(self.key) for r in runs if self._has_stopped_before(r)}


def total(counts: Iterable[Count]) -> Count:
    return Count(*map(sum, zip(*counts, strict=True)))
