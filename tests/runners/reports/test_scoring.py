"""Which runs count in a score, by which return, and at which step."""

import base64
import csv
import json
import re
import zlib

import pytest

from runners.report import report, table
from tests.runners.reports.sweeps import (
    dqn,
    write_baselines,
    write_run,
    write_seeds,
    write_two_agents,
)

NAN = float("nan")
PPO = dqn("PPOAgent")


def text_of(inputs, file, **options):
    return report(inputs, file, **options).read_text("utf-8-sig")


def iqms(inputs, **options):
    rows = table(inputs, "scores", **options)
    return {row["group"]: row["iqm"] for row in rows if row["unit"] == "return"}


def returns_curve(inputs):
    rows = table(inputs, "curves")
    return [row for row in rows if (row["metric"], row["axis"]) == ("return", "env_steps")]


def edit_log(folder, edit):
    lines = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    (folder / "metrics.jsonl").write_text("".join(json.dumps(edit(own)) + "\n" for own in lines))


def edit_record(folder, **fields):
    record = json.loads((folder / "run.json").read_text())
    (folder / "run.json").write_text(json.dumps(record | fields))


def write_two_of_ten_diverged(folder, gone=NAN):
    for seed in range(10):
        returns = [10, 900, gone, gone] if seed < 2 else [10, *[100 * seed] * 3]
        write_run(folder / f"seed_{seed}", returns, seed=seed, num_iterations=4)
    return folder


@pytest.mark.parametrize("gone", [None, NAN, float("inf")])
def test_a_diverged_run_counts_as_the_worst_in_every_table(gone, tmp_path):
    runs = write_two_of_ten_diverged(tmp_path / "runs", gone)
    # The middle six of 10, 10, 200, ..., 900. The survivors alone would give 550.
    assert iqms(runs) == {"DQNAgent": 450}
    assert [(row["score"], row["status"]) for row in table(runs)[:3]] == [
        (10, "diverged"),
        (10, "diverged"),
        (200, "complete"),
    ]
    assert [(row["runs"], row["of"]) for row in table(runs, "scores")] == [(8, 10)]
    for name in ("a.tex", "a.md", "a.csv"):
        (row,) = re.findall(
            r"^\|? ?DQNAgent[ ,]\W.*|^DQNAgent,.*", text_of(runs, tmp_path / name), re.M
        )
        assert "450" in row and "8 of 10" in row


def test_figures_and_the_page_count_diverged_runs(tmp_path):
    pytest.importorskip("matplotlib")
    pytest.importorskip("plotly")
    runs, kinds = write_two_of_ten_diverged(tmp_path / "runs"), ["curves", "scores", "profile"]
    report(runs, [tmp_path / f"{kind}.svg" for kind in kinds], figure=kinds, width=8)
    for kind in kinds:
        words = " ".join(re.findall("<!-- (.*) -->", (tmp_path / f"{kind}.svg").read_text()))
        assert "8 of 10" in words and "Evaluation return" in words and "Return" not in words
    packed = re.search(r"eJ[\w+/=]{200,}", text_of(runs, tmp_path / "a.html"))[0]
    (comparison,) = json.loads(zlib.decompress(base64.b64decode(packed)))["comparisons"]
    assert comparison["ranking"][0]["runs"] == "8 of 10"
    assert comparison["basis"] == "Evaluation return at step 400, averaged from step 200 to 400."


def test_diverged_runs_lose_to_runs_that_logged_only_the_best_value(tmp_path):
    for seed in range(3):
        write_run(tmp_path / f"a/seed_{seed}", [500, NAN], seed=seed)
    write_seeds(tmp_path / "b", [500] * 3, agent=PPO)
    ranks = [(row["group"], row["rank"]) for row in table(tmp_path, "scores")]
    assert ranks == [("PPOAgent", "1"), ("DQNAgent", "2")]
    assert [row["probability"] for row in table(tmp_path, "improvement")] == [0, 1]
    assert "| DQNAgent | - (0 of 3) |" in text_of(tmp_path, tmp_path / "a.md")


def test_a_mean_curve_keeps_its_diverged_runs(tmp_path):
    last = returns_curve(write_two_of_ten_diverged(tmp_path))[-1]
    assert last["mean"] == (10 + 10 + sum(range(200, 1000, 100))) / 10
    assert (last["seeds"], last["of"]) == (8, 10)


def test_a_chosen_step_before_a_divergence_has_the_runs_own_score(tmp_path):
    rows = table(write_two_of_ten_diverged(tmp_path), step=200)
    assert [row["score"] for row in rows[1:3]] == [455, 105]


def test_a_diverged_run_has_the_highest_loss(tmp_path):
    write_seeds(tmp_path / "a", [1])
    edit_log(write_run(tmp_path / "b", [1, NAN], seed=1), lambda line: line | {"loss": 2.5})
    assert "| DQNAgent | 1.5 (1 of 2) |" in text_of(tmp_path, tmp_path / "a.md", metric="loss")


def test_a_seed_that_never_sets_a_flag_has_a_rate_of_zero(tmp_path):
    def with_a_late_success(line):
        return line | ({"eval_is_success": 0.75, "eval_time": 20} if line["iteration"] == 2 else {})

    write_seeds(tmp_path, [1, 1])
    edit_log(tmp_path / "seed_0", with_a_late_success)
    for seed in (0, 1):
        edit_log(tmp_path / f"seed_{seed}", lambda line: line | {"eval_episodes": 4})
    assert "| 0.125 |" in text_of(tmp_path, tmp_path / "a.md", metric="eval_is_success")
    assert "| 20 (1 of 2) |" in text_of(tmp_path, tmp_path / "a.md", metric="eval_time")


def test_an_iteration_without_episodes_is_no_divergence(tmp_path):
    def without_later_evaluations(line):
        return line | {"eval_episodes": int(line["eval_return"] is not None)}

    def with_an_endless_episode(line):
        is_first = not line["iteration"]
        return line | {"train_return": 7 if is_first else None, "train_episodes": int(is_first)}

    edit_log(write_run(tmp_path / "a", [1, 3, None], task="A-v0"), without_later_evaluations)
    edit_log(write_run(tmp_path / "b", [None] * 6, task="B-v0"), with_an_endless_episode)
    found = [(row["score"], row["status"], row["scored_to"]) for row in table(tmp_path)]
    assert found == [(2, "complete", 200), (7, "complete", 100)]


def test_one_seed_three_times_is_one_seed(tmp_path):
    for name in "abc":
        write_run(tmp_path / name, [53.58] * 3)
    write_run(tmp_path / "0_shorter", [1])
    write_seeds(tmp_path / "rival", [1, 2, 3], agent=PPO)
    assert "| DQNAgent | 53.58 |" in text_of(tmp_path, tmp_path / "a.md")
    assert [row["runs"] for row in table(tmp_path, "scores")] == [1, 3]
    assert [row["score"] for row in table(tmp_path)[:4]] == [None, pytest.approx(53.58), None, None]
    assert returns_curve(tmp_path)[0]["seeds"] == 1


def test_an_unfinished_run_is_compared_at_its_step(tmp_path):
    write_run(tmp_path / "runs/long", range(10), num_iterations=10)
    write_run(tmp_path / "runs/short", [3, 4, 5, 6], PPO, num_iterations=10)
    assert iqms(tmp_path) == {"PPOAgent": 5, "DQNAgent": 2}
    basis = "Evaluation return at step 400, averaged from step 200 to 400."
    assert {(row["step"], row["basis"]) for row in table(tmp_path, "scores")} == {(400, basis)}
    for name in ("a.tex", "a.md", "a.csv"):
        assert basis in text_of(tmp_path / "runs", tmp_path / name)
    printed = r"{\scriptsize Evaluation return, steps} & {\scriptsize 200--400}"
    assert printed in (tmp_path / "a.tex").read_text()
    assert iqms(tmp_path, step="end") == {"DQNAgent": 8, "PPOAgent": 5}
    assert iqms(tmp_path, step="1e3") == {"DQNAgent": 8}


def test_a_run_that_has_just_begun_is_missing_and_holds_nobody_back(tmp_path):
    for seed, iterations in enumerate((20, 20, 1, 0)):
        write_run(tmp_path / str(seed), range(iterations), seed=seed, num_iterations=20)
    assert "| DQNAgent | 18 (2 of 4) |" in text_of(tmp_path, tmp_path / "a.md")
    assert [row["status"] for row in table(tmp_path)[2:]] == ["just begun", "no score"]


def test_a_run_that_stopped_early_keeps_its_score(tmp_path):
    settings = {"num_iterations": 6, "target_return": 500, "patience": 2}
    for seed, returns in enumerate(([20, 500], [90, 60, 30], [0, 1, 2, 300, 400, 440])):
        write_run(tmp_path / str(seed), returns, seed=seed, **settings)
    assert [(row["score"], row["status"]) for row in table(tmp_path)] == [
        (500, "reached target"),
        (60, "stopped early"),
        (380, "complete"),
    ]
    assert returns_curve(tmp_path)[-1]["mean"] == pytest.approx((500 + 30 + 440) / 3)


@pytest.mark.parametrize(("stretch", "scores"), [(3, [600, 600]), (1.02, [800, 816])])
def test_runs_that_log_at_other_steps_share_a_window(stretch, scores, tmp_path):
    """Both learn alike: the return is the step."""

    def stretched(line):
        steps = round(line["env_steps"] * stretch)
        return line | {"env_steps": steps, "eval_return": steps}

    write_run(tmp_path / "a", range(100, 1000, 100))
    edit_log(write_run(tmp_path / "b", range(9), PPO), stretched)
    assert [row["score"] for row in table(tmp_path)] == scores


def test_evaluations_are_never_ranked_against_training_returns(tmp_path):
    write_run(tmp_path / "a", [100] * 3)
    write_run(tmp_path / "b", [None] * 3, PPO)
    assert iqms(tmp_path) == {"DQNAgent": -1, "PPOAgent": -1}
    assert {row["mean"] for row in returns_curve(tmp_path)} == {-1}
    assert "Training return at step 300" in text_of(tmp_path, tmp_path / "a.md")


def test_training_on_another_environment_gives_no_score_on_the_task(tmp_path):
    record = json.loads((write_run(tmp_path / "a", [100] * 3) / "run.json").read_text())
    record["settings"]["environment"] = {"create_gym_environment.environment_name": "'Easy-v0'"}
    edit_record(tmp_path / "a", **record)
    write_run(tmp_path / "b", [None] * 3, PPO)
    assert iqms(tmp_path) == {"DQNAgent": 100}


def test_tasks_with_two_kinds_of_return_are_not_pooled(tmp_path):
    for index, agent in enumerate((dqn(), PPO)):
        write_run(tmp_path / f"a{index}", [index], agent, "A-v0")
        run = write_run(tmp_path / f"b{index}", [None], agent, "B-v0")
        edit_log(run, lambda line, index=index: line | {"train_return": index})
    assert {row["tasks"] for row in table(tmp_path, "scores")} == {"A-v0", "B-v0"}


def test_published_curves_are_scored_at_our_step_by_training_returns(tmp_path):
    published = write_baselines(tmp_path / "pong.json", DQN=[range(200)] * 5)
    ours = write_run(tmp_path / "run", [21] * 12, task="Pong")
    assert iqms([ours, published]) == {"DQNAgent": -1}
    text = text_of([ours, published], tmp_path / "a.md")
    assert "| Dopamine DQN | - (0 of 5) |" in text and "Training return at step 1,200" in text

    edit_log(ours, lambda line: line | {"env_steps": 2500 * line["env_steps"]})
    assert iqms([ours, published]) == {"Dopamine DQN": 10, "DQNAgent": -1}

    failed = write_run(tmp_path / "failed", [21] * 12, task="Pong", num_iterations=200)
    edit_log(failed, lambda line: line | {"env_steps": 2500 * line["env_steps"]})
    (failed / "failure.json").write_text('{"kind": "write", "iteration": 12, "cause": ""}')
    assert iqms([failed, published]) == {"Dopamine DQN": 10, "DQNAgent": -1}


def test_a_tie_is_marked_and_ordered_by_the_mean(tmp_path):
    write_seeds(tmp_path / "a", [500, 500, 500, 245])
    write_seeds(tmp_path / "b", [500] * 4, agent=PPO)
    write_seeds(tmp_path / "c", [1] * 4, agent=dqn("A2CAgent"))
    rows = table(tmp_path, "scores")
    assert [row["group"] for row in rows] == ["PPOAgent", "DQNAgent", "A2CAgent"]
    assert [row["rank"] for row in rows] == ["=1", "=1", "3"]
    rows = list(csv.DictReader(text_of(tmp_path, tmp_path / "a.csv").splitlines()))
    assert [row["CartPole-v1 rank"] for row in rows] == ["1=", "1=", "3"]
    assert not any(row["CartPole-v1 best"] for row in rows)
    assert "tie for first place of PPOAgent; DQNAgent." in text_of(tmp_path, tmp_path / "a.md")


@pytest.mark.parametrize("key", ["return", "seed", "task", "group", "run"])
def test_an_old_hooks_metric_replaces_no_curve_and_no_column(key, tmp_path):
    run = write_run(tmp_path / "run", [1, 2])
    lines, curve = table(run, "metrics"), returns_curve(run)
    edit_log(run, lambda line: line | {key: 77})
    assert returns_curve(run) == curve
    assert table(run, "metrics") == [line | {f"hook/{key}": 77} for line in lines]


@pytest.mark.parametrize("means", [[0.0, 1e-9, 0.0], [None] * 3, [0.0, 0.0, None]])
def test_a_zero_sum_game_has_no_score_and_has_not_failed(means, tmp_path):
    def with_players(line):
        players = {f"{phase}_return/{p}": p for phase in ("train", "eval") for p in (-0.5, 0.5)}
        return line | players | {"train_return": line["eval_return"], "eval_episodes": 2}

    edit_log(write_run(tmp_path / "run", means), with_players)
    assert [(row["score"], row["status"]) for row in table(tmp_path)] == [(None, "no score")]
    assert not table(tmp_path, "scores")
    assert "| 0.5 |" in text_of(tmp_path, tmp_path / "a.md", metric="eval_return/0.5")


def test_a_team_that_earns_nothing_scores_zero(tmp_path):
    players = {"train_return": 0, "eval_return/a": 0, "eval_return/b": 0}
    edit_log(write_run(tmp_path / "run", [0, 0, 0]), lambda line: line | players)
    assert iqms(tmp_path) == {"DQNAgent": 0}


def write_search(folder):
    """Trial 0 was lucky in the search."""
    trials = {"trial_000": dqn(gamma=0.5, learning_rate=1), "trial_001": dqn(gamma=0.9)}
    for name, agent in trials.items():
        write_seeds(folder / name, [900, 900], agent=agent)
    for name, agent, score in (("trial_000", trials["trial_000"], 14), ("start", dqn(), 213)):
        for seed in (2, 3):
            write_run(folder / f"fresh/{name}/seed_{seed}", [score] * 3, agent, seed=seed)
    (folder / "search.json").write_text("{}")
    return folder


@pytest.mark.parametrize("given", ["", "search", "search/fresh"])
def test_a_search_is_scored_by_its_fresh_seeds_under_its_trials_names(given, tmp_path):
    write_search(tmp_path / "search")
    assert iqms(tmp_path / given) == {"start": 213, "trial_000": 14}
    means = {row["mean"] for row in returns_curve(tmp_path / given) if row["group"] == "trial_000"}
    assert means == {14}


def test_a_searchs_trials_do_not_decide_what_a_fresh_seeds_divergence_counts_as(tmp_path):
    write_search(tmp_path)
    write_run(tmp_path / "trial_002/seed_0", [-1000], dqn(gamma=0.1))
    write_run(tmp_path / "fresh/start/seed_4", [213, NAN], seed=4)
    assert iqms(tmp_path)["start"] == iqms(tmp_path / "fresh")["start"] == (213 + 213 + 14) / 3


def test_trials_that_vary_the_environment_are_rivals_on_a_task_that_says_so(tmp_path):
    for name, limit in (("start", None), ("trial_000", 50)):
        write_seeds(tmp_path / "fresh" / name, [limit or 500], max_steps_per_episode=limit)
    task = "CartPole-v1 (Runner.max_steps_per_episode searched)"
    ranks = [(row["tasks"], row["rank"]) for row in table(tmp_path, "scores")]
    assert ranks == [(task, "1"), (task, "2")]
    assert [row["value"] for row in table(tmp_path, "settings")] == [None, "50"]


def test_two_searches_do_not_share_their_trials(tmp_path):
    for name in "ab":
        write_search(tmp_path / name)
    assert list(iqms(tmp_path)) == ["a/start", "b/start", "a/trial_000", "b/trial_000"]


def test_two_points_of_a_searchs_grid_on_one_environment_are_two_tasks(tmp_path):
    for gamma in (0.5, 0.9):
        write_seeds(tmp_path / f"fresh/start/gamma={gamma}", [gamma], agent=dqn(gamma=gamma))
    assert [(row["task"], row["score"]) for row in table(tmp_path)] == [
        ("CartPole-v1 (grid=gamma=0.5)", 0.5),
        ("CartPole-v1 (grid=gamma=0.9)", pytest.approx(0.9)),
    ]


def test_a_log_whose_lines_are_repeated_counts_each_once(tmp_path):
    log = write_run(tmp_path / "run", [0, 1, 2, 9]) / "metrics.jsonl"
    log.write_text(log.read_text() * 2)
    assert [(row["score"], row["iterations"]) for row in table(tmp_path)] == [(4, 4)]


def test_a_latex_table_prints_how_its_tasks_are_pooled(tmp_path):
    text = text_of(write_two_agents(tmp_path / "runs"), tmp_path / "a.tex")
    assert r"& {\scriptsize min-max normalised} \\" in text


@pytest.mark.parametrize(
    "damage", ["no record", "cut record", "quoted", "cut line", "no folder", "empty"]
)
def test_a_seed_that_cannot_be_read_is_named_and_missing(damage, tmp_path, capsys):
    point = tmp_path / "sweep/point"
    write_seeds(point, [1, 1, 1, 9])
    seed = point / "seed_3"
    if damage == "cut record":
        (seed / "run.json").write_text("{")
    elif damage == "cut line":
        write_run(tmp_path / "longer", [9] * 4)
        lines = (tmp_path / "longer/metrics.jsonl").read_text().splitlines()
        (seed / "metrics.jsonl").write_text("\n".join([*lines[:2], lines[2][:30], lines[3]]))
    elif damage == "quoted":
        edit_log(seed, lambda line: line | {"eval_return": "9"})
    else:
        (seed / "run.json").unlink()
    if damage in ("empty", "no folder"):
        (seed / "metrics.jsonl").unlink()
    if damage == "no folder":
        seed.rmdir()
        record = {"kind": "levodopa sweep", "format_version": 1, "batches": [["point/seed_3"]]}
        (point.parent / "sweep.json").write_text(json.dumps(record))
    text = text_of(point.parent, tmp_path / "a.tex")
    assert "(3 of 4)" in text and "% sweep/point/seed_3" in text and str(tmp_path) not in text
    assert str(seed) in capsys.readouterr().err
    assert [table(point.parent)[-1][key] for key in ("seed", "status")] == [3, "missing"]
