"""Draws the runs that `learning` and `zoo` keep with --runs: a panel a preset, a line a seed.

It needs matplotlib, which the gymnax extra installs.

    python -m benchmarks.plot runs/results/minatar/* --output=docs/figures/minatar.png
"""

import math
from pathlib import Path
from typing import Any

from absl import flags
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator

from runners.reports.baselines import read_baselines
from runners.reports.logged_run import LoggedRun
from runners.reports.runs import read_run
from runners.support import command

_MOST_COLUMNS = 4


def draw(panel: Any, run: LoggedRun, last_step: float = math.inf, **style: Any) -> None:
    shown = [line for line in run.metrics if line["env_steps"] <= last_step]
    points = [(line["env_steps"], line[run.score_key]) for line in shown]
    panel.plot(*zip(*points, strict=True), marker=".", **style)


def draw_preset(panel: Any, folder: Path) -> None:
    runs = [read_run(path) for path in sorted(folder.iterdir())]
    for run in runs:
        draw(panel, run, zorder=3)
    for run in read_baselines(Path(flags.FLAGS.baselines)).runs if flags.FLAGS.baselines else ():
        if run.agent == f"Dopamine {flags.FLAGS.baseline_agent}":
            draw(panel, run, runs[0].metrics[-1]["env_steps"], color="silver")
    panel.set(title=folder.name, xlabel="env_steps", ylabel=runs[0].score_key)
    panel.xaxis.set(major_formatter=EngFormatter(sep=""), major_locator=MaxNLocator(4))
    panel.grid(alpha=0.3)


def main(*folders: str) -> None:
    rows = -(-len(folders) // _MOST_COLUMNS)
    columns = -(-len(folders) // rows)
    figure = Figure((max(3 * columns, 5), 2.6 * rows), layout="constrained")
    for index, folder in enumerate(folders, 1):
        draw_preset(figure.add_subplot(rows, columns, index), Path(folder))
    figure.savefig(flags.FLAGS.output, dpi=90)


if __name__ == "__main__":
    flags.DEFINE_string("output", None, "The picture to write.", required=True)
    flags.DEFINE_string("baselines", None, "One of Dopamine's baseline files, to draw in grey.")
    flags.DEFINE_string("baseline_agent", "Quantile (JAX)", "Whose runs to take from it.")
    command.run(main, __doc__, takes_arguments=True)
