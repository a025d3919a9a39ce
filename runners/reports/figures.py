"""Draws a paper's figures with Matplotlib: curves, aggregate scores and performance profiles."""

import contextlib
import io
import math
import textwrap
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from agents.errors import InputError, shorten
from runners.reports import notes, scoring
from runners.reports.comparisons import Comparison, Standing
from runners.reports.curves import Curve
from runners.reports.logged_run import DIVERGED
from runners.reports.statistics import MIN_SEEDS, Band, Floats
from runners.reports.study import Study
from runners.support import extras

# In inches: one column of a two-column paper, and both.
COLUMN_WIDTH, PAGE_WIDTH = 3.25, 6.75
AXIS_TITLES = {"env_steps": "Environment steps", "updates": "Updates", "wall_seconds": "Wall time"}
# Without the date, the same runs always give the same file.
FORMATS: dict[str, dict[str, None]] = {
    ".pdf": {"CreationDate": None},
    ".svg": {"Date": None},
    ".png": {},
}

# Okabe and Ito's colours, less the yellow, which is too faint for a line. Dashes tell apart the
# groups that share one, and dots are kept for where seeds are missing.
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")
_DASHES = ("solid", (0, (3.5, 1.3)), (0, (5, 1, 1, 1)))
_MOST_GROUPS = len(_COLOURS) * len(_DASHES)
_MOST_LISTED_CELLS = 6
_NARROWEST_PANEL = 1.6
_CHARACTERS_PER_INCH, _LINE_HEIGHT = 16, 0.125
_TICK_STEPS = (1, 2, 2.5, 5, 10)
_STYLE = {
    "font.size": 7,
    "axes.titlesize": 8,
    "figure.labelsize": 7,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.linewidth": 0.6,
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.formatter.useoffset": False,
    "grid.color": "#e6e6e6",
    "grid.linewidth": 0.5,
    "lines.linewidth": 1.1,
    "legend.frameon": False,
    "legend.columnspacing": 1.2,
    "legend.labelspacing": 0.3,
    "text.parse_math": False,
    "pdf.fonttype": 42,  # TrueType, since publishers refuse the default Type 3.
    "svg.hashsalt": "levodopa",
    "figure.dpi": 300,
}

Styles = dict[str, dict[str, Any]]  # Of each group's line, by its label.


class Request(NamedTuple):
    figure: str = "curves"
    axis: str = "env_steps"
    width: float | None = None


def require() -> Any:
    for module in ("figure", "style", "ticker"):
        extras.require(f"matplotlib.{module}", "report", "A figure")
    return extras.require("matplotlib", "report", "A figure")


def styled() -> contextlib.AbstractContextManager[None]:
    """Ignores the user's own Matplotlib settings, which could read a name as LaTeX."""
    return require().style.context(["default", _STYLE])


def render(study: Study, request: Request, suffix: str) -> bytes:
    with styled():
        figure = FIGURES[request.figure](study, request)
        # An SVG's ids are hashes of the panels' positions, whose last bits the solver may vary.
        figure.draw_without_rendering()
        figure.set_layout_engine("none")
        for panel in figure.axes:
            panel.set_position(np.round(panel.get_position().bounds, 6))
        figure.savefig(file := io.BytesIO(), format=suffix[1:], metadata=FORMATS[suffix])
    return file.getvalue()


def draw_curves(study: Study, request: Request) -> Any:
    styles = _styles(study)
    by_task: dict[str, dict[str, Curve]] = {task: {} for task in study.tasks}
    for cell in study.cells():
        axis = cell.axes[0] if request.axis == "env_steps" else request.axis
        if cell.group in styles and (curve := cell.mean_curve(study.metric, axis)):
            by_task[cell.scoring.task][cell.group] = curve
    if not (by_task := {task: own for task, own in by_task.items() if own}):
        raise InputError(
            f"No run has logged {study.metric} against {request.axis}. Choose another --axis or "
            "--metric."
        )
    figure, panels = _panels(by_task, request.width)
    names = {task: scoring.name_of(study.scorings[task].key) for task in by_task}
    for panel, (task, own) in zip(panels, by_task.items(), strict=True):
        title, per_unit = _x_unit(own.values())
        for label, curve in own.items():
            _draw_mean(panel, curve._replace(x=curve.x / per_unit), styles[label])
        _title_axes(panel, title, names[task], is_shared=len({*names.values()}) == 1)
        panel.set_xlim(left=0)
        if request.axis != "wall_seconds":
            panel.xaxis.set_major_formatter(require().ticker.EngFormatter(sep=""))
    drawn = [curve for own in by_task.values() for curve in own.values()]
    note = _interval_note("Mean over seeds", [np.isnan(c.band.low).all() for c in drawn])
    if any(curve.seeds.min() < curve.total for curve in drawn):
        note += " Dotted where some seeds have no value."
    if any(run.has_stopped_early for run in study.runs()):
        note += " A run that stopped early keeps its last return."
    note += _shortfalls(study.scorings[task] for task in by_task) + _selection(study)
    return _finish(figure, note, _only(styles, by_task.values()))


def draw_scores(study: Study, request: Request) -> Any:
    styles, comparisons = _styles(study), _comparisons(study)
    width = request.width or COLUMN_WIDTH
    rankings = [
        {label: standing for label, standing in own.ranking.items() if label in styles}
        for own in comparisons.values()
    ]
    names = [[_wrapped(_with_count(*row), 0.55 * width) for row in own.items()] for own in rankings]
    row_height = 0.06 + _LINE_HEIGHT * max(1 + name.count("\n") for own in names for name in own)
    height = 0.6 + row_height * max(map(len, rankings))
    figure, panels = _panels(comparisons, width, 1, height, title_share=0.45)
    for panel, comparison, ranking, own_names in zip(
        panels, comparisons.values(), rankings, names, strict=True
    ):
        for place, (label, standing) in enumerate(ranking.items()):
            (value, low, high), colour = standing.estimate, styles[label]["color"]
            if not standing.runs.scored:
                continue
            if low is not None:
                panel.hlines(place, low, high, colour, linewidth=6, alpha=0.35)
            panel.plot(value, place, "o", color=colour, markersize=3.5)
        panel.set_yticks(range(len(ranking)), own_names)
        panel.set_ylim(max(len(ranking), 1) - 0.5, -0.5)
        panel.set_xlabel(_wrapped(_capitalised(comparison.unit_name), 0.45 * width))
        panel.tick_params(axis="y", length=0)
        panel.locator_params(axis="x", nbins=3)
    lacking = [row.estimate.low is None for own in rankings for row in own.values()]
    note = _interval_note("Interquartile mean", lacking) + _about(study, comparisons)
    return _finish(figure, note, {})


def draw_profile(study: Study, request: Request) -> Any:
    styles, comparisons = _styles(study), _comparisons(study)
    figure, panels = _panels(comparisons, request.width)
    lacking = []
    for panel, comparison in zip(panels, comparisons.values(), strict=True):
        for label, thresholds, band in comparison.profiles():
            if label in styles:
                _draw_band(panel, thresholds, band, styles[label], step="post")
                panel.step(thresholds, band.value, where="post", **styles[label])
                lacking.append(np.isnan(band.low).all())
        _title_axes(panel, _capitalised(comparison.unit_name), "Share of runs above")
        panel.set_ylim(-0.03, 1.03)
    shown = _only(styles, [own.scores for own in comparisons.values()])
    note = _interval_note("Performance profile", lacking) + _about(study, comparisons)
    return _finish(figure, note, shown)


FIGURES: dict[str, Callable[[Study, Request], Any]] = {
    "curves": draw_curves,
    "scores": draw_scores,
    "profile": draw_profile,
}


def _styles(study: Study) -> Styles:
    labels = [group.label for group in study.groups]
    if len(labels) > _MOST_GROUPS:
        labels = study.best_first()[:_MOST_GROUPS]
    return {
        label: {"color": _COLOURS[i % len(_COLOURS)], "linestyle": _DASHES[i // len(_COLOURS)]}
        for i, label in enumerate(labels)
    }


def _only(styles: Styles, panels: Iterable[dict[str, Any]]) -> Styles:
    drawn = {label for panel in panels for label in panel}
    return {label: style for label, style in styles.items() if label in drawn}


def _comparisons(study: Study) -> dict[str, Comparison]:
    """Returns the comparison across tasks or else one for each task, by their panels' titles."""
    if not (pooled := study.across_tasks()):
        return {own.tasks[0]: own for own in study.on_each_task()}
    return {f"{len(pooled.tasks)} tasks": pooled}


def _with_count(label: str, standing: Standing) -> str:
    return f"{label} ({standing.runs})" if standing.runs.is_short else label


def _about(study: Study, comparisons: dict[str, Comparison]) -> str:
    """Returns the sentences that say what the scores are."""
    pooled = study.across_tasks()
    text = " ".join([pooled.basis] if pooled else notes.bases(study))
    scored = dict.fromkeys(label for own in study.scorings.values() for label in own.scores)
    if pooled and (absent := [label for label in scored if label not in pooled.scores]):
        text += f" Left out for lack of a score on some task: {shorten('; '.join(absent))}."
    tasks = (task for own in comparisons.values() for task in own.scorings)
    return f" {text}{_shortfalls(tasks)}{_selection(study)}"


def _selection(study: Study) -> str:
    count = len(study.groups)
    return f" Shown are the best {_MOST_GROUPS} of {count} groups." if count > _MOST_GROUPS else ""


def _shortfalls(tasks: Iterable[scoring.Scoring]) -> str:
    cells = [(task, label) for task in tasks for label in task.runs if notes.shortfall(task, label)]
    listed = [f"{label} on {task.task}, {task.count(label)}" for task, label in cells]
    if len(listed) > _MOST_LISTED_CELLS:
        count = scoring.total(task.count(label) for task, label in cells)
        listed = [f"{count} in {len(cells)} pairs of a group and a task"]
    text = f" Runs with a score: {'; '.join(listed)}." if listed else ""
    if any(
        task.shortfall(label)[DIVERGED] and task.worst(task.key) is not None
        for task, label in cells
    ):
        text += " A diverged run counts as the worst value logged on its task."
    return text


def _panels(
    titles: Iterable[str],
    width: float | None,
    columns: int | None = None,
    height: float | None = None,
    title_share: float = 0.85,
) -> tuple[Any, list[Any]]:
    titles = list(titles)
    width = width or (COLUMN_WIDTH if len(titles) == 1 else PAGE_WIDTH)
    rows = math.ceil(len(titles) / (columns or max(1, int(width / _NARROWEST_PANEL))))
    columns = math.ceil(len(titles) / rows)
    height = height or min(2.2, 0.35 + 0.6 * width / columns)
    figure = require().figure.Figure((width, rows * height), layout="constrained")
    panels = [figure.add_subplot(rows, columns, 1 + index) for index in range(len(titles))]
    for panel, title in zip(panels, titles, strict=True):
        panel.set_title(_wrapped(title, title_share * 7 / 8 * width / columns))
        panel.locator_params(axis="x", nbins=5 if columns < 3 else 4, steps=_TICK_STEPS)
        panel.locator_params(axis="y", nbins=6, steps=_TICK_STEPS)
    return figure, panels


def _title_axes(panel: Any, x_title: str, y_title: str, is_shared: bool = True) -> None:
    place, (width, height) = panel.get_subplotspec(), panel.figure.get_size_inches()
    rows, columns = place.get_gridspec().get_geometry()
    panel.set_xlabel(_wrapped(x_title, width / columns))
    if place.is_first_col() or not is_shared:
        panel.set_ylabel(_wrapped(y_title, 0.95 * height / rows))


def _x_unit(drawn: Iterable[Curve]) -> tuple[str, float]:
    axes, ends = zip(*((curve.axis, curve.x[-1]) for curve in drawn), strict=True)
    if axes[0] != "wall_seconds":
        return " or ".join(AXIS_TITLES[axis] for axis in sorted(set(axes))).capitalize(), 1
    if max(ends) > 7200:
        return "Wall time (hours)", 3600
    return ("Wall time (minutes)", 60) if max(ends) > 600 else ("Wall time (seconds)", 1)


def _draw_mean(panel: Any, curve: Curve, style: dict[str, Any]) -> None:
    x, mean, is_whole = curve.x, curve.band.value, curve.seeds == curve.total
    _draw_band(panel, x, curve.band, style)
    marker = "o" if is_whole.sum() == 1 else ""
    panel.plot(x, np.where(is_whole, mean, np.nan), marker=marker, markersize=2.5, **style)
    if not is_whole.all():
        # One more point on each side joins the dots to the line.
        is_dotted = np.convolve(~is_whole, [1, 1, 1])[1:-1] > 0
        panel.plot(x, np.where(is_dotted, mean, np.nan), ":", color=style["color"])
    if len(x) == 1:
        panel.plot(x, np.where(is_whole, np.nan, mean), "o", mfc="none", ms=2.5, c=style["color"])
        panel.vlines(x, curve.band.low, curve.band.high, style["color"], alpha=0.35)


def _draw_band(panel: Any, x: Floats, band: Band, style: dict[str, Any], **more: Any) -> None:
    panel.fill_between(x, band.low, band.high, color=style["color"], alpha=0.15, lw=0, **more)


def _interval_note(estimate: str, lacking: Sequence[Any]) -> str:
    if all(lacking):
        return f"{estimate}. An interval needs {MIN_SEEDS} seeds."
    where = f" where there are {MIN_SEEDS} seeds" if any(lacking) else ""
    return f"{estimate}, with 95% intervals{where}."


def _finish(figure: Any, note: str, styles: Styles) -> Any:
    """Adds the legend and the note under the panels, and makes the figure taller by as much."""
    width, height = figure.get_size_inches()
    inches, margin = figure.dpi_scale_trans, 0.04
    small = {"fontsize": 6, "color": "#555555", "ha": "center", "va": "bottom"}
    text = figure.text(width / 2, margin, _wrapped(note, 1.1 * width), transform=inches, **small)
    below = text.get_window_extent().y1 / figure.dpi
    if styles:
        below = _legend(figure, styles, below).get_window_extent().y1 / figure.dpi
    figure.set_figheight(height + below)
    figure.get_layout_engine().set(rect=(0, below / (height + below), 1, height / (height + below)))
    return figure


def _legend(figure: Any, styles: Styles, bottom: float) -> Any:
    """Has as few rows as fit across the figure."""
    width = figure.get_figwidth()
    lines = [require().lines.Line2D([], [], **style) for style in styles.values()]
    names = [_wrapped(label, width - 0.5) for label in styles]
    place = {"bbox_to_anchor": (width / 2, bottom), "bbox_transform": figure.dpi_scale_trans}
    counts = {math.ceil(len(names) / rows) for rows in range(1, len(names) + 1)}
    for columns in sorted(counts, reverse=True):
        legend = figure.legend(
            lines, names, loc="lower center", ncols=columns, borderaxespad=0.2, **place
        )
        if columns == 1 or legend.get_window_extent().width <= 0.98 * figure.bbox.width:
            break
        legend.remove()
    return legend


def _wrapped(text: str, inches: float) -> str:
    return textwrap.fill(text, max(8, int(inches * _CHARACTERS_PER_INCH)), break_on_hyphens=False)


def _capitalised(title: str) -> str:
    """A metric's key keeps its spelling."""
    return title if "_" in title or "/" in title else title[0].upper() + title[1:]
