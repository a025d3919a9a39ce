"""Compares runs in an HTML page, or in a paper's figures and tables.

  python -m runners.report runs/horizon --output=horizon.html
  python -m runners.report runs/horizon --output=curves.pdf --output=scores.tex

Give any number of folders that hold runs, at any depth, or Dopamine's baseline JSON files. An
output's suffix chooses a page (.html), a figure (.pdf, .svg, .png) or a table (.tex, .md, .csv).
"""

import contextlib
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from absl import flags

import runners.run_experiment  # noqa: F401 (It registers what an old run's bindings name.)
from agents.errors import InputError, notice, shorten, suggest
from runners.reports import notes
from runners.reports.inputs import find_runs
from runners.reports.outputs import Outputs
from runners.reports.scoring import Step
from runners.reports.search_data import find_searches
from runners.reports.study import Study
from runners.reports.tables import TABLES
from runners.support import command

__all__ = ["report", "table"]

Location = str | os.PathLike[str]


def table(
    inputs: Location | Sequence[Location],
    name: str = "runs",
    *,
    step: int | str | None = None,
    allow_code_change: bool = False,
) -> list[dict[str, Any]]:
    """Returns a report's numbers as rows that `pandas.DataFrame` accepts. It needs no plotly.

    Args:
        inputs: Folders that hold runs, or Dopamine's baseline files.
        name: 'runs', 'metrics', 'curves', 'scores', 'improvement', 'profiles' or 'settings'.
        step: As for `report`.
        allow_code_change: As for `report`.
    """
    if name not in TABLES:
        raise InputError(f"A report has no table {name!r}. {suggest(name, TABLES)}")
    return list(TABLES[name](_study(_paths(inputs), step, allow_code_change)))


def report(
    inputs: Location | Sequence[Location],
    output: Location | Sequence[Location] = "report.html",
    *,
    figure: str | Sequence[str] = (),
    metric: str | None = None,
    axis: str | None = None,
    width: float | None = None,
    rename: Mapping[str, str] | Sequence[str] = (),
    step: int | str | None = None,
    allow_code_change: bool = False,
) -> Path:
    """Writes each output, and returns the path of the first.

    Args:
        inputs: Folders that hold runs, or Dopamine's baseline files.
        output: Pages (.html), figures (.pdf, .svg, .png) and tables (.tex, .md, .csv).
        figure: 'curves' (the default), 'scores' or 'profile'; or one for each figure in `output`.
        metric: What figures and tables show in place of the return, such as 'eval_is_success'.
        axis: The curves' 'env_steps' (the default), 'updates' or 'wall_seconds'.
        width: A figure's, in inches. By default 3.25 for one panel, and 6.75 for several.
        rename: New names for groups by their labels, or strings of the form 'OLD=NEW'.
        step: Where runs are scored: by default at the last step that all of a task's runs have
            reached, and with 'end' each at its own end.
        allow_code_change: Whether runs that differ in your own modules are seeds of one group.
    """
    kinds = [figure] if isinstance(figure, str) else figure
    paths, outputs = _paths(inputs), Outputs(_paths(output), kinds, metric, axis, width)
    title = ", ".join(dict.fromkeys(path.resolve().name for path in paths))
    study = _study(paths, step, allow_code_change).with_searches(find_searches(paths))
    outputs.write(study.with_relative_paths(paths).renamed(rename), title)
    return outputs.files[0]


def _study(paths: list[Path], step: int | str | None, allow_code_change: bool) -> Study:
    checked_step, inputs = _checked_step(step), find_runs(paths)
    for flaw in notes.first_few(inputs.flaws):
        notice(f"not everything could be read. {flaw}")
    return Study.of(inputs, checked_step, allow_code_change)


def _checked_step(step: int | str | None) -> Step:
    if step is None or step == "end":
        return "end" if step else None
    with contextlib.suppress(ValueError, OverflowError):
        if (number := float(str(step).replace(",", ""))) == int(number) > 0:
            return int(number)
    raise InputError(f"--step must be a whole number above 0, or 'end', not {shorten(str(step))}.")


def _paths(locations: Location | Sequence[Location]) -> list[Path]:
    several = [locations] if isinstance(locations, str | os.PathLike) else locations
    return [Path(path).expanduser() for path in several]


def _main(*inputs: str) -> None:
    command.call_with_flags(report, inputs=inputs)
    print(f"The report is in {', '.join(map(str, _paths(flags.FLAGS.output)))}")


if __name__ == "__main__":
    flags.DEFINE_multi_string("output", ["report.html"], "Repeatable. Default: report.html.")
    flags.DEFINE_multi_string("figure", [], "curves (default), scores or profile. Repeatable.")
    flags.DEFINE_string("metric", None, "What figures and tables show. Default: return.")
    flags.DEFINE_string("axis", None, "env_steps (default), updates or wall_seconds.")
    flags.DEFINE_float("width", None, "In inches. Default: 3.25, or 6.75 for several panels.")
    flags.DEFINE_multi_string(
        "rename", [], "A group's label and its new name: OLD=NEW. Repeatable."
    )
    flags.DEFINE_string("step", None, "A step, or end. Default: the last that all have reached.")
    flags.DEFINE_bool("allow_code_change", False, "Pools runs that differ in your own modules.")
    command.run(_main, __doc__, takes_arguments=True)
