"""Writes the final scores, groups by tasks, as LaTeX, Markdown or CSV."""

import csv
import io
import math
import re
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from agents.errors import notice
from runners.reports import notes
from runners.reports.comparisons import Comparison
from runners.reports.scoring import Basis, Count, Scoring, direction
from runners.reports.statistics import MIN_SEEDS
from runners.reports.study import Study

# About what fits across and down a page of two columns, at ten points.
_LINE_CHARACTERS, _PAGE_ROWS = 100, 52
_WINDOW_CHARACTERS = 18  # Of the small heading of the row that gives the steps.
_LATEX = {
    **{character: f"\\{character}" for character in "#$%&_{}"},
    # After a row's end, these would be read as its arguments.
    **{character: f"{{{character}}}" for character in "[]*"},
    "\\": r"\textbackslash{}",
    "^": r"\textasciicircum{}",
    "~": r"\textasciitilde{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "'": r"\textquotesingle{}",
    "`": r"\textasciigrave{}",
    '"': r'\texttt{"}',
}
_GREEK_CAPITALS = "Gamma Delta Theta Lambda Xi Pi Sigma Upsilon Phi Psi Omega"
_GREEK = f"alpha beta epsilon zeta eta iota kappa mu nu rho tau chi {_GREEK_CAPITALS.lower()}"


class Entry(NamedTuple):
    """`texts` are the IQM and its interval's ends, as far as there are any."""

    texts: list[str]
    rank: str = ""
    runs: Count | None = None
    is_best: bool = False

    @property
    def shortfall(self) -> str:
        return f"({self.runs})" if self.runs and self.runs.is_short else ""


class Column(NamedTuple):
    title: str
    entries: dict[str, Entry]
    basis: str = ""
    window: Basis | None = None  # Only a single task has one.
    scale: str = ""  # Only several tasks have one.


class ScoreTable(NamedTuple):
    labels: list[str]
    columns: list[Column]
    notes: list[str]

    @classmethod
    def of(cls, study: Study) -> "ScoreTable":
        on_task = {own.tasks[0]: own for own in study.on_each_task()}
        columns = [_task_column(own, on_task.get(task)) for task, own in study.scorings.items()]
        counts = {e.runs.total for column in columns for e in column.entries.values() if e.runs}
        seeds = " to ".join(map(str, sorted({min(counts), max(counts)})))
        lines = [
            f"Interquartile mean over seeds ({seeds} a cell), with its 95% interval where there "
            f"are at least {MIN_SEEDS}.",
            *notes.bases(study),
        ]
        if pooled := study.across_tasks():
            count = len(pooled.tasks)
            title = "All tasks" if count == len(columns) else f"{count} tasks"
            scale = pooled.unit.removesuffix(" score")
            columns.append(Column(title, _entries(pooled), pooled.basis, scale=scale))
            lines.append(f"{title}: the {pooled.unit} on {', '.join(pooled.tasks)}.")
        if direction(study.metric) > 0:
            lines.append("The best is bold only where it is clear of the others.")
        for column in columns:
            if tied := [label for label, own in column.entries.items() if own.rank == "=1"]:
                lines.append(f"{column.title}: a tie for first place of {'; '.join(tied)}.")
        labels = [g.label for g in study.groups if any(g.label in own.entries for own in columns)]
        return cls(labels, columns, [*lines, *notes.of_study(study)])


def _task_column(task: Scoring, comparison: Comparison | None) -> Column:
    unscored = {
        label: Entry([], runs=task.count(label) if notes.shortfall(task, label) else None)
        for label in task.runs
        if task.count(label).total
    }
    if comparison is None:
        return Column(task.task, unscored)
    entries = _entries(comparison)
    entries |= {label: own for label, own in unscored.items() if label not in entries}
    return Column(task.task, entries, comparison.basis, task.basis)


def _entries(comparison: Comparison) -> dict[str, Entry]:
    best = comparison.clear_best()
    return {
        label: Entry(own.texts(), own.rank, own.runs, label == best)
        for label, own in comparison.ranking.items()
    }


def as_latex(table: ScoreTable) -> str:
    """Returns a tabular. Tasks that do not fit across a page go on in further blocks of rows."""
    blocks = _blocks(table)
    if (rows := len(blocks) * (2 + len(table.labels))) > _PAGE_ROWS:
        notice(
            f"the LaTeX table has {rows} rows, more than a page holds. Shorten the groups' names "
            "with --rename, or give fewer runs."
        )
    lines = [f"% {_one_line(note)}" for note in (r"Needs \usepackage{booktabs}.", *table.notes)]
    lines.append(rf"\begin{{tabular}}{{l{'r' * len(blocks[0])}}}")
    for block in blocks:
        header = ["Group", *(_latex_text(column.title) for column in block)]
        lines += [r"\toprule" if block is blocks[0] else r"\midrule", _latex_row(header)]
        lines.append(r"\midrule")
        for label in table.labels:
            cells = (_latex_cell(column, label) for column in block)
            lines.append(_latex_row([_latex_text(label), *cells]))
        lines += _latex_windows(block)
    return "\n".join([*lines, r"\bottomrule", r"\end{tabular}", ""])


def as_markdown(table: ScoreTable) -> str:
    rows = [
        ["Group", *(_markdown_text(column.title) for column in table.columns)],
        [":--", *("--:" for _ in table.columns)],
        *(
            [_markdown_text(label), *(_markdown_cell(column, label) for column in table.columns)]
            for label in table.labels
        ),
    ]
    lines = [f"| {' | '.join(row)} |" for row in rows]
    return "\n".join([*lines, "", *map(_markdown_text, table.notes), ""])


def as_csv(table: ScoreTable) -> str:
    # Excel needs the byte-order mark to read UTF-8.
    writer = csv.writer(file := io.StringIO())
    file.write("\ufeff")
    parts = "", " low", " high", " best", " rank", " runs", " basis"
    titles = (csv_text(column.title + part) for column in table.columns for part in parts)
    writer.writerow(["group", *titles])
    for label in table.labels:
        row = [csv_text(label)]
        for column in table.columns:
            texts, rank, runs, is_best = column.entries.get(label, Entry([]))
            row += [*texts, *[""] * (3 - len(texts)), "yes" if is_best else ""]
            # A spreadsheet would run '=1' as a formula.
            row += [f"{rank[1:]}=" if "=" in rank else rank, str(runs or "")]
            row.append(csv_text(column.basis) if texts else "")
        writer.writerow(row)
    return file.getvalue()


FORMATS: dict[str, Callable[[ScoreTable], str]] = {
    ".tex": as_latex,
    ".md": as_markdown,
    ".csv": as_csv,
}


def _blocks(table: ScoreTable) -> list[list[Column]]:
    entries = (entry for column in table.columns for entry in column.entries.values())
    cells = (" ".join([*own.texts, own.shortfall]).strip() for own in entries)
    widest = 2 + max(map(len, [*cells, *(column.title for column in table.columns)]))
    fitting = max(
        1, (_LINE_CHARACTERS - max(_WINDOW_CHARACTERS, *map(len, table.labels))) // widest
    )
    size = math.ceil(len(table.columns) / math.ceil(len(table.columns) / fitting))
    return [table.columns[start : start + size] for start in range(0, len(table.columns), size)]


def _latex_row(cells: Sequence[str]) -> str:
    return " & ".join(cells) + r" \\"


def _latex_cell(column: Column, label: str) -> str:
    entry = column.entries.get(label, Entry([]))
    text, small = "--", [entry.shortfall] if entry.shortfall else []
    if entry.texts:
        value, *ends = entry.texts
        text = rf"$\mathbf{{{value}}}$" if entry.is_best else f"${value}$"
        small = [f"$[{', '.join(ends)}]$", *small] if ends else small
    return rf"{text} {{\scriptsize {' '.join(small)}}}" if small else text


def _latex_windows(block: Sequence[Column]) -> Iterator[str]:
    """Comments are not printed, so a row for each kind of score gives its steps, or its scale."""
    kinds: dict[str, dict[int, str]] = {}
    for index, window in enumerate(column.window for column in block):
        if window:
            span = "--".join(dict.fromkeys(map(_latex_steps, (window.first, window.last))))
            kind = (
                f"{window.name}, {window.unit}s" if window.step else f"Last {window.name.lower()}"
            )
            kinds.setdefault(_latex_text(kind), {})[index] = span
    for kind, spans in (kinds or {"": {}}).items():
        cells = kind, *(spans.get(index, column.scale) for index, column in enumerate(block))
        yield _latex_row([rf"{{\scriptsize {text}}}" if text else "" for text in cells])


def _latex_steps(steps: int) -> str:
    return f"{steps / 1e6:g}M" if steps >= 1e6 and not steps % 10_000 else f"{steps:,}"


def _latex_text(text: str) -> str:
    escaped = "".join(map(_latex_character, _one_line(text)))
    return re.sub("-(?=-)", "-{}", escaped)  # Two hyphens would become a dash.


def _latex_character(character: str) -> str:
    """pdfLaTeX has no Greek outside formulas, and names such as Q(λ) are common."""
    name = unicodedata.name(character, "").replace("LAMDA", "LAMBDA")
    if letter := re.fullmatch(r"GREEK (SMALL|CAPITAL) LETTER (\w+)", name):
        command = letter[2].lower() if letter[1] == "SMALL" else letter[2].capitalize()
        if command in f"{_GREEK} {_GREEK_CAPITALS}".split():
            return f"$\\{command}$"
    return _LATEX.get(character, character)


def _markdown_cell(column: Column, label: str) -> str:
    entry = column.entries.get(label, Entry([]))
    value, *ends = entry.texts or ["-"]
    parts = f"**{value}**" if entry.is_best else value, ends and f"[{', '.join(ends)}]"
    return " ".join(str(part) for part in (*parts, entry.shortfall) if part)


def _markdown_text(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<>|$&~#@]", r"\\\g<0>", _one_line(text))


def csv_text(text: str) -> str:
    """A spreadsheet would run these as formulas, even in quotes."""
    return f"'{text}" if re.match(r"\s*[=+\-@]|[\t\r\n]", text) else text


def _one_line(text: str) -> str:
    return " ".join(text.split())
