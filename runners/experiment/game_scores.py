"""What a game's return says of its learners.

It is the mean over the players that learn. If they only take from one another, it says nothing.
"""

import statistics
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from agents.agent import Agent
from agents.multi_agent import game
from runners.environments.spec import Episode

# A sum of float32 rewards is constant up to this share of the players' own returns.
_ROUNDING = 1e-5


class GameScores:
    """It changes nothing in the run of a single agent.

    Attributes:
        extremes: The lowest and the highest return so far in episodes that the team played alone:
            of the mean over the players, and then of each player. A checkpoint holds them.
    """

    def __init__(self, agent: Agent) -> None:
        self._keys = [game.keyed("return", name) for name in agent.player_names]
        learners = (name for name in agent.player_names if name not in agent.frozen_players)
        self._learners = [game.keyed("return", name) for name in learners]
        self.extremes: list[list[float]] = []

    def take_in(self, episodes: Sequence[Episode]) -> None:
        if not self._keys:
            return
        own = [[e.info[key] for key in self._keys] for e in episodes if self._is_self_play(e)]
        if rows := [*self.extremes, *([statistics.fmean(row), *row] for row in own)]:
            self.extremes = [np.min(rows, 0).tolist(), np.max(rows, 0).tolist()]

    def of_episode(self, episode: Episode) -> float:
        own = self._of_learners(episode.info) if self._learners != self._keys else None
        return episode.total_reward if own is None else own

    def corrections(self, line: Mapping[str, Any], evaluated: Sequence[Episode]) -> dict[str, Any]:
        """Returns the entries of an iteration's line for which the team's mean will not do."""
        phases = [phase for phase in ("train", "eval") if line[f"{phase}_episodes"]]
        if self._learners != self._keys:
            return {f"{phase}_return": self._of_learners(line, f"{phase}_") for phase in phases}
        if not self._is_constant_sum():
            return {}
        has_opponent = not all(map(self._is_self_play, evaluated))
        return {"train_return": None} | ({} if has_opponent else {"eval_return": None})

    def _is_self_play(self, episode: Episode) -> bool:
        """Against random players, an episode has the return of one seat alone."""
        return all(key in episode.info for key in self._keys)

    def _of_learners(self, numbers: Mapping[str, Any], prefix: str = "") -> float | None:
        own = [numbers[prefix + key] for key in self._learners if prefix + key in numbers]
        return statistics.fmean(own) if own else None

    def _is_constant_sum(self) -> bool:
        """Either the players' returns vary and their mean does not, or they cancel."""
        if not self.extremes:
            return False
        spread, size = np.ptp(self.extremes, 0), np.abs(self.extremes).max(0)
        return any(own[0] < _ROUNDING * own[1:].max() for own in (spread, size))
