"""Writes the final scores, groups by tasks, as LaTeX, Markdown or CSV."""

import csv
import io
import math
import re
import unicodedata
from collections.abc import Callable, Sequence
from typing import NamedTuple

from agents.errors import notice
from runners.reports.comparisons import Comparison
from runners.reports.statistics import MIN_SEEDS, Estimate
from runners.reports.study import Study

# About what fits across and down a page of two columns, at ten points.
_LINE_CHARACTERS, _PAGE_ROWS = 100, 52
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


class Column(NamedTuple):
    title: str
    estimates: dict[str, Estimate]
    best: str | None


class ScoreTable(NamedTuple):
    labels: list[str]
    columns: list[Column]
    notes: list[str]

    @classmethod
    def of(cls, study: Study, cautions: Sequence[str]) -> "ScoreTable":
        # Of any other metric, such as a loss, it is not known whether more is better.
        marks = bool(re.search("return|score|success", study.metric))
        columns = [_column(own.tasks[0], own, marks) for own in study.on_each_task()]
        notes = [
            f"Interquartile mean of the final {study.metric}, with its 95% bootstrap interval "
            f"where there are at least {MIN_SEEDS} seeds."
        ]
        if pooled := study.across_tasks():
            count = len(pooled.tasks)
            title = "All tasks" if count == len(columns) else f"{count} tasks"
            columns.append(_column(title, pooled, marks))
            notes.append(f"{title}: the {pooled.unit} on {', '.join(pooled.tasks)}.")
        if marks:
            notes.append("The best is bold only where its interval is clear of the others.")
        return cls([group.label for group in study.groups], columns, [*notes, *cautions])


def clear_best(ranking: dict[str, Estimate]) -> str | None:
    """Returns the first group, if it and the next have intervals, and its own is above all."""
    (label, best), *others = ranking.items()
    if best.low is None or not others or others[0][1].high is None:
        return None
    highest = max(own.value if own.high is None else own.high for _, own in others)
    return label if best.low > highest else None


def as_latex(table: ScoreTable) -> str:
    """Returns a tabular. Tasks that do not fit across a page go on in further blocks of rows."""
    blocks = _blocks(table)
    if (rows := len(blocks) * (1 + len(table.labels))) > _PAGE_ROWS:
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
    parts = "", " low", " high", " best"
    titles = (csv_text(column.title + part) for column in table.columns for part in parts)
    writer.writerow(["group", *titles])
    for label in table.labels:
        row = [csv_text(label)]
        for column in table.columns:
            texts = column.estimates[label].texts() if label in column.estimates else []
            row += [*texts, *[""] * (3 - len(texts)), "yes" if label == column.best else ""]
        writer.writerow(row)
    return file.getvalue()


FORMATS: dict[str, Callable[[ScoreTable], str]] = {
    ".tex": as_latex,
    ".md": as_markdown,
    ".csv": as_csv,
}


def _column(title: str, comparison: Comparison, marks_best: bool) -> Column:
    ranking = comparison.ranking()
    return Column(title, ranking, clear_best(ranking) if marks_best else None)


def _blocks(table: ScoreTable) -> list[list[Column]]:
    cells = (" ".join(e.texts()) for column in table.columns for e in column.estimates.values())
    widest = 2 + max(map(len, [*cells, *(column.title for column in table.columns)]))
    fitting = max(1, (_LINE_CHARACTERS - max(map(len, table.labels))) // widest)
    size = math.ceil(len(table.columns) / math.ceil(len(table.columns) / fitting))
    return [table.columns[start : start + size] for start in range(0, len(table.columns), size)]


def _latex_row(cells: Sequence[str]) -> str:
    return " & ".join(cells) + r" \\"


def _latex_cell(column: Column, label: str) -> str:
    if label not in column.estimates:
        return "--"
    value, *ends = column.estimates[label].texts()
    text = rf"$\mathbf{{{value}}}$" if label == column.best else f"${value}$"
    return rf"{text} {{\scriptsize $[{', '.join(ends)}]$}}" if ends else text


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
    if label not in column.estimates:
        return "-"
    value, *ends = column.estimates[label].texts()
    text = f"**{value}**" if label == column.best else value
    return f"{text} [{', '.join(ends)}]" if ends else text


def _markdown_text(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<>|$&~#@]", r"\\\g<0>", _one_line(text))


def csv_text(text: str) -> str:
    """A spreadsheet would run these as formulas, even in quotes."""
    return f"'{text}" if re.match(r"\s*[=+\-@]|[\t\r\n]", text) else text


def _one_line(text: str) -> str:
    return " ".join(text.split())
