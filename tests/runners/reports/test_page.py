import csv
import itertools

import pytest

from runners.report import report
from runners.reports.statistics import Estimate
from runners.storage import searches
from runners.storage.folder import Claim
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


def write_search(folder):
    """Trial 0 stopped, 1 finished, and 2 failed after the best first score."""

    def results(*scores):
        rounds = enumerate(scores)
        return [searches.Result(i, 100 * (1 + 2 * i), [[own]], [[own]]) for i, own in rounds]

    trials = [
        searches.Trial(0, {"rate": "1e-05", "name": MARKUP}, "stopped", results(10)),
        searches.Trial(1, {"rate": "0.001", "name": "'b'"}, "finished", results(20, 50)),
        searches.Trial(2, {"rate": "0.01", "name": "'b'"}, "failed", results(99)),
    ]
    space = {"rate": "log(1e-05, 0.01)", "name": f"[{MARKUP}, 'b']"}
    finalists = [searches.Finalist(1, [[30, 40, 50]]), searches.Finalist(None, [], "NaN")]
    record = searches.Search(space, ["as given"], [0], [1, 3], 1, 2, trials, [1, 2, 3], finalists)
    searches.write(Claim(write_two_agents(folder)), record)
    return folder


def column(page, card, number):
    return page.each(f"#{card} tbody td:nth-child({number})")


def x_ranges(page):
    plots = "#returns .js-plotly-plot, #metrics .js-plotly-plot, #throughput .js-plotly-plot"
    return page.each(plots, "e.layout.xaxis.range")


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
    write_run(sweep / "d", [], task="Pong", agent=dqn(learning_rate=2))
    baselines = write_baselines(tmp_path / "pong.json", C51=[[-20, -18]])
    file = report([sweep, baselines], tmp_path / "page.html")
    page.open(file)

    assert "8 runs in 4 groups on 1 task · 1 unfinished" in page.text("#summary")
    for caution in ("repeats a seed", "some training returns", "300 to 500,000 steps"):
        assert caution in page.text("#cautions")
    assert "3 of 4 have too few seeds" in page.text("#iqm .note")
    assert MARKUP in page.text("#groups")
    assert page.text("#iqm .ytick").replace(" ", "") == MARKUP.replace(" ", "")
    assert page.evaluate("document.querySelector('#injected, .modebar-btn')") is None
    assert [row[:6] for row in saved_rows(page, "scores")[1:4]] == [
        ["1", f"'{MARKUP}", "14.6", "", "", "1"],
        ["2", GROUP, "4", "0", "9", "3"],
        ["3", "DQNAgent, Adam.learning_rate=2", "-5", "", "", "2"],
    ]

    page.choose("#champion", GROUP)
    assert [row[1] for row in saved_rows(page, "improvement")[1:]] == ["0", "1", "1"]

    page.click("#human")
    means = [float(row[3]) for row in saved_rows(page, "returns") if row[0] == GROUP]
    assert means == pytest.approx([(4 + 20.7) / (14.6 + 20.7)] * 3)

    page.click("#seeds")
    names = page.evaluate("document.querySelector('#returns .js-plotly-plot').data.map(t=>t.name)")
    assert "sweep/a/seed_2" in names

    page.click("#groups button:last-child")
    svg = page.download("#returns [name=SVG]")[1].decode()
    assert GROUP in svg and "Dopamine" not in svg
    assert page.download("#iqm [name=PNG]")[1].startswith(b"\x89PNG")

    page.choose("#axis", "wall_seconds")
    assert page.text("#throughput .xtitle") == "wall time (seconds)"
    assert page.errors() == []
    assert page.requests() == [file.as_uri()]


def test_a_run_that_has_logged_nothing_has_a_page(chromium, tmp_path):
    chromium.open(report(write_run(tmp_path / "run", []), tmp_path / "page.html"))
    assert "1 with no score yet" in chromium.text("#summary")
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
    assert page.text("#returns h3") == "Return on B-v0"
    assert page.each("#metrics .xtitle, #metrics .ytitle") == ["wall time (seconds)", menus[2]]
    assert page.each("#returns .js-plotly-plot", "e.data.length") == [4 + 2]
    assert column(page, "scores", 2) == ["PPOAgent"]


def test_what_is_saved_stands_alone_and_is_what_is_drawn(page):
    page.choose("#task", "B-v0")
    name, svg = page.download("#returns [name=SVG]")
    assert name == "return-on-b-v0-by-environment-steps.svg"
    assert all(text in svg for text in (b"on B-v0", b"95% bootstrap", b"DQNAgent", b"PPOAgent"))
    assert page.download("#iqm [name=CSV]")[0] == "iqm-of-the-return-on-b-v0.csv"
    for card in ("returns", "metrics", "throughput", "iqm", "profiles", "improvement", "scores"):
        header, *rows = saved_rows(page, card)
        assert {row[header.index("task")] for row in rows} == {"B-v0"}

    page.click("#seeds")
    header, *rows = saved_rows(page, "returns")
    assert header == ["group", "task", "env_steps", "return", "seed", "run"]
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
    whole = x_ranges(page)
    page.drag("#metrics .nsewdrag", 0.5, 0.9)
    zoomed = x_ranges(page)
    assert zoomed == [zoomed[0]] * 3 and 200 < zoomed[0][0] < zoomed[0][1] < 500

    page.choose("#metric", "train_return")
    page.click("#groups button:last-child")
    page.choose("#task", "B-v0")
    assert x_ranges(page) == zoomed and page.text("#metrics .ytitle") == "train_return"
    assert {row[2] for row in saved_rows(page, "returns")[1:]} == {"300", "400"}
    assert page.each("#iqm .ytick") == column(page, "scores", 2) == ["DQNAgent"]
    assert column(page, "scores", 3) == ["-83"]
    assert (column(page, "runs", 1), column(page, "runs", 2)) == (["DQNAgent"] * 4, ["B-v0"] * 4)

    page.click("#groups button:last-child")
    page.choose("#comparison", "A-v0: return")
    assert page.text("#returns h3") == "Return on A-v0"
    page.choose("#metric", "loss")
    page.drag("#returns .nsewdrag", 0.5, 0.5, clicks=2)
    assert x_ranges(page) == whole


def test_four_seeds_get_a_caution_and_the_digits_of_a_papers_table(page, two_agents):
    assert "With 4 seeds, the interval of a task's score is just the" in page.text("#cautions")
    _, *rows = csv.reader(two_agents.with_name("scores.csv").read_text("utf-8-sig").splitlines())
    assert sorted(page.each("#scores tbody tr", "e.innerText.split('\\t').slice(1, 5)")) == [
        [row[0], *row[-4:-1]] for row in rows
    ]
    page.choose("#task", "A-v0")
    assert page.each("#scores tbody tr:first-child td")[2:5] == ["417", "400", "443"]
    assert rows[1][1:4] == ["417", "400", "443"]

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
    assert page.each("#returns tbody tr:last-child td")[:4] == ["PPOAgent", "A-v0", "500", "419"]
    tab_to("#returns th [name=return]")
    page.press("Enter", 13)
    assert column(page, "returns", 4)[0] == "419"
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


def test_a_stale_score_and_a_tied_task_are_told(chromium, tmp_path):
    sweep = write_two_agents(tmp_path / "sweep")
    write_run(sweep / "stale", [1, 2, None, None, None], task="A-v0", seed=9)
    write_seeds(sweep / "tied", [7, 7], task="Tied-v0")
    chromium.open(report(sweep, tmp_path / "page.html"))
    assert "sweep/stale has no finite eval_return" in chromium.text("#cautions")
    assert "All runs tie on Tied-v0" in chromium.text("#cautions")
    assert chromium.text("#scope") == "A-v0, B-v0, C-v0."
    assert "1 with a stale score" in chromium.text("#summary")
    assert column(chromium, "runs", 9).count("stale score") == 1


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
    assert found == ["B-v0", "B-v0: return", "Return on B-v0", "DQNAgent", 6]


def test_a_search_has_panels_of_its_own(chromium, tmp_path):
    def plotted(card, expression):
        (found,) = chromium.each(f"#search0-{card} .js-plotly-plot", expression)
        return found

    chromium.open(report(write_search(tmp_path / "search"), tmp_path / "page.html"))
    points = "e.data.map(trace => [trace.x, trace.y])"
    assert plotted("progress", points) == [[[300, 500], [20, 50]]]
    assert plotted(0, points) == [[[1e-5], [10]], [[1e-3], [50]]]
    assert plotted(0, "e.layout.xaxis.type") == "log"
    assert "1 failed trial" in chromium.text("#search0-0 .note")
    ticks = "".join(chromium.each("#search0-1 .xtick text"))
    assert MARKUP.replace(" ", "") in ticks.replace(" ", "") and not chromium.each("#injected")
    assert column(chromium, "search0-finalists", 1) == ["trial_001", "start"]
    assert float(column(chromium, "search0-finalists", 2)[0]) == 40
    assert "chosen by their scores" in chromium.text("#cautions")
    assert chromium.errors() == []
