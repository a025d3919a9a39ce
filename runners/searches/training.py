"""Trains a search's runs, and decides which of their failures are final.

A failure is final only if the run's own settings cause it, so that it would happen in any search.
Whatever else goes wrong stops the search before it has decided anything.
"""

import contextlib
import dataclasses
import shutil
import statistics
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

from agents.errors import InputError
from runners.core.error_flags import Diverged
from runners.reports.logged_run import LoggedRun
from runners.reports.runs import read_run
from runners.searches import checking
from runners.searches.checking import Values
from runners.storage import failures, folder, logs
from runners.storage.searches import Result, Search
from runners.support.errors import RunError
from runners.sweeps import sweeping
from runners.sweeps.grid import Point
from runners.sweeps.jobs import LOGS, CodeFailure, PlannedRun, cause_of
from runners.sweeps.places import Place
from runners.sweeps.planner import Planner

_CONTROL = "control"  # The folder of the runs that show that other settings can train.


@dataclasses.dataclass
class Training:
    search: Search
    tasks: list[Point]
    planner: Planner
    place: Place
    jobs_at_a_time: int
    claim: folder.Claim

    def train(
        self, values: Mapping[str, Values], seeds: Sequence[int], iterations: int
    ) -> dict[str, Result | str]:
        """Trains each set of values in the folder of its name. Returns a result, or why not."""
        runs = {name: self._runs(name, own, seeds) for name, own in values.items()}
        every = [run for own in runs.values() for run in own]
        self._remove_control()
        causes = self._attempt(every, iterations)
        if doubtful := {run for run in causes if not self._divergence(run)}:
            sound = [values[name] for name, own in runs.items() if causes.keys().isdisjoint(own)]
            sound += [trial.values for trial in self.search.trials if trial.results]
            suspects = {run for run in doubtful if self._may_be_own(run, causes[run])}
            if suspects and not self._can_train(sound[0] if sound else {}):
                suspects.clear()
            for run in doubtful:
                self._forget_failure(run)
            causes = {run: causes[run] for run in causes.keys() - doubtful}
            causes |= self._attempt(every, iterations, only=doubtful)
            self._make_final([run for run in every if run in causes], causes, suspects)
        return {name: self._outcome(own, causes, iterations) for name, own in runs.items()}

    def _runs(self, name: str, values: Values, seeds: Sequence[int]) -> list[PlannedRun]:
        points = checking.points(self.tasks, name, values)
        return [PlannedRun(point, seed) for point in points for seed in seeds]

    def _path(self, run: PlannedRun) -> Path:
        return self.planner.base_dir / run.name

    def _attempt(
        self, runs: list[PlannedRun], iterations: int, only: Collection[PlannedRun] = ()
    ) -> dict[PlannedRun, str]:
        """Returns why runs failed. With `only`, it trains just the batches that hold those."""
        planner, causes = self.planner, dict[PlannedRun, str]()
        for point in dict.fromkeys(run.point for run in only or runs):
            try:
                planner.check(point, traces=False)
            except Exception as error:
                causes |= {run: cause_of(error) for run in runs if run.point == point}
        planner.tell_notices()
        jobs = planner.jobs_of_one_size(runs, self.search.runs_in_batch, iterations)
        jobs = [job for job in jobs if not only or any(run in only for run in job.runs)]
        is_kept, share = not runs[0].name.startswith(_CONTROL), self.jobs_at_a_time
        jobs = [job._replace(is_tracked=is_kept) for job in jobs]
        failed = sweeping.train(
            planner, self.place, jobs, share, self.claim, is_quiet=True, is_kept=is_kept
        )
        hints = {run: f" See {LOGS}/{job.log.name}" for job in jobs for run in job.runs}
        for run in (run for run in hints if run.name in failed):
            cause = self._divergence(run) or failed[run.name]
            causes[run] = type(cause)(cause.removesuffix(hints[run]) + hints[run])
        return causes

    def _failure(self, run: PlannedRun) -> failures.Failure | None:
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
            return failures.read(self._path(run))
        return None

    def _divergence(self, run: PlannedRun) -> str | None:
        failure = self._failure(run)
        return failure.cause if failure and failure.kind == "diverged" else None

    def _forget_failure(self, run: PlannedRun) -> None:
        with self.claim.writing(run.name):
            (self._path(run) / failures.FAILURE).unlink(missing_ok=True)

    def _may_be_own(self, run: PlannedRun, cause: str) -> bool:
        """A run that has files but did not get as far as opening them may have damaged ones."""
        has_files = any(self._path(run).glob("[!.]*"))
        return isinstance(cause, CodeFailure) and (bool(self._failure(run)) or not has_files)

    def _can_train(self, values: Values) -> bool:
        """Tells an error that some settings cause from one that any run would meet just now."""
        causes = self._attempt(self._runs(_CONTROL, values, self.search.seeds[:1]), iterations=1)
        can_train = all(map(self._divergence, causes))
        self._remove_control()
        return can_train

    def _remove_control(self) -> None:
        with self.claim.writing(_CONTROL), contextlib.suppress(FileNotFoundError):
            shutil.rmtree(self.planner.base_dir / _CONTROL)

    def _make_final(
        self, runs: list[PlannedRun], causes: Mapping[PlannedRun, str], suspects: set[PlannedRun]
    ) -> None:
        """`suspects` have failed in their code before, and after that other settings trained."""
        runs = [run for run in runs if not self._divergence(run)]
        if others := [r for r in runs if not (r in suspects and self._may_be_own(r, causes[r]))]:
            raise RunError(
                f"The search has stopped, since {others[0].name} failed for a reason that may not "
                f"lie in its settings: {causes[others[0]]}\nMend that, and the same command goes "
                "on as if undisturbed. A run whose files are damaged trains again if you delete "
                "its folder. To count a trial as failed for good, give --drop_trials its number."
            )
        for run in runs:
            if failure := self._failure(run):
                # As with a divergence, a report is to count it as the worst.
                with folder.claim(self._path(run)) as claim:
                    failures.record(claim, Diverged(causes[run]), failure.iteration)

    def _outcome(
        self, runs: list[PlannedRun], causes: Mapping[PlannedRun, str], iterations: int
    ) -> Result | str:
        logged = {run: self._read(run, iterations) for run in runs if run not in causes}
        if failed := next((run for run in runs if run in causes), None):
            return str(causes[failed])
        result = Result(self.search.rounds, 0, [], [])
        for point in dict.fromkeys(run.point for run in runs):
            result.scores.append([])
            result.training_returns.append([])
            for run, own in ((run, own) for run, own in logged.items() if run.point == point):
                if own.score is None:
                    return f"{run.name} has no return. Evaluate, or raise --min_iterations."
                returns = [line.get("train_return") for line in own.metrics]
                known = [value for value in returns if value is not None] or [own.score]
                result.scores[-1].append(own.score)
                result.training_returns[-1].append(statistics.fmean(known))
                result.steps += logs.position(own.metrics[-1])
                self.search.scored_by = own.score_key
        return result

    def _read(self, planned: PlannedRun, iterations: int) -> LoggedRun:
        """Returns a run as it was at this rung. A copy of a running search may hold more."""
        path = self._path(planned)
        try:
            run = read_run(path)
        except InputError as error:
            raise RunError(f"{error.message} If you delete {path}, it trains again.") from None
        failure = self._failure(planned)
        if run.log.length > iterations or (failure and failure.iteration >= iterations):
            columns = {key: own[:iterations] for key, own in run.log.columns.items()}
            run = dataclasses.replace(run, log=run.log._replace(columns=columns), ending=None)
        count = max(run.log.length, 1) if run.has_stopped_early else iterations
        if run.log.column("iteration").tolist() != list(range(count)):
            raise RunError(
                f"{path / logs.METRICS} has lost lines, so the run cannot be scored. Restore it, "
                "or delete that run's folder, and the same command trains it again."
            )
        return run
