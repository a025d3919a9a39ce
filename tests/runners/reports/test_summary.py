"""The table that closes a sweep."""

import re

from runners.sweeps import sweeping
from runners.sweeps.grid import Point
from runners.sweeps.jobs import PlannedRun
from tests.runners.reports.sweeps import write_run


def closing_lines(folder, capsys, cells):
    points = {name: Point(name, (name,)) for name in cells}
    runs = [PlannedRun(point, seed) for point in points.values() for seed in range(3)]
    for run in runs:
        if cell := cells[run.point.name]:
            write_run(folder / run.name, [cell[1] + 11.11 * run.seed], task=cell[0], seed=run.seed)
    sweeping.print_table(folder, runs, {})
    return [re.split(r"\s\s+", line.strip()) for line in capsys.readouterr().out.splitlines()]


def test_points_are_ranked_within_each_task(tmp_path, capsys):
    cells = {"a": ("A-v0", -300), "b": ("B-v0", 20), "c": ("A-v0", 100), "d": ("B-v0", 50)}
    _, *rows, caution = closing_lines(tmp_path, capsys, {**cells, "failed": None})
    assert rows == [
        ["A-v0", "c", "3", "111", "100 to 122"],
        ["A-v0", "a", "3", "-289", "-300 to -278"],
        ["B-v0", "d", "3", "61", "50 to 72"],
        ["B-v0", "b", "3", "31", "20 to 42"],
        ["-", "failed", "0", "-", "-"],
    ]
    assert caution[0].startswith("Caution: With 3 seeds")


def test_one_task_needs_no_column(tmp_path, capsys):
    header, row, _ = closing_lines(tmp_path, capsys, {"a": ("A-v0", 0)})
    assert (header[0], row) == ("Point", ["a", "3", "11", "0 to 22"])
