import itertools

import numpy as np
import pytest

from runners.report import report, table
from runners.reports import figures
from runners.reports.inputs import find_runs
from runners.reports.study import Study
from tests.runners.reports.sweeps import dqn, write_long_labels, write_run, write_two_agents

pytest.importorskip("matplotlib")


@pytest.fixture(scope="module")
def sweep(tmp_path_factory):
    return write_two_agents(tmp_path_factory.mktemp("sweep"))


def drawn(folder, metric="return", **request):
    study = Study.of(find_runs([folder])).scored_by(metric)
    with figures.styled():
        figure = figures.FIGURES[request.get("figure", "curves")](study, figures.Request(**request))
        figure.draw_without_rendering()
    return figure


def heights(band):
    return sorted(set(band.get_paths()[0].vertices[:, 1]))


def test_curves_have_a_panel_for_each_task_with_the_reports_numbers(sweep):
    figure = drawn(sweep, "steps_per_second", axis="wall_seconds")
    assert [panel.get_title() for panel in figure.axes] == ["A-v0", "B-v0", "C-v0"]
    assert [text.get_text() for text in figure.legends[0].texts] == ["DQNAgent", "PPOAgent"]
    first = figure.axes[0]
    assert (first.get_xlabel(), first.get_ylabel()) == ("Wall time (seconds)", "steps_per_second")
    assert "Dotted where" in figure.texts[0].get_text()

    panel = drawn(sweep).axes[1]
    wanted = {"group": "PPOAgent", "task": "B-v0", "metric": "return", "axis": "env_steps"}
    rows = [row for row in table(sweep, "curves") if wanted.items() <= row.items()]
    assert panel.lines[1].get_xydata().tolist() == [[row["x"], row["mean"]] for row in rows]
    assert heights(panel.collections[1]) == sorted({r[k] for r in rows for k in ("low", "high")})


def test_scores_and_profiles_are_across_tasks_with_the_reports_numbers(sweep):
    (panel,) = drawn(sweep, figure="scores").axes
    rows = [row for row in table(sweep, "scores") if row["unit"] != "return"]
    assert [label.get_text() for label in panel.get_yticklabels()] == [r["group"] for r in rows]
    for row, point, bar in zip(rows, panel.lines, panel.collections, strict=True):
        assert point.get_xdata() == [row["iqm"]]
        assert bar.get_segments()[0][:, 0].tolist() == [row["low"], row["high"]]

    (panel,) = drawn(sweep, figure="profile").axes
    rows = [row for row in table(sweep, "profiles") if row["unit"] != "return"]
    points = np.concatenate([line.get_xydata() for line in panel.lines])
    assert points.tolist() == [[row["threshold"], row["share_above"]] for row in rows]


@pytest.mark.parametrize("kind", ["curves", "scores"])
def test_twelve_long_labels_fit_a_column(kind, tmp_path):
    figure = drawn(write_long_labels(tmp_path), figure=kind)
    (panel,) = figure.axes
    labels = figure.legends[0].texts if figure.legends else panel.get_yticklabels()
    boxes = [own.get_window_extent() for own in (*labels, *figure.texts, panel.xaxis.label, panel)]
    assert len(labels) == 12 and figure.get_figwidth() == 3.25
    assert all(figure.bbox.contains(*corner) for box in boxes for corner in box.corners())
    assert not any(a.overlaps(b) for a, b in itertools.combinations(boxes, 2))
    if figure.legends:
        lines = figure.legends[0].get_lines()
        assert len({(line.get_color(), line.get_linestyle()) for line in lines}) == 12


def test_of_too_many_groups_the_best_are_drawn(tmp_path):
    for index in range(22):
        write_run(tmp_path / str(index), [index], dqn(f"Agent{index}"))
    figure = drawn(tmp_path)
    names = [text.get_text() for text in figure.legends[0].texts]
    assert names == [f"Agent{index}" for index in range(21, 0, -1)]
    assert "the best 21 of 22 groups" in " ".join(figure.texts[0].get_text().split())


def test_the_last_bits_of_a_layout_change_no_file(sweep, tmp_path, monkeypatch):
    def nudged(study, request):
        figure = figures.draw_scores(study, request)
        engine = figure.get_layout_engine()
        engine.set(rect=np.add(engine.get()["rect"], 1e-14))
        return figure

    plain = report(sweep, tmp_path / "a.svg", figure="scores").read_bytes()
    monkeypatch.setitem(figures.FIGURES, "scores", nudged)
    assert report(sweep, tmp_path / "b.svg", figure="scores").read_bytes() == plain


def test_names_stay_text_and_the_same_runs_give_the_same_file(tmp_path):
    run = write_run(tmp_path / "run", agent=dqn(r"_a $\nothing$ 5%"), task="$_$-v0")
    first, second = tmp_path / "a.svg", tmp_path / "b.svg"
    report(run, [first, second], width=4)
    svg = first.read_text()
    assert svg == second.read_text() and 'width="288pt"' in svg
    assert r"<!-- _a $\nothing$ 5% -->" in svg and "<text" not in svg
