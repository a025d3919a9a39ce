import csv
import itertools
import json
import re
import shutil
from xml.etree import ElementTree

import pytest

from runners.report import report
from runners.reports.statistics import Estimate
from tests.release.searches import SEARCHES
from tests.runners.reports import browser, firefox
from tests.runners.reports.sweeps import (
    dqn,
    published_baselines,
    write_baselines,
    write_long_labels,
    write_run,
    write_seeds,
    write_two_agents,
)

pytest.importorskip("plotly")

MARKUP = '=1+1, </script><b id="injected">%{x} & "é"</b>'
BOX = "({...e.getBoundingClientRect().toJSON(), text: e.textContent})"
GROUP = "DQNAgent, Adam.learning_rate=1"


@pytest.fixture(scope="module")
def chromium():
    if browser.CHROMIUM is None:
        pytest.skip("Chromium is not installed.")
    with browser.chromium() as page:
        yield page


@pytest.fixture(scope="module")
def two_agents(tmp_path_factory):
    folder = tmp_path_factory.mktemp("two_agents")
    return report(write_two_agents(folder / "sweep"), [folder / "page.html", folder / "scores.csv"])


@pytest.fixture(scope="module")
def long_labels(tmp_path_factory):
    folder = tmp_path_factory.mktemp("long_labels")
    return report(write_long_labels(folder / "sweep"), folder / "page.html")


@pytest.fixture
def page(chromium, two_agents):
    chromium.open(two_agents)
    yield chromium
    assert chromium.errors() == []


@pytest.fixture(scope="module")
def search_page(tmp_path_factory):
    folder = tmp_path_factory.mktemp("search")
    return report(write_search(folder / "search"), folder / "page.html")


def write_search(folder):
    """It has two tasks. Trial 0 stopped, 1 and 3 finished, and 2 failed after the best first score.

    The search's scores run from 0 to 100 on A-v0, and are ten times those on B-v0.
    """
    tasks = {"A-v0": 1, "B-v0": 10}

    def write_runs(name, scores, first_seed, **settings):
        for (task, factor), (seed, score) in itertools.product(tasks.items(), enumerate(scores)):
            path, seed = folder / name / task, first_seed + seed
            write_run(path / f"seed_{seed}", [factor * score] * 3, dqn(**settings), task, seed)
            lines = f"Adam.learning_rate = {settings['learning_rate']}\nDQNAgent.name = 'a'\n"
            (path / f"seed_{seed}/config.gin").write_text(lines)
        return [[factor * score for score in scores] for factor in tasks.values()]

    def trial(number, rate, name, state, *scores):
        write_runs(f"trial_00{number}", scores[-1:], 0, learning_rate=rate)
        by_rung = [[[factor * score] for factor in tasks.values()] for score in scores]
        results = [
            {"round": i, "steps": 100 * (1 + 2 * i), "scores": own, "training_returns": own}
            for i, own in enumerate(by_rung)
        ]
        values = {"Adam.learning_rate": repr(rate), "DQNAgent.name": name}
        return {"number": number, "values": values, "state": state, "results": results, "cause": ""}

    def finalist(number, name, rate, scores):
        scores = write_runs(f"fresh/{name}", scores, 1, learning_rate=rate)
        return {"number": number, "scores": scores, "cause": ""}

    record = {
        "kind": "levodopa search",
        "format_version": 3,
        "space": {"Adam.learning_rate": "log(1e-05, 0.1)", "DQNAgent.name": f"[{MARKUP}, 'b']"},
        "tasks": list(tasks),
        "seeds": [0],
        "rungs": [1, 3],
        "runs_in_batch": 1,
        "rounds": 2,
        "trials": [
            trial(0, 1e-5, MARKUP, "stopped", 0),
            trial(1, 1e-3, "'b'", "finished", 20, 50),
            trial(2, 0.1, "'b'", "failed", 100),
            trial(3, 0.01, "'b'", "finished", 10, 40),
        ],
        "fresh_seeds": [1, 2, 3],
        "finalists": [
            finalist(3, "trial_003", 0.01, [80, 90, 100]),
            finalist(1, "trial_001", 1e-3, [30, 40, 50]),
            finalist(None, "start", 0.00025, [0, 10, 20]),
        ],
    }
    (folder / "search.json").write_text(json.dumps(record))
    return folder


def column(page, card, number):
    return page.each(f"#{card} tbody td:nth-child({number})")


def ranges(page, axis="x"):
    plots = "#returns .js-plotly-plot, #metrics .js-plotly-plot, #throughput .js-plotly-plot"
    return page.each(plots, f"e.layout.{axis}axis.range")


def charts(page):
    return page.each("figure:has(.nsewdrag)", "e.id")


def plotted(page, card, expression="e.data.map(trace => [trace.x, trace.y])"):
    (found,) = page.each(f"#{card} .js-plotly-plot", expression)
    return found


def zoom(page, card, x=None, y=None):
    """Drags across these values of the axes. A drag along one axis leaves the other as it is."""

    def shares(axis, ends):
        low, high = plotted(page, card, f"e.layout.{axis}axis.range")
        return [(end - low) / (high - low) for end in ends] if ends else [0.5, 0.5]

    page.drag(f"#{card} .nsewdrag", *shares("x", x), heights=[1 - own for own in shares("y", y)])


def overlap(a, b):
    across = min(a["right"], b["right"]) - max(a["left"], b["left"])
    return min(across, min(a["bottom"], b["bottom"]) - max(a["top"], b["top"])) > 1


def assert_texts_are_whole_and_apart(page, holder, fewest):
    frame = page.each(holder, BOX)[0]
    boxes = [box for box in page.each(f"{holder} text", BOX) if box["width"]]
    assert len(boxes) >= fewest
    for box in boxes:
        assert frame["left"] - 1 <= box["left"] and box["right"] <= frame["right"] + 1
        assert frame["top"] - 1 <= box["top"] and box["bottom"] <= frame["bottom"] + 1
    pairs = itertools.combinations(boxes, 2)
    assert [(a["text"], b["text"]) for a, b in pairs if overlap(a, b)] == []


def saved_rows(page, card):
    text = page.download(f"#{card} [name=CSV]")[1].decode("utf-8-sig")
    return list(csv.reader(text.splitlines()))


def test_the_page_works_offline_in_a_browser(chromium, tmp_path):
    sweep, page = tmp_path / "sweep", chromium
    write_seeds(sweep / "a", [0, 3, 9], task="Pong", agent=dqn(learning_rate=1))
    write_seeds(sweep / "b", [-5, -5], task="Pong", agent=dqn(learning_rate=2))
    write_seeds(sweep / "c", [14.6], task="Pong", agent=dqn(MARKUP))
    write_run(sweep / "d", [], task="Pong", agent=dqn(learning_rate=2), seed=2)
    file = report(sweep, tmp_path / "page.html")
    page.open(file)

    assert page.text("#summary") == "7 runs in 3 groups on 1 task · no score: 1"
    assert "2 of 3 have too few seeds" in page.text("#iqm .note")
    assert MARKUP in page.text("#groups")
    assert page.text("#iqm .ytick").replace(" ", "") == MARKUP.replace(" ", "")
    assert page.evaluate("document.querySelector('#injected, .modebar-btn')") is None
    assert [[*row[:3], row[5]] for row in saved_rows(page, "scores")[1:]] == [
        ["1", f"'{MARKUP}", "14.6", "1"],
        ["2", GROUP, "4", "3"],
        ["3", "DQNAgent, Adam.learning_rate=2", "-5", "2 of 3"],
    ]

    page.choose("#champion", GROUP)
    assert [row[1] for row in saved_rows(page, "improvement")[1:]] == ["0", "1"]

    page.click("#human")
    means = [float(row[3]) for row in saved_rows(page, "returns") if row[0] == GROUP]
    assert means == pytest.approx([(4 + 20.7) / (14.6 + 20.7)] * 3)

    page.click("#seeds")
    names = page.evaluate("document.querySelector('#returns .js-plotly-plot').data.map(t=>t.name)")
    assert "sweep/a/seed_2" in names

    page.click("#groups button:last-child")
    svg = page.download("#returns [name=SVG]")[1].decode()
    assert GROUP in svg and "injected" not in svg
    assert page.download("#iqm [name=PNG]")[1].startswith(b"\x89PNG")

    page.choose("#axis", "wall_seconds")
    assert page.text("#throughput .xtitle") == "wall time (seconds)"
    assert page.errors() == []
    assert page.requests() == [file.as_uri()]


def test_a_run_that_has_logged_nothing_has_a_page(chromium, tmp_path):
    chromium.open(report(write_run(tmp_path / "run", []), tmp_path / "page.html"))
    assert "no score: 1" in chromium.text("#summary")
    assert "has logged this" in chromium.text("#returns")
    assert chromium.errors() == []


def test_an_offline_run_is_drawn_against_its_updates(chromium, tmp_path):
    metrics = write_run(tmp_path / "run", [1.0, 2.0]) / "metrics.jsonl"
    metrics.write_text(metrics.read_text().replace('"env_steps"', '"env_steps": 0, "updates"'))
    chromium.open(report(tmp_path / "run", tmp_path / "page.html"))
    header, *rows = saved_rows(chromium, "returns")
    assert [row[2:4] for row in (header, *rows)] == [
        ["updates", header[3]],
        ["100", "1"],
        ["200", "2"],
    ]
    assert "updates" in chromium.text("#returns .xtitle")


def test_the_menus_and_the_figures_agree_after_back(page):
    page.choose("#task", "B-v0")
    page.choose("#axis", "wall_seconds")
    page.choose("#metric", "train_return")
    page.click("#seeds")
    page.click("#groups button")
    page.leave_and_go_back()
    menus = page.each("#task, #axis, #metric, #comparison", "e.value")
    assert menus == ["B-v0", "wall_seconds", "train_return", "B-v0: return"]
    assert page.each("#seeds", "e.checked") == [True]
    assert page.each("#groups button", "e.ariaPressed") == ["false", "true"]
    assert page.text("#returns h3") == "Evaluation return on B-v0"
    assert page.each("#metrics .xtitle, #metrics .ytitle") == ["wall time (seconds)", menus[2]]
    assert page.each("#returns .js-plotly-plot", "e.data.length") == [4 + 2]
    assert column(page, "scores", 2) == ["PPOAgent"]


def test_what_is_saved_stands_alone_and_is_what_is_drawn(page):
    page.choose("#task", "B-v0")
    name, svg = page.download("#returns [name=SVG]")
    assert name == "evaluation-return-on-b-v0-by-environment-steps.svg"
    assert all(text in svg for text in (b"on B-v0", b"95% interval", b"DQNAgent", b"PPOAgent"))
    assert page.download("#iqm [name=CSV]")[0] == "iqm-of-the-evaluation-return-on-b-v0.csv"
    for card in ("returns", "metrics", "throughput", "iqm", "profiles", "improvement", "scores"):
        header, *rows = saved_rows(page, card)
        assert {row[header.index("task")] for row in rows} == {"B-v0"}

    page.click("#seeds")
    header, *rows = saved_rows(page, "returns")
    assert header == ["group", "task", "env_steps", "Evaluation return", "seed", "run"]
    ends = {row[4]: row[3] for row in rows if row[0] == "DQNAgent" and row[2] == "500"}
    assert ends == {"": "-80.834", "0": "-100", "1": "-88.889", "2": "-77.778", "3": "-56.667"}


def test_a_runs_row_opens_its_settings_and_the_table_sorts_and_filters(page):
    page.click("#runs th [name=score]")
    scores = [float(text) for text in column(page, "runs", 4)]
    assert len(scores) == 24 and scores == sorted(scores)
    page.click("#runs th [name=score]")
    assert column(page, "runs", 4)[0] == "443.3"

    page.choose("#filter", "ppo learning_rate = 2.5e-1")
    assert column(page, "runs", 2) == ["B-v0"] * 4
    page.click("#runs tbody tr")
    settings = {"Adam.learning_rate = 0.25", "PPOAgent.gamma = 0.99", "Runner.seed = 3"}
    assert settings <= set(page.each("#runs .details li"))


def test_every_part_follows_a_zoom_a_hidden_group_and_a_task(page):
    whole = ranges(page)
    page.drag("#metrics .nsewdrag", 0.5, 0.9)
    zoomed = ranges(page)
    assert zoomed == [zoomed[0]] * 3 and 200 < zoomed[0][0] < zoomed[0][1] < 500

    page.choose("#metric", "train_return")
    page.click("#groups button:last-child")
    page.choose("#task", "B-v0")
    assert ranges(page) == zoomed and page.text("#metrics .ytitle") == "train_return"
    assert {row[2] for row in saved_rows(page, "returns")[1:]} == {"300", "400"}
    assert page.each("#iqm .ytick") == column(page, "scores", 2) == ["DQNAgent"]
    assert column(page, "scores", 3) == ["-83"]
    assert (column(page, "runs", 1), column(page, "runs", 2)) == (["DQNAgent"] * 4, ["B-v0"] * 4)

    page.click("#groups button:last-child")
    page.choose("#comparison", "A-v0: return")
    assert page.text("#returns h3") == "Evaluation return on A-v0"
    page.choose("#metric", "loss")
    page.drag("#returns .nsewdrag", 0.5, 0.5, clicks=2)
    assert ranges(page) == whole


def test_the_page_has_the_digits_of_a_papers_table(page, two_agents):
    text = two_agents.with_name("scores.csv").read_text("utf-8-sig")
    rows = list(csv.DictReader(text.splitlines()))
    for task in ("All tasks", "A-v0"):
        assert sorted(page.each("#scores tbody tr", "e.innerText.split('\\t').slice(1, 5)")) == [
            [row["group"], *(row[task + part] for part in ("", " low", " high"))] for row in rows
        ]
        page.choose("#task", "A-v0")
    assert page.each("#scores tbody tr:first-child td")[2] == "417"

    for estimate in ([456.789, 412.345, 498.765], [51234, 48123, 60012], [-0.001, -0.25, 0.3]):
        assert (
            page.evaluate(f"estimateCells({estimate}).map(textOf)") == Estimate(*estimate).texts()
        )


def test_the_keyboard_alone_reaches_every_value(page):
    def tab_to(selector):
        for _ in range(100):
            page.press("Tab", 9)
            if page.evaluate(f"document.activeElement.matches({selector!r})"):
                return page.press("Enter", 13)
        pytest.fail(f"Tab does not reach {selector}.")

    tab_to("#returns [name=Table]")
    assert page.each("#returns tbody tr:last-child td")[:3] == ["PPOAgent", "500", "419"]
    tab_to("#returns th [name$=return]")
    page.press("Enter", 13)
    assert column(page, "returns", 3)[0] == "419"
    for card in ("metrics", "throughput", "iqm", "profiles", "improvement"):
        page.click(f"#{card} [name=Table]")
        assert "PPOAgent" in page.text(f"#{card} table")
    tab_to("#runs td button")
    assert page.each("#runs .details li")


def test_nothing_is_cut_off_in_a_narrow_window(chromium, long_labels):
    chromium.open(long_labels, width=400)
    assert chromium.evaluate("document.documentElement.scrollWidth") == 400
    for box in chromium.each("h3, select, figcaption button:not([hidden])", BOX):
        assert box["right"] <= 400 and box["width"] > 25
    assert min(chromium.each("select", "e.offsetWidth")) > 80
    assert chromium.each("h3", "e.scrollWidth - e.clientWidth") == [0] * 8
    assert chromium.each("#groups", "e.scrollHeight - e.clientHeight") == [0]
    for card in ("returns", "metrics", "iqm", "improvement"):
        assert_texts_are_whole_and_apart(chromium, f"#{card} .plot", fewest=5)


def test_twelve_long_labels_stay_apart_in_a_saved_figure(chromium, long_labels, tmp_path):
    chromium.open(long_labels)
    cards = "returns", "iqm", "improvement"
    saved = [chromium.download(f"#{card} [name=SVG]")[1] for card in cards]
    # A PNG is this drawing, at twice its size.
    png = chromium.download("#iqm [name=PNG]")[1]
    assert b'height="%d"' % (int.from_bytes(png[20:24]) // 2) in saved[1][:300]
    for card, svg in zip(cards, saved, strict=True):
        (file := tmp_path / f"{card}.svg").write_bytes(svg)
        chromium.load("Page.navigate", url=file.as_uri())
        assert_texts_are_whole_and_apart(chromium, ".main-svg", fewest=12)


def test_a_diverged_run_and_a_tie_reach_every_figure_and_file(chromium, tmp_path):
    sweep = write_two_agents(tmp_path / "sweep")
    write_run(sweep / "stale", [1, 2, None, None, None], task="A-v0", seed=9)
    for name in ("DQNAgent", "PPOAgent"):
        write_seeds(sweep / name, [7, 7], task="Tied-v0", agent=dqn(name))
    chromium.open(report(sweep, tmp_path / "page.html"))
    assert "All runs tie on Tied-v0" in chromium.text("#cautions")
    assert chromium.text("#scope") == "A-v0, B-v0, C-v0."
    assert "diverged: 1" in chromium.text("#summary")

    chromium.choose("#task", "A-v0")
    for card in ("returns", "iqm", "profiles", "improvement"):
        assert b"4 of 5" in chromium.download(f"#{card} [name=SVG]")[1]
    for card in ("iqm", "profiles", "improvement", "scores"):
        header, *rows = saved_rows(chromium, card)
        assert {row[header.index("runs")] for row in rows if "DQNAgent" in row} == {"4 of 5"}
    assert [row[-2:] for row in saved_rows(chromium, "returns") if "DQNAgent" in row][-1] == [
        "4",
        "5",
    ]

    chromium.choose("#task", "Tied-v0")
    assert column(chromium, "scores", 1) == ["=1", "=1"]
    assert [row[0] for row in saved_rows(chromium, "scores")[1:]] == ["1=", "1="]


def test_of_many_groups_any_is_compared_with_the_leaders(chromium, tmp_path):
    for index in range(41):
        write_run(tmp_path / "sweep" / str(index), [index], dqn(learning_rate=index))
    chromium.open(report(tmp_path / "sweep", tmp_path / "page.html"))
    assert column(chromium, "scores", 3) == [str(40 - place) for place in range(12)]
    chromium.click("#groups [value='Adam.learning_rate=0']")
    chromium.click("#groups [value='Adam.learning_rate=1']")
    chromium.choose("#champion", "Adam.learning_rate=0")
    assert [row[1] for row in saved_rows(chromium, "improvement")[1:]] == ["0"] * 12
    assert "compared only with the best 12" in chromium.text("#improvement .note")


def test_dopamines_published_files_have_a_page(chromium, tmp_path):
    chromium.open(report(published_baselines(), tmp_path / "page.html"))
    assert chromium.text("#summary") == "60 runs in 6 groups on 2 tasks"
    assert chromium.text("#iqm .xtitle") == "human-normalised score"
    assert len(saved_rows(chromium, "returns")) == 1 + 6 * 199
    assert chromium.errors() == []


@pytest.mark.skipif(firefox.FIREFOX is None, reason="Firefox is not installed.")
def test_the_page_works_in_firefox(two_agents):
    shown = """return [
        ...["#task", "#comparison"].map((menu) => document.querySelector(menu).value),
        ...["#returns h3", "#iqm .ytick"].map((part) => document.querySelector(part).textContent),
        document.querySelectorAll(".js-plotly-plot .main-svg .cartesianlayer").length,
    ]"""
    with firefox.firefox() as call:

        def wait_for(selector):
            return call("WebDriver:FindElement", using="css selector", value=selector).popitem()[1]

        call("WebDriver:Navigate", url=two_agents.as_uri())
        call("WebDriver:ElementClick", id=wait_for("#task [value=B-v0]"))
        call("WebDriver:Navigate", url="about:blank")
        call("WebDriver:Back")
        wait_for("body[aria-busy=false]")
        found = call("WebDriver:ExecuteScript", script=shown, args=[])
    assert found == ["B-v0", "B-v0: return", "Evaluation return on B-v0", "DQNAgent", 6]


def test_a_swipe_over_any_chart_scrolls_the_page(chromium, search_page):
    chromium.open(search_page, 400, 700, is_phone=True)
    cards = charts(chromium)
    assert len(cards) == 9
    before = chromium.each(".js-plotly-plot", "[e.layout.xaxis.range, e.layout.yaxis.range]")
    for card in cards:
        assert chromium.swipe(f"#{card} .nsewdrag", (0.4, 0.6), (0.9, 0.1)) > 40
    assert chromium.swipe("#returns .nsdrag", (0.5, 0.5), (0.9, 0.1)) > 40
    chromium.swipe("#returns .nsewdrag", (0.2, 0.8), (0.5, 0.5))
    after = chromium.each(".js-plotly-plot", "[e.layout.xaxis.range, e.layout.yaxis.range]")
    assert after == before

    chromium.tap("#iqm .point")
    assert chromium.text("#iqm .hovertext").startswith("0.9") and chromium.errors() == []


def test_a_runs_text_can_be_selected_and_its_folder_is_among_its_settings(page):
    def selected():
        return page.evaluate("getSelection().toString()").strip()

    folder, row = "sweep/A-v0/DQNAgent/0", "#runs tbody tr:first-child"
    page.drag(f"{row} td:last-child", 0.02, 0.98)
    assert selected() == folder and not page.each("#runs .details")
    page.drag(f"{row} td:first-child", 0.4, 0.4, clicks=2)
    assert selected() == "DQNAgent" and not page.each("#runs .details")

    page.mouse_click(f"{row} td:nth-child(4)")
    assert f"Folder: {folder}" in page.each("#runs .details li")
    page.drag("#runs .details li", 0.001, 0.9)
    assert selected() == f"Folder: {folder}"
    page.mouse_click(f"{row} button")
    assert not page.each("#runs .details")


def test_a_zoomed_curve_saves_what_is_drawn(page):
    """DQN's mean goes from 0 over 50 to 119, and PPO's from 0 over 200 to 419."""

    def saved(x=None, y=None):
        page.click("#unzoom")
        zoom(page, "returns", x, y)
        return [(row[0][:3], int(row[2])) for row in saved_rows(page, "returns")[1:]]

    assert saved(x=(220, 280)) == [("DQN", 200), ("DQN", 300), ("PPO", 200), ("PPO", 300)]
    assert saved(y=(300, 440)) == [("PPO", 300), ("PPO", 400), ("PPO", 500)]
    assert saved(y=(260, 340)) == [("PPO", 200), ("PPO", 300)]
    assert saved(x=(210, 290), y=(20, 150)) == [("DQN", 200), ("DQN", 300)]
    assert saved(x=(320, 480), y=(200, 300)) == []

    page.click("#seeds")
    assert saved(y=(300, 440)).count(("PPO", 400)) == 1 + 3
    page.click("#returns [name=Table]")
    assert set(column(page, "returns", 1)) == {"PPOAgent"}
    assert "values in view" in page.text("#returns .note")


def test_every_other_zoomed_figure_saves_what_is_drawn(chromium, search_page):
    def saved(card, number, **ends):
        zoom(chromium, card, **ends)
        return [row[number] for row in saved_rows(chromium, card)[1:]]

    chromium.open(search_page)
    assert saved("iqm", 0, x=(0.8, 0.95)) == ["trial_003"]
    assert saved("improvement", 0, x=(0.05, 0.15)) == []
    zoom(chromium, "profiles", x=(0.55, 0.75), y=(0.6, 1.02))
    low, high = (float(row[1]) for row in saved_rows(chromium, "profiles") if row[0] == "trial_003")
    assert low < 0.55 and high == 0.8
    assert saved("search0-0", 0, x=(-3.5, -2.5)) == ["trial_001"]
    assert saved("search0-1", 0, y=(0.3, 0.45)) == ["trial_003"]
    assert saved("search0-progress", 0, x=(600, 810), y=(0.3, 0.51)) == ["800"]


def test_minutes_on_the_axis_are_minutes_in_the_file(chromium, tmp_path):
    run = write_run(tmp_path / "run", [1, 2, 3], seed=299)  # An iteration takes five minutes.
    chromium.open(report(run, tmp_path / "page.html"))
    chromium.choose("#axis", "wall_seconds")
    assert chromium.text("#returns .xtitle") == "wall time (minutes)"
    for card in ("returns", "throughput"):
        assert [row[2] for row in saved_rows(chromium, card)] == ["wall_minutes", "5", "10", "15"]
    zoom(chromium, "returns", x=(8, 12))
    assert [row[2] for row in saved_rows(chromium, "returns")[1:]] == ["10"]


def test_a_filter_finds_runs_by_whatever_the_page_shows(chromium, tmp_path):
    sweep, page = tmp_path / "my sweep", chromium
    for rate, seed in itertools.product((1, 10), (1, 10)):
        write_run(sweep / f"rate={rate}/seed_{seed}", [1] * 3, dqn(learning_rate=rate), seed=seed)
    write_run(sweep / "short", [1], dqn("PPOAgent"), "Acrobot-v1")
    write_run(sweep / "empty", [], dqn("PPOAgent"), "Acrobot-v1", seed=2)
    page.open(report(sweep, tmp_path / "page.html"))
    page.choose("#task", "CartPole-v1")
    page.click("#groups [value=PPOAgent]")
    page.click(f"#groups [value={GROUP!r}]")

    first, others = ["rate=1/seed_1", "rate=1/seed_10"], ["empty", "short"]
    whole = [*first, "rate=10/seed_1", "rate=10/seed_10"]
    for texts, folders in (
        (["task=CartPole-v1", "Task = 'cartpole-v1'", "complete", "status=complete"], whole),
        (["task=Acrobot-v1", "task=acro", "PPOAgent", "group=PPOAgent", "acrobot ppo"], others),
        (["no score", "status=no score", "ppo no score", "seed=2"], ["empty"]),
        (["incomplete", "status=incomplete", "env_steps=100"], ["short"]),
        ([GROUP, f"group={GROUP}", "learning_rate=1.0", "rate=1/", f"{sweep}/rate=1"], first),
        (["rate=1/seed_1", "./my sweep/rate=1/seed_1/", "run=my sweep/rate=1/seed_1"], first[:1]),
        ([f"{sweep}/rate=1/seed_1/config.gin", "my sweep\\rate=1\\seed_1"], first[:1]),
        (["gamma=0.9", "task=Pong", "elsewhere/seed_1", "constructor=1"], []),
    ):
        for text in texts:
            page.choose("#filter", text)
            found = page.each("#runs tbody td:last-child")
            assert sorted(found) == [f"my sweep/{own}" for own in folders], text
    assert page.errors() == []


@pytest.mark.parametrize("width", [1280, 400])
def test_a_table_opens_in_view(chromium, two_agents, width):
    chromium.open(two_agents, width, 700)
    for card in charts(chromium):
        chromium.mouse_click(f"#{card} [name=Table]", block="end")
        box = chromium.box(f"#{card} .values")
        assert 0 <= box["top"] < box["bottom"] <= 700 and box["right"] <= width, card


def test_a_double_click_on_any_curve_resets_them_all(page):
    whole = ranges(page), ranges(page, "y")
    for card in ("throughput", "metrics", "returns"):
        for zoomed in ("returns", "throughput"):
            page.drag(f"#{zoomed} .nsewdrag", 0.3, 0.8, heights=(0.2, 0.8))
        assert ranges(page, "y")[0] != whole[1][0]
        page.mouse_click(f"#{card} .nsewdrag", clicks=2)
        assert (ranges(page), ranges(page, "y")) == whole


def test_no_table_cuts_a_number_on_a_phone(chromium, long_labels, search_page):
    for file in (long_labels, search_page):
        chromium.open(file, 400, is_phone=True)
        for card in charts(chromium):
            chromium.click(f"#{card} [name=Table]")
        cut = """[...e.querySelectorAll("td")].filter((cell) => {
            const text = document.createRange();
            text.selectNodeContents(cell);
            const isBroken = Number(cell.textContent) && text.getClientRects().length > 1;
            return isBroken || text.getBoundingClientRect().right > e.getBoundingClientRect().right;
        }).map((cell) => cell.textContent)"""
        found = chromium.each(".values:has(td)", cut)
        assert len(found) >= 8 and not any(found), found


def test_an_atari_report_compares_training_returns_with_the_baselines(chromium, tmp_path):
    (baselines := tmp_path / "baselines").mkdir()
    for game, unit in (("Pong", 1), ("Breakout", 10)):
        write_seeds(tmp_path / "runs" / game, [unit, 2 * unit, 3 * unit], task=game)
        curves = [[-unit, unit * seed] for seed in range(5)]
        write_baselines(baselines / f"{game.lower()}.json", DQN=curves, Rainbow=curves[::-1])
    for log in tmp_path.rglob("metrics.jsonl"):
        log.write_text(
            re.sub(r'(?<="env_steps": )(\d)00', lambda n: f"{int(n[1]) * 250_000}", log.read_text())
        )
    page = chromium
    page.open(report([tmp_path / "runs", baselines], tmp_path / "page.html"))
    assert page.text("#summary") == "26 runs in 3 groups on 2 tasks"
    assert page.text("#iqm .xtitle") == "human-normalised score"
    assert "Training return at step 500,000" in page.text("#iqm .note")

    page.choose("#task", "Pong")
    assert page.text("#returns .ytitle") == page.text("#iqm .xtitle") == "Training return"
    last = {row[0]: row[2:4] for row in saved_rows(page, "returns")[1:]}
    assert last["DQNAgent"] == ["750000", "-1"] and last["Dopamine Rainbow"] == ["500000", "2"]
    assert column(page, "scores", 1) == ["=1", "=1", "3"]
    page.choose("#metric", "eval_return")
    assert {row[0] for row in saved_rows(page, "metrics")[1:]} == {"DQNAgent"}

    page.click("#groups [value=DQNAgent]")
    page.click("#human")
    header, *rows = saved_rows(page, "returns")
    assert header[3] == page.text("#returns .ytitle") == "Human-normalised training return"
    assert float(rows[-1][3]) == pytest.approx((2 + 20.7) / (14.6 + 20.7))
    page.click("#runs tbody tr")
    assert "A published baseline has no settings." in page.each("#runs .details li")
    assert page.errors() == []


def test_every_score_figure_and_file_says_what_its_scores_are(page):
    page.choose("#task", "B-v0")
    assert page.text("#returns .ytitle") == "Evaluation return"
    header, *rows = saved_rows(page, "scores")
    basis = rows[0][header.index("basis")]
    assert basis == "Evaluation return at step 500, averaged from step 300 to 500."
    for card in ("iqm", "profiles", "improvement", "scores"):
        header, *rows = saved_rows(page, card)
        assert basis in page.text(f"#{card} .note") and rows[0][header.index("basis")] == basis
    for card in ("iqm", "profiles", "improvement"):
        svg = ElementTree.fromstring(page.download(f"#{card} [name=SVG]")[1])
        assert basis.replace(" ", "") in "".join(svg.itertext()).replace(" ", "")


def test_a_search_names_its_winner_and_its_start(chromium, search_page):
    chromium.open(search_page)
    assert "trial_003 wins" in chromium.text("#search0")
    _, *rows = saved_rows(chromium, "search0-finalists")
    assert [row[0] for row in rows] == ["trial_003", "trial_001", "start"]
    assert rows[0][1:2] + rows[0][4:8] == ["0.9", "1", "6", "90", "900"]
    assert rows[2][-3:-1] == ["0.00025", "'a'"]
    assert plotted(chromium, "search0-progress") == [[[400, 800], [0.2, 0.5]]]
    assert plotted(chromium, "search0-0") == [[[1e-5], [0]], [[1e-3, 0.01], [0.5, 0.4]]]
    assert plotted(chromium, "search0-0", "e.layout.xaxis.type") == "log"
    assert "1 failed trial" in chromium.text("#search0-0 .note")
    ticks = "".join(chromium.each("#search0-1 .xtick text"))
    assert MARKUP.replace(" ", "") in ticks.replace(" ", "") and not chromium.each("#injected")
    assert chromium.errors() == []


def test_a_stored_search_has_its_starting_values_too(chromium, tmp_path):
    chromium.open(report(shutil.copytree(SEARCHES / "v2", tmp_path / "v2"), tmp_path / "page.html"))
    assert "start wins on fresh seeds, in a tie with trial_000" in chromium.text("#search0")
    start = chromium.each("#search0-finalists tbody tr:first-child td")
    assert [start[0], *start[-2:]] == ["start", "0.00025", "0.99"]


def test_a_hidden_group_or_rung_leaves_a_searchs_figures_and_files(chromium, search_page):
    def trials(card):
        return [row[0] for row in saved_rows(chromium, f"search0-{card}")[1:]]

    chromium.open(search_page)
    chromium.mouse_click("#groups [value=trial_001]")
    assert trials("finalists") == ["trial_003", "start"]
    assert trials(0) == trials(1) == ["trial_000", "trial_003"]
    assert plotted(chromium, "search0-0") == [[[1e-5], [0]], [[0.01], [0.4]]]
    assert plotted(chromium, "search0-progress") == [[[400, 800], [0.1, 0.4]]]

    chromium.mouse_click("#search0 [value='1 iteration']")
    chromium.leave_and_go_back()
    assert trials(0) == trials(1) == ["trial_003"]
    assert plotted(chromium, "search0-0") == [[[0.01], [0.4]]]
    assert saved_rows(chromium, "search0-progress")[1:] == [["800", "0.4"]]
    svg = chromium.download("#search0-1 [name=SVG]")[1]
    assert b"3 iterations" in svg and b"1 iteration" not in svg and b"1 hidden trial" in svg


def test_a_crowded_search_shows_all_its_trials_until_they_are_hidden(chromium, tmp_path):
    folder = write_search(tmp_path / "search")
    for number in range(12):
        for task in ("A-v0", "B-v0"):
            write_run(tmp_path / f"rivals/{task}/{number}", [1] * 3, dqn(gamma=number), task)
    chromium.open(report([folder, tmp_path / "rivals"], tmp_path / "page.html"))
    assert chromium.each("#groups [value=trial_000]", "e.ariaPressed") == ["false"]
    assert len(saved_rows(chromium, "search0-0")) == 1 + 3
    chromium.click("#groups button:nth-child(2)")
    assert "No trial that is shown" in chromium.text("#search0-0")


def test_nothing_overlaps_in_any_saved_figure_of_a_search(chromium, search_page, tmp_path):
    chromium.open(search_page)
    saved = {card: chromium.download(f"#{card} [name=SVG]")[1] for card in charts(chromium)}
    assert b"1 iteration" in saved["search0-0"]
    for card, svg in saved.items():
        (file := tmp_path / f"{card}.svg").write_bytes(svg)
        chromium.load("Page.navigate", url=file.as_uri())
        assert_texts_are_whole_and_apart(chromium, ".main-svg", fewest=6)


def test_the_labels_of_a_narrow_logarithmic_axis_stay_apart(chromium, tmp_path):
    file = write_search(tmp_path) / "search.json"
    record = json.loads(file.read_text())
    record["trials"][0]["values"]["Adam.learning_rate"] = "0.0006"
    file.write_text(json.dumps(record))
    chromium.open(report(tmp_path, tmp_path / "a.html"), width=400)
    assert_texts_are_whole_and_apart(chromium, "#search0-0 .plot", fewest=6)
