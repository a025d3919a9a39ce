"""What a search prints, and the files that it writes for its user. None of them is read back."""

import csv
import io
import re
from collections.abc import Sequence
from typing import Any

from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from runners.reports import statistics
from runners.reports.score_table import csv_text
from runners.storage.searches import Scores, Search, Trial, interquartile_mean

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


def print_finalists(search: Search) -> None:
    scale, several = search.scale(), search.tasks if len(search.tasks) > 1 else []
    headings = "On fresh seeds (IQM)", "95% interval", "In the search", *several, "Settings"
    table = Table("Trial", *(Column(Text(own)) for own in headings), box=None)
    for finalist in search.finalists:
        trial = None if finalist.number is None else search.trials[finalist.number]
        fresh = _estimate(scale.normalised(finalist.scores)) if finalist.scores else ("failed", "-")
        on_tasks = ["{} ({})".format(*_estimate([own])) for own in finalist.scores]
        cells = (
            trial.name if trial else "start",
            *fresh,
            f"{scale.score(trial.results[-1].scores):.5g}" if trial else "-",
            *((on_tasks or ["-"] * len(several)) if several else ()),
            ", ".join(f"{k} = {v}" for k, v in trial.values.items()) if trial else "as given",
        )
        table.add_row(*map(Text, cells))
    console = Console()
    console.width = console.width if console.is_terminal else 400
    console.print(table)
    if search.finalists[0].number is None and search.finalists[0].scores:
        print("On fresh seeds, no trial did as well as the starting settings.")


def _estimate(scores: Scores) -> tuple[str, str]:
    value, low, high = statistics.interquartile_mean(scores)
    return f"{value:.5g}", "too few seeds" if low is None else f"{low:.5g} to {high:.5g}"


def best_config(search: Search, winner: Trial, config: str) -> str:
    task = f", on the first of {len(search.tasks)} tasks" if len(search.tasks) > 1 else ""
    return f"# The winner of a search: {winner.name}{task}.\n{config}"


def trials_csv(search: Search) -> str:
    scale, several = search.scale(), search.tasks if len(search.tasks) > 1 else []
    fresh = {own.number: own.scores for own in search.finalists if own.scores}
    columns = ["trial", "state", "iterations", "steps", "score"]
    columns += ["fresh_score", "fresh_low", "fresh_high", *search.space]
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
        if trial.number in fresh:
            estimate = statistics.interquartile_mean(scale.normalised(fresh[trial.number]))
            row["fresh_score"], row["fresh_low"], row["fresh_high"] = estimate
        writer.writerow(row | {name: _cell(text) for name, text in trial.values.items()})
    return text.getvalue()


def _cell(text: str) -> str:
    """A negative number stays a number."""
    return text if re.fullmatch(r"-[\d.]+(e[-+]?\d+)?", text) else csv_text(text)
