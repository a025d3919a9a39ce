"""Dopamine's published files."""

import json
import random

import numpy as np
import pytest
import scipy.stats

from agents import InputError
from runners.report import report, table
from tests.runners.reports.sweeps import published_baselines, write_baselines, write_run

CURVES = {"DQN": [[9, 1, 2, 3], [9, 4, 5, 6]], "C51": [[0, 0, 0, 0], [0, 0, 0, 0]]}


def rewritten(path, change):
    path.write_text(json.dumps(change(json.loads(path.read_text()))))
    return path


def by_iteration(rows):
    return sorted(rows, key=lambda row: row["Iteration"])


def scores(inputs):
    return [(row["group"], row["task"], row["score"]) for row in table(inputs)]


@pytest.mark.parametrize("order", [list, by_iteration])
@pytest.mark.parametrize(
    ("name", "variant"),
    [
        ("spaceinvaders", ""),
        ("space_invaders_CNN", " (CNN)"),
        ("SpaceInvaders-Impala", " (Impala)"),
    ],
)
def test_either_order_gives_the_seeds_of_our_game(order, name, variant, tmp_path):
    file = rewritten(write_baselines(tmp_path / f"{name}.json", **CURVES), order)
    expected = [("DQN", 2), ("DQN", 5), ("C51", 0), ("C51", 0)]
    assert scores(file) == [(f"Dopamine {a}{variant}", "SpaceInvaders", s) for a, s in expected]
    assert {row["env_steps"] for row in table(file)} == {1_000_000}


def test_an_iteration_that_lacks_a_row_mixes_up_no_seeds(tmp_path, capsys):
    file = write_baselines(tmp_path / "pong.json", DQN=[[1] * 5, [7] * 5])
    rewritten(file, lambda rows: by_iteration(rows[:2] + rows[3:]))
    assert [score for *_, score in scores(file)] == [1, 7]
    assert "2 seeds, but iteration 2 has 1" in capsys.readouterr().err


def test_a_stray_row_holds_no_agent_back(tmp_path):
    file = write_baselines(tmp_path / "pong.json", DQN=[range(20)], dqn=[[5]])
    assert [score for *_, score in scores(file)] == [18, None]


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("ant", list, "not named after an Atari game"),
        ("pong", lambda rows: random.Random(0).sample(rows, len(rows)), "cannot be told apart"),
        ("pong", lambda rows: rows[::-1], "cannot be told apart"),
        ("pong", lambda rows: [own | {"Game": "Boxing"} for own in rows], "Row 1 of"),
        ("pong", lambda rows: [own | {"Iteration": 0.5} for own in rows], "Row 1 of"),
        ("pong", lambda rows: [own | {"Value": "1,5"} for own in rows], "no number"),
        ("pong.vg", lambda rows: {"data": rows}, "not one of Dopamine's"),
    ],
)
def test_any_other_file_is_refused(name, change, message, tmp_path):
    with pytest.raises(InputError, match=message):
        table(rewritten(write_baselines(tmp_path / f"{name}.json", **CURVES), change))


def test_a_cut_off_file_and_a_quoted_value_are_named_and_missing(tmp_path, capsys):
    for game in ("boxing", "breakout", "pong"):
        file = write_baselines(tmp_path / f"{game}.json", **CURVES)
    file.write_text(file.read_text()[:-40])
    rewritten(tmp_path / "breakout.json", lambda rows: [rows[0] | {"Value": "9"}, *rows[1:]])
    (tmp_path / "boxing.vg.json").write_text('{"marks": []}')
    text = report(tmp_path, tmp_path / "a.md").read_text()
    assert "| Dopamine DQN | 3.5 | 5 (1 of 2) | - (0 of 2) |" in text
    for told in (text, capsys.readouterr().err):
        assert "pong.json is cut off" in told and 'has "9"' in told and "vg.json" not in told


def test_a_file_beside_runs_is_read_and_its_copy_counts_once(tmp_path):
    write_run(tmp_path / "ours")
    for name in ("pong.json", "Pong_.json"):
        write_baselines(tmp_path / name, **CURVES)
    rows = [row for row in table(tmp_path, "scores") if row["unit"] == "return"]
    assert {row["group"]: row["runs"] for row in rows} == {
        "DQNAgent": 1,
        "Dopamine DQN": 2,
        "Dopamine C51": 2,
    }


def test_the_published_files_that_go_by_seed():
    folder = published_baselines()
    rows = table(folder)
    assert len(rows) == 2 * 6 * 5
    assert {(row["env_steps"], row["status"]) for row in rows} == {(199 * 250_000, "complete")}
    pong = [row for row in rows if row["task"] == "Pong"]
    assert pong[0]["human_normalised"] == pytest.approx((17.33 + 20.7) / (14.6 + 20.7), abs=1e-3)
    for game in ("Pong", "Breakout"):
        published = json.loads((folder / f"{game.lower()}.json").read_text())
        ends = [row["Value"] for row in published if row["Iteration"] >= 196]
        own = [row["score"] for row in rows if row["task"] == game]
        assert sorted(own) == pytest.approx(sorted(np.reshape(ends, (-1, 3)).mean(1)))


def test_a_published_file_that_goes_by_iteration():
    lines = table(published_baselines("dopamine_by_iteration") / "breakout_CNN.json", "metrics")
    rainbow = [line for line in lines if "Rainbow" in line["group"]]
    assert len({line["run"] for line in rainbow}) == 5 and rainbow[0]["task"] == "Breakout"
    last = [line["train_return"] for line in rainbow if line["iteration"] == 199]
    assert round(scipy.stats.trim_mean(last, 0.25)) == 125
