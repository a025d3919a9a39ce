import numpy as np

from runners.reports import page
from runners.reports.groups import Group
from runners.reports.logged_run import LogColumns, LoggedRun
from runners.reports.study import Study


def study_of(groups, seeds, lines, rare=()):
    steps = np.arange(1.0, lines + 1)
    columns = {"env_steps": steps, "wall_seconds": steps, "eval_return": steps}
    columns["rare"] = np.where(np.isin(steps, rare), steps, np.nan)
    run = LoggedRun("run", "Task-v0", "Agent", LogColumns(columns, frozenset()))
    return Study([Group(str(i), {run.task: [run] * seeds}) for i in range(groups)], [run.task])


def test_the_pairs_grow_linearly_with_many_groups():
    def pairs(groups):
        return len(page.collect(study_of(groups, 1, 1))["comparisons"][0]["improvements"])

    assert pairs(40) == 40 * 39 / 2
    assert pairs(100) - pairs(50) == 50 * page.LEADERS


def test_a_large_study_has_fewer_points_in_each_curve(monkeypatch):
    assert page.collect(study_of(2, 3, 250))["points"] is None
    assert page.collect(study_of(2, 3, 1000))["points"] == 250
    monkeypatch.setattr(page, "_MOST_CURVE_NUMBERS", 7_200)
    data = page.collect(study_of(2, 3, 1000))
    x = data["cells"][0]["means"]["return"]["env_steps"]["x"]
    assert (data["points"], len(x), x[0], x[-1]) == (100, 100, 1, 1000)


def test_thinning_keeps_a_seeds_rare_metric():
    (cell,) = page.collect(study_of(1, 1, 1000, rare=[2, 998]))["cells"]
    (part,) = (own for own in cell["seeds"][0]["parts"] if "rare" in own)
    assert part["env_steps"] == part["rare"] == [2, 998]
