"""The table that closes a sweep or a search, from the numbers of its report."""

from collections.abc import Iterator, Mapping

from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from runners.reports import notes
from runners.reports.comparisons import Comparison
from runners.reports.logged_run import DIVERGED
from runners.reports.study import Study


def print_ranking(study: Study, heading: str, more: Mapping[str, Mapping[str, str]] = {}) -> None:
    """Ranks the groups across tasks, where they share several, and then on each task.

    `heading` says what a group is. `more` are further columns: by heading, each group's text.
    They are not of any one task, so only a group's first row has them.
    """
    headings = "Task", "Rank", heading, "Seeds", "Score (IQM)", "95% interval", *more
    table = Table(*(Column(Text(own)) for own in headings), box=None)
    seen = set[str]()
    for task, rank, label, *numbers in _rows(study):
        others = () if label in seen else (own.get(label, "-") for own in more.values())
        table.add_row(*map(Text, (task, rank, label, *numbers, *others)))
        seen.add(label)
    if len(study.tasks) < 2:
        del table.columns[0]
    console = Console()
    console.width = console.width if console.is_terminal else 400
    console.print(table)
    lines = list(notes.bases(study))
    if len(study.tasks) == 1:
        lines = [f"{study.tasks[0]}: {basis}" for basis in lines]
    if pooled := study.across_tasks():
        lines.append(f"{len(pooled.tasks)} tasks: the {pooled.unit} on {', '.join(pooled.tasks)}.")
    for line in (*lines, *notes.first_few(notes.of_study(study))):
        console.print(Text(line), soft_wrap=True)


def _rows(study: Study) -> Iterator[tuple[str, ...]]:
    if pooled := study.across_tasks():
        yield from _ranked_rows(f"{len(pooled.tasks)} tasks", pooled)
    on_task = {own.tasks[0]: own for own in study.on_each_task()}
    for task, scoring in study.scorings.items():
        yield from _ranked_rows(task, on_task[task]) if task in on_task else ()
        for label in scoring.runs:
            if label not in scoring.scores and (count := scoring.count(label)).total:
                seeds = count if notes.shortfall(scoring, label) else count.total
                yield task, "-", label, str(seeds), "no score", "-"


def _ranked_rows(title: str, comparison: Comparison) -> Iterator[tuple[str, ...]]:
    for label, standing in comparison.ranking.items():
        value, *ends = standing.texts() or (DIVERGED, "-")
        interval = " to ".join(ends) or "too few seeds"
        yield title, standing.rank, label, str(standing.runs), value, interval
