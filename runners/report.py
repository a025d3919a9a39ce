"""Writes one HTML page that compares runs: curves, final scores and the settings that differ.

python -m runners.report runs/horizon --output=horizon.html

Give any number of folders that hold runs, at any depth, or Dopamine's baseline JSON files.
"""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from absl import flags

from agents.errors import InputError, suggest
from agents.policy import tensor_file
from runners.reports import page
from runners.reports.inputs import find_runs
from runners.reports.study import Study
from runners.reports.tables import TABLES
from runners.support import command

__all__ = ["report", "table"]

Location = str | os.PathLike[str]


def table(inputs: Location | Sequence[Location], name: str = "runs") -> list[dict[str, Any]]:
    """Returns a report's numbers as rows that `pandas.DataFrame` accepts. It needs no plotly.

    Args:
        inputs: Folders that hold runs, or Dopamine's baseline files.
        name: 'runs', 'metrics', 'curves', 'scores', 'improvement', 'profiles' or 'settings'.
    """
    if name not in TABLES:
        raise InputError(f"A report has no table {name!r}. {suggest(name, TABLES)}")
    return list(TABLES[name](Study.of(find_runs(_paths(inputs)))))


def report(inputs: Location | Sequence[Location], output: Location = "report.html") -> Path:
    """Writes the page, and returns its path."""
    paths, file = _paths(inputs), Path(output).expanduser()
    if file.suffix.lower() not in (".html", ".htm") or file.is_dir():
        raise InputError(f"--output must name an .html file, such as report.html, not '{output}'.")
    plotly = page.plotly_script()
    title = ", ".join(dict.fromkeys(path.resolve().name for path in paths))
    text = page.render(Study.of(find_runs(paths)), title, plotly)
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        tensor_file.write_atomically(file, text.encode(errors="replace"))
    except OSError as error:
        raise InputError(
            f"Cannot write {file}: {error.strerror}. Choose another --output."
        ) from None
    return file


def _paths(inputs: Location | Sequence[Location]) -> list[Path]:
    several = [inputs] if isinstance(inputs, str | os.PathLike) else inputs
    return [Path(path).expanduser() for path in several]


def _main(*inputs: str) -> None:
    print(f"The report is in {report(inputs, flags.FLAGS.output)}")


if __name__ == "__main__":
    flags.DEFINE_string("output", "report.html", "The file to write. Default: report.html.")
    command.run(_main, __doc__, takes_arguments=True)
