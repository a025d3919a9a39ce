"""Carries out a checked search: its rounds, and then its best trials on fresh seeds.

Each decision is stored before it is acted on, and follows from the record alone. So a search
that is killed repeats its last round, whose runs resume from their checkpoints.
"""

import dataclasses
import statistics
from collections.abc import Mapping
from typing import NamedTuple

from agents.errors import InputError
from runners.reports.runs import read_run
from runners.searches import checking, choosing, outputs
from runners.searches.checking import Values
from runners.searches.spaces import Space
from runners.storage import folder, logs, searches
from runners.storage.searches import FRESH, START, Finalist, Result, Search, Trial
from runners.support.errors import RunError
from runners.sweeps import sweeping
from runners.sweeps.grid import Point
from runners.sweeps.jobs import LOGS, Failures, PlannedRun
from runners.sweeps.places import Place
from runners.sweeps.planner import Planner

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
    search: Search
    space: Space
    tasks: list[Point]
    budget: Budget
    planner: Planner
    place: Place
    jobs_at_a_time: int
    claim: folder.Claim

    def run(self) -> None:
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
        outcomes = self._train({own.name: own.values for own in trials}, search.seeds, iterations)
        for trial in trials:
            if isinstance(outcome := outcomes[trial.name], str):
                trial.state, trial.cause = "failed", outcome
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
        numbers = {f"{FRESH}/{own.name}": own.number for own in best}
        values = {name: search.trials[number].values for name, number in numbers.items()}
        values[f"{FRESH}/{START}"] = {}
        finalists = [
            Finalist(numbers.get(name), [], own)
            if isinstance(own, str)
            else Finalist(numbers.get(name), own.scores)
            for name, own in self._train(values, search.fresh_seeds, search.rungs[-1]).items()
        ]
        scale = search.scale()
        scored = [own for own in finalists if own.scores]
        scored.sort(key=lambda own: -scale.score(own.scores))
        search.finalists = [*scored, *(own for own in finalists if not own.scores)]
        self._save()
        outputs.print_finalists(search)
        if (winner := search.winner) is None:
            raise RunError("Every finalist failed on fresh seeds. Raise --finalists or --trials.")
        self._write_best(winner)

    def _write_best(self, winner: Trial) -> None:
        point = checking.points(self.tasks, winner.name, winner.values)[0]
        text = outputs.best_config(
            self.search, winner, self.planner.check(point, traces=False).spec.as_gin()
        )
        self.claim.write_text(outputs.BEST, text)
        print(f"{winner.name} wins, and {self.claim.folder / outputs.BEST} trains it.")

    def _train(
        self, values: Mapping[str, Values], seeds: list[int], iterations: int
    ) -> dict[str, Result | str]:
        """Trains each set of values in the folder of its name. Returns a result, or why not."""
        runs = {
            name: [
                [PlannedRun(point, seed) for seed in seeds]
                for point in checking.points(self.tasks, name, own)
            ]
            for name, own in values.items()
        }
        every = [run for by_task in runs.values() for own in by_task for run in own]
        failures = self._run_jobs(every, iterations)
        return {name: self._outcome(by_task, failures) for name, by_task in runs.items()}

    def _run_jobs(self, runs: list[PlannedRun], iterations: int) -> Failures:
        planner, share = self.planner, self.jobs_at_a_time
        for point in dict.fromkeys(run.point for run in runs):
            planner.try_to_check(point, (InputError, RunError), traces=False)
        planner.tell_notices()
        jobs = planner.jobs_of_one_size(runs, self.search.runs_in_batch, iterations)
        failures = sweeping.train(planner, self.place, jobs, share, self.claim, is_quiet=True)
        # A run whose process was killed goes on as if undisturbed. A divergence happens again.
        if again := [job for job in jobs if any(run.name in failures for run in job.runs)]:
            failures = sweeping.train(planner, self.place, again, share, self.claim)
        files = {run.name: job.log.name for job in again for run in job.runs}
        with_logs = {name: f"{cause} See {LOGS}/{files[name]}" for name, cause in failures.items()}
        return planner.failures(runs) | with_logs

    def _outcome(self, runs: list[list[PlannedRun]], failures: Failures) -> Result | str:
        result = Result(self.search.rounds, 0, [[] for _ in runs], [[] for _ in runs])
        for task, run in ((task, run) for task, own in enumerate(runs) for run in own):
            if run.name in failures:
                return failures[run.name]
            path = self.planner.base_dir / run.name
            if (score := read_run(path).score) is None:
                return f"No episode of {run.name} has ended. Evaluate, or raise --min_iterations."
            lines = logs.read_lines(path / logs.METRICS)
            returns = [line["train_return"] for line in lines if line["train_return"] is not None]
            result.scores[task].append(score)
            result.training_returns[task].append(statistics.fmean(returns or [score]))
            result.steps += logs.position(lines[-1])
        return result

    def _save(self) -> None:
        searches.write(self.claim, self.search)
        self.claim.write_text(outputs.TRIALS, outputs.trials_csv(self.search))
