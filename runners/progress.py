"""The plain-data part of a run's state: its counters, running means and best score."""

import dataclasses
import math
from collections.abc import Iterable
from typing import Any

from runners.environments.records import Episode

Means = dict[str, list[float]]  # Each is a sum and a count.


@dataclasses.dataclass
class Progress:
    iteration: int = 0
    iteration_start: int = 0
    updates: int = 0
    wall_seconds: float = 0.0
    training_seconds: float = 0.0
    training_means: Means = dataclasses.field(default_factory=dict)
    score: float | None = None
    best_score: float | None = None
    is_evaluated: bool = False
    iterations_since_best: int = 0

    def finish_iteration(self, step: int, score: float | None, is_evaluated: bool) -> bool:
        """Moves on to the next iteration, and returns whether this one scored best."""
        self.iteration, self.iteration_start = self.iteration + 1, step
        self.training_seconds, self.training_means = 0.0, {}
        if is_evaluated != self.is_evaluated:
            self.best_score, self.is_evaluated = None, is_evaluated
        if score is None:
            return False
        is_best = self.best_score is None or score > self.best_score
        self.score, self.best_score = score, score if is_best else self.best_score
        self.iterations_since_best = 0 if is_best else self.iterations_since_best + 1
        return is_best


def add_episodes(means: Means, episodes: Iterable[Episode]) -> Means:
    for episode in episodes:
        for name, value in {**episode.info, "return": episode.total_reward}.items():
            if math.isfinite(value):
                total, count = means.get(name, (0.0, 0))
                means[name] = [total + value, count + 1]
    return means


def summarise(means: Means, phase: str) -> dict[str, Any]:
    """Returns the phase's return, its number of episodes, and the means of its `info` numbers."""
    averages = {f"{phase}_{name}": total / count for name, (total, count) in sorted(means.items())}
    episodes = int(means.get("return", (0, 0))[1])
    return {f"{phase}_return": None, **averages, f"{phase}_episodes": episodes}
