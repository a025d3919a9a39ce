"""Carries out a checked search: its rounds, and then its best trials on fresh seeds.

Each decision is stored before it is acted on, and follows from the record alone. So a search
that is killed repeats its last round, whose runs resume from their checkpoints.
"""

import dataclasses
from collections.abc import Collection
from typing import NamedTuple

from runners.reports import finalists
from runners.searches import checking, choosing, outputs
from runners.searches.spaces import Space
from runners.searches.training import Training
from runners.storage import folder, searches
from runners.storage.searches import FRESH, START, Finalist, Search
from runners.support.errors import RunError

# When this many trials have failed and none has scored, the mistake is not in their values.
_MOST_FAILURES_AT_FIRST = 10


class Budget(NamedTuple):
    """What a later command may change."""

    trials: int
    batch_size: int
    finalists: int
    fresh_seeds: int


@dataclasses.dataclass
class Searching:
    space: Space
    budget: Budget
    training: Training

    @property
    def search(self) -> Search:
        return self.training.search

    @property
    def claim(self) -> folder.Claim:
        return self.training.claim

    def run(self, dropped: Collection[int]) -> None:
        for trial in self.search.trials:
            if trial.number in dropped and trial.state != "failed":
                trial.state, trial.cause = "failed", "It was given to --drop_trials."
                self.search.finalists = []
        self._save()
        while self.search.having("running") or self._choose_round():
            self._save()
            self._train_round()
        self._save()
        self._confirm()

    def _choose_round(self) -> bool:
        search, budget = self.search, self.budget
        count = min(budget.trials - len(search.trials), budget.batch_size)
        if not choosing.promote(search, budget.batch_size, budget.finalists, count > 0):
            if count <= 0:
                return False
            search.trials += choosing.ask(search, self.space, count)
        search.finalists = []
        return True

    def _train_round(self) -> None:
        search, trials = self.search, self.search.having("running")
        iterations = search.rungs[len(trials[0].results)]
        print(outputs.describe_round(search, trials, iterations), flush=True)
        values = {trial.name: trial.values for trial in trials}
        outcomes = self.training.train(values, search.seeds, iterations)
        for trial in trials:
            if isinstance(outcome := outcomes[trial.name], str):
                trial.state, trial.cause = "failed", outcome
                print(f"{trial.name} has failed: {outcome}", flush=True)
            else:
                trial.results.append(outcome)
                trial.state = "finished" if iterations == search.rungs[-1] else "waiting"
        search.rounds += 1
        is_many = len(search.trials) >= min(_MOST_FAILURES_AT_FIRST, self.budget.trials)
        if is_many and not any(trial.results for trial in search.trials):
            raise RunError(
                f"All {len(search.trials)} trials so far have failed. The same command tries the "
                f"last of them again. {trials[0].name}: {trials[0].cause}"
            )

    def _confirm(self) -> None:
        """The best of many scores is partly luck, which seeds that played no part do not share."""
        search, budget = self.search, self.budget
        best = search.ranked(search.having("finished"), rung=-1)[: budget.finalists]
        if not best:
            raise RunError(
                f"No trial has finished. {self.claim.folder / outputs.TRIALS} has the causes. Add "
                "--trials, or search narrower ranges in a new --base_dir."
            )
        first = search.seeds[-1] + 1
        search.fresh_seeds = list(range(first, first + budget.fresh_seeds))
        print(outputs.describe_confirmation(search, best), flush=True)
        values = {**{trial.name: trial.values for trial in best}, START: {}}
        fresh = {f"{FRESH}/{name}": own for name, own in values.items()}
        outcomes = self.training.train(fresh, search.fresh_seeds, search.rungs[-1])
        search.finalists = [
            Finalist(number, [], outcome if isinstance(outcome, str) else "")
            for number, outcome in zip(
                [*(trial.number for trial in best), None], outcomes.values(), strict=True
            )
        ]
        for own in search.finalists:
            own.values = searches.values_of(self.claim.folder, search, own)
        study = finalists.judge(self.claim.folder, search)
        self._save()
        outputs.print_finalists(search, study)
        if (winner := search.winner) is None:
            raise RunError("Every finalist failed on fresh seeds. Raise --finalists or --trials.")
        point = checking.points(self.training.tasks, f"{FRESH}/{winner.name}", values[winner.name])[
            0
        ]
        config = self.training.planner.check(point, traces=False).spec.as_gin()
        self.claim.write_text(outputs.BEST, outputs.best_config(search, winner, config))
        print(f"{finalists.verdict(search)} {self.claim.folder / outputs.BEST} trains it.")

    def _save(self) -> None:
        searches.write(self.claim, self.search)
        self.claim.write_text(outputs.TRIALS, outputs.trials_csv(self.search))
