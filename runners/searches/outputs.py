"""What a search prints, and the files that it writes for its user. None of them is read back."""

import csv
import io
import re
from collections.abc import Sequence
from typing import Any

from runners.reports import summary
from runners.reports.score_table import csv_text
from runners.reports.study import Study
from runners.storage.searches import Finalist, Search, Trial, interquartile_mean

BEST, TRIALS = "best.gin", "trials.csv"


def describe_plan(search: Search, trials: int, jobs_at_a_time: int, is_vmapped: bool) -> str:
    counts = f"Trials: {trials}. Seeds: {len(search.seeds)}. Tasks: {len(search.tasks)}."
    *early, last = search.rungs
    rungs = f" Poor trials stop after {' or '.join(map(str, early))} of {last} iterations."
    batches = f", in vmapped batches of {search.runs_in_batch}" if is_vmapped else ""
    return f"{counts}{rungs if early else ''} Jobs: {jobs_at_a_time} at a time{batches}."


def describe_round(search: Search, trials: Sequence[Trial], iterations: int) -> str:
    goal = f"to iteration {iterations} of {search.rungs[-1]}"
    if trials[0].results:
        text = f"Training the best {len(trials)} {goal}."
    else:
        text = f"Training trials {trials[0].number} to {trials[-1].number} {goal}."
    scale = search.scale()
    if scores := [scale.score(own.results[-1].scores) for own in search.trials if own.results]:
        text += f" The best score so far is {max(scores):.5g}."
    return text


def describe_confirmation(search: Search, best: Sequence[Trial]) -> str:
    counts = (f"{len(search.having(state))} {state}" for state in ("finished", "stopped", "failed"))
    return (
        f"Trials: {', '.join(counts)}. Training the best {len(best)} and the starting settings on "
        f"{len(search.fresh_seeds)} fresh seeds."
    )


def print_finalists(search: Search, study: Study) -> None:
    scale, in_search, settings = search.scale(), {}, {}
    for own in search.finalists:
        settings[own.name] = ", ".join(f"{k} = {v}" for k, v in own.values.items())
        if own.number is not None:
            in_search[own.name] = f"{scale.score(search.trials[own.number].results[-1].scores):.5g}"
    summary.print_ranking(study, "Trial", {"In the search": in_search, "Settings": settings})


def best_config(search: Search, winner: Finalist, config: str) -> str:
    task = f", on the first of {len(search.tasks)} tasks" if len(search.tasks) > 1 else ""
    return f"# The winner of a search: {winner.name}{task}.\n{config}"


def trials_csv(search: Search) -> str:
    scale, several = search.scale(), search.tasks if len(search.tasks) > 1 else []
    fresh = {own.number: own for own in search.finalists if own.estimate}
    columns = ["trial", "state", "iterations", "steps", "score"]
    columns += ["fresh_score", "fresh_low", "fresh_high", "fresh_runs", *search.space]
    columns += [*(f"score on {task}" for task in several), "cause"]
    text = io.StringIO()
    writer = csv.DictWriter(text, columns, lineterminator="\n")
    writer.writeheader()
    for trial in search.trials:
        row: dict[str, Any] = {
            "trial": trial.number,
            "state": trial.state,
            "cause": _cell(trial.cause),
        }
        if trial.results:
            last = trial.results[-1]
            row |= {"iterations": search.rungs[len(trial.results) - 1], "steps": last.steps}
        if trial.results and trial.state != "failed":
            row["score"] = scale.score(last.scores)
            for task, scores in zip(several, last.scores, strict=False):
                row[f"score on {task}"] = interquartile_mean(scores)
        if finalist := fresh.get(trial.number):
            row["fresh_score"], row["fresh_low"], row["fresh_high"] = finalist.estimate
            row["fresh_runs"] = finalist.runs
        writer.writerow(row | {name: _cell(text) for name, text in trial.values.items()})
    return text.getvalue()


def _cell(text: str) -> str:
    """A negative number stays a number."""
    return text if re.fullmatch(r"-[\d.]+(e[-+]?\d+)?", text) else csv_text(text)
