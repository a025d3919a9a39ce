"""The table that closes a sweep."""

import re

from runners.report import report
from runners.reports import summary
from runners.reports.inputs import find_runs
from runners.reports.study import Study
from runners.sweeps import sweeping
from runners.sweeps.grid import Point
from runners.sweeps.jobs import PlannedRun
from tests.runners.reports.sweeps import write_run, write_two_agents


def closing_lines(folder, capsys, cells):
    points = {name: Point(name, (name,)) for name in cells}
    runs = [PlannedRun(point, seed) for point in points.values() for seed in range(3)]
    for run in runs:
        if cell := cells[run.point.name]:
            write_run(folder / run.name, [cell[1] + 11.11 * run.seed], task=cell[0], seed=run.seed)
    sweeping.print_table(folder, runs)
    return [re.split(r"\s\s+", line.strip()) for line in capsys.readouterr().out.splitlines()]


def test_points_are_ranked_within_each_task(tmp_path, capsys):
    cells = {"a": ("A-v0", -300), "b": ("B-v0", 20), "c": ("A-v0", 100), "d": ("B-v0", 50)}
    _, *rows, basis, note = closing_lines(tmp_path, capsys, {**cells, "failed": None})
    assert [row[:5] for row in rows] == [
        ["A-v0", "1", "c", "3", "111"],
        ["A-v0", "2", "a", "3", "-289"],
        ["B-v0", "1", "d", "3", "61"],
        ["B-v0", "2", "b", "3", "31"],
        ["-", "-", "failed", "0 of 3", "no score"],
    ]
    assert basis == ["Evaluation return at step 100, from one value of each run."]
    assert "3 missing" in note[0]


def test_one_task_needs_no_column_and_has_the_reports_numbers(tmp_path, capsys):
    header, row, _ = closing_lines(tmp_path, capsys, {"a": ("A-v0", 0)})
    assert header[:2] == ["Rank", "Point"]
    cell = f"| {row[3]} [{row[4].replace(' to ', ', ')}] |"
    assert cell in report(tmp_path, tmp_path / "a.md").read_text()


def test_a_further_column_is_not_repeated_beside_each_tasks_score(tmp_path, capsys):
    study = Study.of(find_runs([write_two_agents(tmp_path)]))
    summary.print_ranking(study, "Trial", {"In the search": {"DQNAgent": "0.12345"}})
    (line,) = (own for own in capsys.readouterr().out.splitlines() if "0.12345" in own)
    assert line.split()[:2] == ["3", "tasks"]
