"""The plain-data part of a run's state: its counters, running means and best score."""

import dataclasses
import math
from collections.abc import Iterable, Mapping
from typing import Any, TypedDict

from agents.errors import InputError
from agents.multi_agent import game
from runners.drivers.endings import EpisodeSums
from runners.environments.curricula import PARAMETER
from runners.environments.spec import Episode

# The most lines that each phase of an iteration adds to episodes.jsonl.
MOST_LISTED_EPISODES = 100_000

_PARTS_OF_TIME = ("environment", "learning", "evaluation", "saving")
_OF_REPORTS = ("return", "seed", "task", "group", "run")

# Each is a sum, a count, and then a 1 once a value was neither 0 nor 1.
Means = dict[str, list[float]]


class Standing(TypedDict):
    """The scores of one phase, 'train' or 'eval'."""

    latest: float
    best: float
    since_best: int


@dataclasses.dataclass
class Progress:
    iteration: int = 0
    iteration_start: int = 0
    updates: int = 0
    wall_seconds: float = 0.0
    training_seconds: float = 0.0
    # Since the last line, by the part of the work.
    seconds: dict[str, float] = dataclasses.field(default_factory=dict)
    training_means: Means = dataclasses.field(default_factory=dict)
    standings: dict[str, Standing] = dataclasses.field(default_factory=dict)
    evaluated_on: dict[str, str] | None = None
    # The `num_iterations` under which a hook stopped the run. Another number lets it go on.
    stopped_under: int | None = None
    # For each number that an episode has given, whether all its values have been 0 or 1.
    is_flag: dict[str, bool] = dataclasses.field(default_factory=dict)

    @property
    def room_for_episodes(self) -> int:
        """How many more of this iteration's training episodes are listed."""
        return max(MOST_LISTED_EPISODES - _count(self.training_means, "length"), 0)

    def summaries(self, evaluated: Iterable[Episode]) -> tuple[dict[str, Any], dict[str, Any]]:
        """Summarises training and evaluation. A flag that was ever set is in both, if only as 0."""
        trained, played = self.training_means, add_episodes({}, evaluated)
        self.is_flag = _flags(played, _flags(trained, self.is_flag))
        return summarise(trained, "train", self.is_flag), summarise(played, "eval", self.is_flag)

    def add_seconds(self, seconds: Mapping[str, float]) -> None:
        for part, own in seconds.items():
            self.seconds[part] = self.seconds.get(part, 0.0) + own

    def timings(self) -> dict[str, float]:
        seconds = {"evaluation": 0.0, "saving": 0.0, **self.seconds}
        return {f"seconds/{part}": seconds[part] for part in _PARTS_OF_TIME if part in seconds}

    def evaluate_on(self, environment: dict[str, str]) -> None:
        """Forgets the evaluations so far if they were of another environment."""
        if environment != self.evaluated_on:
            self.standings.pop("eval", None)
            self.evaluated_on = environment

    def finish_iteration(self, step: int, phase: str, score: float | None) -> bool:
        """Moves on to the next iteration, and returns whether this one scored best."""
        self.iteration, self.iteration_start = self.iteration + 1, step
        self.training_seconds, self.seconds, self.training_means = 0.0, {}, {}
        if score is None:
            return False
        old = self.standings.get(phase)
        if old is None or score > old["best"]:
            self.standings[phase] = Standing(latest=score, best=score, since_best=0)
            return True
        old["latest"], old["since_best"] = score, old["since_best"] + 1
        return False


def add_episodes(means: Means, episodes: Iterable[Episode]) -> Means:
    for episode in episodes:
        for name, value in _numbers(episode).items():
            _add(means, name, value, 1, is_flag=value in (0, 1))
    return means


def add_sums(means: Means, rows: Iterable[EpisodeSums]) -> None:
    for sums in rows:
        for name, (total, count) in _numbers(sums).items():
            _add(means, name, total, int(count), is_flag=0 <= total <= count and total % 1 == 0)


def _numbers(episode: Episode | EpisodeSums) -> dict[str, Any]:
    info = {"info/length" if name == "length" else name: v for name, v in episode.info.items()}
    return {**info, "return": episode.total_reward, "length": episode.length}


def _add(means: Means, name: str, value: float, number: int, is_flag: bool) -> None:
    total, count, *is_amount = means.get(name, (0.0, 0))
    if number and math.isfinite(total + value):
        means[name] = [total + value, count + number, *(is_amount if is_flag else [1])]


def _count(means: Means, name: str) -> int:
    return int(means[name][1]) if name in means else 0


def _flags(means: Means, known: Mapping[str, bool]) -> dict[str, bool]:
    found = {name: known.get(name, True) and len(own) == 2 for name, own in means.items()}
    return {**known, **found}


def summarise(means: Means, phase: str, known: Mapping[str, bool] | None = None) -> dict[str, Any]:
    """Returns the means of a phase's returns, lengths and `info` numbers, and its episodes.

    An episode that leaves a flag unset counts as 0. Any other number is averaged over the episodes
    that give it, and their count comes with it if that is not all.
    """
    line: dict[str, Any] = {"return": None, "length": None}
    flags = _flags(means, known or {})
    for name, is_flag in sorted(flags.items()):
        # A player's numbers come only from the episodes in which the agent has that seat.
        of_player = game.keyed("return", name.rpartition("/")[2])
        episodes = _count(means, of_player if "/" in name and of_player in flags else "length")
        total, count, *_ = means.get(name, (0.0, 0))
        if is_flag and name != "return" and not name.startswith(PARAMETER):
            count = episodes
        if count:
            line[name] = total / count
        if 0 < count < episodes and name != "return":
            line[f"{name}/episodes"] = int(count)
    line["episodes"] = _count(means, "return")
    return {f"{phase}_{name}": value for name, value in line.items()}


def check_metric_names(names: Iterable[str]) -> None:
    built_in = {"iteration", "env_steps", "updates", "steps_per_second", "wall_seconds"}
    built_in |= {*summarise({}, "train"), *summarise({}, "eval")}
    built_in |= {f"seconds/{part}" for part in _PARTS_OF_TIME}
    for name in names:
        if name in built_in:
            raise InputError(
                f"The metric {name!r} has the name of one that every run logs. Rename it."
            )
        if name in _OF_REPORTS:
            raise InputError(f"The metric {name!r} has the name of a report's column. Rename it.")
