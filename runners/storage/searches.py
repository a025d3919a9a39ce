"""search.json, which marks a search's folder and holds all that the search knows."""

import contextlib
import dataclasses
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np
import scipy.stats

from agents.errors import InputError
from runners.gin_config import frozen
from runners.storage import folder

RECORD = "search.json"
FRESH = "fresh"  # The folder of the runs on fresh seeds.
START = "start"  # The name of the settings that the search began from.
_KIND = "levodopa search"
_OPTIONAL = {"scored_by", "basis"}

Scores = list[list[float]]  # By task, and then by seed.
# A running trial is in the present round. A waiting one is yet to be compared with others.
State = Literal["running", "waiting", "stopped", "finished", "failed"]


@dataclasses.dataclass
class Result:
    """Where a trial stood at one rung. `steps` are those of all its runs, from their start."""

    round: int
    steps: int
    scores: Scores
    training_returns: Scores


@dataclasses.dataclass
class Trial:
    """`values` are gin text, by name. It has a result for each rung that it has reached."""

    number: int
    values: dict[str, str]
    state: State = "running"
    results: list[Result] = dataclasses.field(default_factory=list)
    cause: str = ""

    @property
    def name(self) -> str:
        return _name(self.number)


@dataclasses.dataclass
class Finalist:
    """A trial on fresh seeds, or with no number the starting settings.

    Attributes:
        scores: With the worst for each run that failed. Empty if all of a task's runs did.
        cause: Of its first failure.
        values: As a trial's. The start's are what it has for each name of the space.
        rank: Such as '2' or '=1'. This and the rest are as a report has them.
        runs: Such as '6' or '5 of 6'.
        estimate: The IQM and its interval's ends.
        on_tasks: The IQM on each task, if there are several.
    """

    number: int | None
    scores: Scores
    cause: str = ""
    values: dict[str, str] = dataclasses.field(default_factory=dict)
    rank: str = ""
    runs: str = ""
    estimate: list[Any] = dataclasses.field(default_factory=list)
    on_tasks: dict[str, str] = dataclasses.field(default_factory=dict)

    @property
    def name(self) -> str:
        return _name(self.number)


def _name(number: int | None) -> str:
    return START if number is None else f"trial_{number:03d}"


@dataclasses.dataclass
class Search:
    """The first five fields are fixed when the search starts.

    Attributes:
        space: The text of each setting's range or list, by name.
        tasks: The label of each point of the grid.
        seeds: Those that every trial trains on.
        rungs: The numbers of iterations at which trials are compared. The last is a whole run.
        runs_in_batch: The places of each vmapped program, which decide how its runs round.
        rounds: How many are done. In a round, a batch of trials trains to its next rung.
        finalists: Best first. It is empty until the search has ended.
        scored_by: The metric of the scores.
        basis: What the finalists' scores are, in words.
    """

    space: dict[str, str]
    tasks: list[str]
    seeds: list[int]
    rungs: list[int]
    runs_in_batch: int
    rounds: int = 0
    trials: list[Trial] = dataclasses.field(default_factory=list)
    fresh_seeds: list[int] = dataclasses.field(default_factory=list)
    finalists: list[Finalist] = dataclasses.field(default_factory=list)
    scored_by: str = "return"
    basis: str = ""

    @property
    def winner(self) -> Finalist | None:
        return next((own for own in self.finalists if own.scores), None)

    def having(self, state: State) -> list[Trial]:
        return [trial for trial in self.trials if trial.state == state]

    def scale(self) -> "TaskScale":
        every = [result.scores for trial in self.trials for result in trial.results]
        if len(self.tasks) == 1 or not every:
            return TaskScale(np.zeros(len(self.tasks)), np.ones(len(self.tasks)))
        lowest, width = np.min(every, (0, 2)), np.ptp(every, (0, 2))
        return TaskScale(lowest, np.where(width > 0, width, 1))

    def ranked(self, trials: Sequence[Trial], rung: int) -> list[Trial]:
        """Best first. Of equal scores, the one that earned more while it learnt is better."""
        scale = self.scale()

        def merit(trial: Trial) -> tuple[float, float]:
            result = trial.results[rung]
            return scale.score(result.scores), scale.score(result.training_returns)

        return sorted(trials, key=merit, reverse=True)


@dataclasses.dataclass(frozen=True)
class TaskScale:
    """Makes several tasks comparable: on each, the worst run so far is 0 and the best is 1."""

    lowest: Any
    width: Any

    def normalised(self, scores: Scores) -> Scores:
        return ((np.array(scores) - self.lowest[:, None]) / self.width[:, None]).tolist()

    def score(self, scores: Scores) -> float:
        """Returns the interquartile mean over seeds and tasks."""
        return interquartile_mean(np.ravel(self.normalised(scores)))


def interquartile_mean(scores: Any) -> float:
    return float(scipy.stats.trim_mean(np.sort(scores), 0.25))


def read(base_dir: Path) -> Search | None:
    """Returns None if a new search may start there."""
    names = {field.name for field in dataclasses.fields(Search)}
    if (record := folder.read_marker(base_dir, RECORD, _KIND, names - _OPTIONAL)) is None:
        return None
    try:
        search = Search(**{name: record[name] for name in names & record.keys()})
        search.trials = [
            Trial(**{**own, "results": [Result(**result) for result in own["results"]]})
            for own in record["trials"]
        ]
        search.finalists = [Finalist(**own) for own in record["finalists"]]
        for own in search.finalists:
            own.values = own.values or values_of(base_dir, search, own)
    except (KeyError, TypeError, IndexError):
        raise InputError(f"{base_dir / RECORD} is damaged. Restore it, or move it away.") from None
    return search


def values_of(base_dir: Path, search: Search, finalist: Finalist) -> dict[str, str]:
    if finalist.number is not None:
        return search.trials[finalist.number].values
    found = _starting_values(base_dir, search)
    return {name: found.get(name, "not set") for name in search.space}


def _starting_values(base_dir: Path, search: Search) -> dict[str, str]:
    """Reads them from the runs on fresh seeds, whose configs hold the defaults too.

    A config may spell a setting otherwise than the space, as when a subclass inherits it. Then it
    is the parameter of that name which has a finalist's value in the finalist's config.
    """
    start, found = _fresh_config(base_dir, START), {}
    trials = [search.trials[own.number] for own in search.finalists if own.number is not None]
    for trial in trials:
        config = _fresh_config(base_dir, trial.name)
        for name, text in trial.values.items():
            parameter = f".{name.rpartition('.')[2]}"
            alike = [key for key in config if key.endswith(parameter) and key in start]
            alike = [key for key in alike if frozen.parse(config[key]) == frozen.parse(text)]
            if name not in config and alike:
                key = max(alike, key=lambda key: start[key] != config[key])
                found[name] = start[key]
    return found | start


def _fresh_config(base_dir: Path, name: str) -> dict[str, str]:
    for file in sorted((base_dir / FRESH / name).rglob(folder.CONFIG)):
        with contextlib.suppress(OSError, ValueError, SyntaxError):
            texts = frozen.read_file(file.read_text("utf-8")).texts
            return {**texts, **frozen.with_macros_inlined(texts)}
    return {}


def write(claim: folder.Claim, search: Search) -> None:
    record = folder.marked(_KIND, **dataclasses.asdict(search))
    claim.write_text(RECORD, json.dumps(record) + "\n")
    claim.marker = RECORD
