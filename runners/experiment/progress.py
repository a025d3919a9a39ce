"""The plain-data part of a run's state: its counters, running means and best score."""

import dataclasses
import math
from collections.abc import Iterable
from typing import Any, TypedDict

from agents.errors import InputError
from runners.drivers.endings import EpisodeSums
from runners.environments.spec import Episode

# The most lines that each phase of an iteration adds to episodes.jsonl.
MOST_LISTED_EPISODES = 100_000

_OF_REPORTS = ("return", "seed", "task", "group", "run")

Means = dict[str, list[float]]  # Each is a sum and a count.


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
    training_means: Means = dataclasses.field(default_factory=dict)
    standings: dict[str, Standing] = dataclasses.field(default_factory=dict)
    evaluated_on: dict[str, str] | None = None
    # The `num_iterations` under which a hook stopped the run. Another number lets it go on.
    stopped_under: int | None = None

    @property
    def room_for_episodes(self) -> int:
        """How many more of this iteration's training episodes are listed."""
        _, ended = self.training_means.get("length", (0, 0))
        return max(MOST_LISTED_EPISODES - int(ended), 0)

    def evaluate_on(self, environment: dict[str, str]) -> None:
        """Forgets the evaluations so far if they were of another environment."""
        if environment != self.evaluated_on:
            self.standings.pop("eval", None)
            self.evaluated_on = environment

    def finish_iteration(self, step: int, phase: str, score: float | None) -> bool:
        """Moves on to the next iteration, and returns whether this one scored best."""
        self.iteration, self.iteration_start = self.iteration + 1, step
        self.training_seconds, self.training_means = 0.0, {}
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
            _add(means, name, value, 1)
    return means


def add_sums(means: Means, rows: Iterable[EpisodeSums]) -> None:
    for sums in rows:
        for name, (total, count) in _numbers(sums).items():
            _add(means, name, total, int(count))


def _numbers(episode: Episode | EpisodeSums) -> dict[str, Any]:
    info = {"info/length" if name == "length" else name: v for name, v in episode.info.items()}
    return {**info, "return": episode.total_reward, "length": episode.length}


def _add(means: Means, name: str, value: float, number: int) -> None:
    total, count = means.get(name, (0.0, 0))
    if number and math.isfinite(total + value):
        means[name] = [total + value, count + number]


def summarise(means: Means, phase: str) -> dict[str, Any]:
    """Returns the means of a phase's returns, lengths and `info` numbers, and its episodes."""
    averages = {f"{phase}_{name}": total / count for name, (total, count) in sorted(means.items())}
    _, episodes = means.get("return", (0, 0))
    unknown = {f"{phase}_return": None, f"{phase}_length": None}
    return {**unknown, **averages, f"{phase}_episodes": int(episodes)}


def check_metric_names(names: Iterable[str]) -> None:
    built_in = {"iteration", "env_steps", "updates", "steps_per_second", "wall_seconds"}
    built_in |= {*summarise({}, "train"), *summarise({}, "eval")}
    for name in names:
        if name in built_in:
            raise InputError(
                f"The metric {name!r} has the name of one that every run logs. Rename it."
            )
        if name in _OF_REPORTS:
            raise InputError(f"The metric {name!r} has the name of a report's column. Rename it.")
