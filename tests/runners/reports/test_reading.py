import pytest

from agents import InputError
from runners.report import report, table
from runners.reports.logged_run import LogColumns
from runners.reports.runs import read_run
from tests import support
from tests.runners.reports.sweeps import (
    described,
    dqn,
    write_run,
    write_seeds,
)


def labels(base, *agents):
    for index, agent in enumerate(agents):
        write_run(base / str(index), agent=agent)
    return [row["group"] for row in table(base)]


@pytest.mark.parametrize(
    ("returns", "score"),
    [([90, 1, None, 2, 6], 3), ([4], 4), ([None, None], -1), ([], None)],
)
def test_a_run_ends_at_its_last_three_evaluations_or_else_training_returns(
    returns, score, tmp_path
):
    assert read_run(write_run(tmp_path / "run", returns)).score == score


def test_a_torn_last_line_is_left_out(tmp_path):
    folder = write_run(tmp_path / "run", [1, 2])
    with (folder / "metrics.jsonl").open("a") as file:
        file.write('{"iteration": 2, "env_steps": 300, "eval_re')
    assert [line["eval_return"] for line in read_run(folder).metrics] == [1, 2]


def test_runs_are_found_once_at_any_depth_and_a_damaged_one_is_named(tmp_path, capsys):
    write_run(tmp_path / "a/b/seed_10", seed=10)
    write_run(tmp_path / "a/b/seed_2", seed=2)
    (write_run(tmp_path / "damaged") / "run.json").write_text("{")
    (tmp_path / "a/loop").symlink_to(tmp_path)
    assert [row["seed"] for row in table([tmp_path, tmp_path / "a/b"])] == [2, 10]
    assert "damaged/run.json is damaged" in capsys.readouterr().err
    with pytest.raises(InputError, match="is damaged"):
        table(tmp_path / "damaged")


def test_real_records_are_grouped_under_gins_names(tmp_path):
    variants = {
        "plain": [],
        "reseeded": [
            "Runner.seed = 1",
            "Runner.evaluation_episodes = 0",
            "Runner.envs_per_worker = 2",
            "Runner.replay_on_host = False",
        ],
        "wide": ["MLP.hidden_sizes = (16,)"],
    }
    for name, bindings in variants.items():
        support.train(tmp_path / name, *support.TINY_DQN, *bindings, "Runner.num_iterations = 0")
    assert [(row["task"], row["group"], row["seed"]) for row in table(tmp_path)] == [
        ("CartPole-v1", "MLP.hidden_sizes=[8]", 0),
        ("CartPole-v1", "MLP.hidden_sizes=[8]", 1),
        ("CartPole-v1", "MLP.hidden_sizes=[16]", 0),
    ]


def test_a_grid_is_labelled_by_each_of_its_axes(tmp_path):
    grid = [dqn(gamma=gamma, learning_rate=rate) for gamma in (0.5, 0.9) for rate in (1, 2)]
    assert labels(tmp_path, *grid) == [
        f"DQNAgent.gamma={gamma}, Adam.learning_rate={rate}"
        for gamma in (0.5, 0.9)
        for rate in (1, 2)
    ]


def test_a_label_names_one_of_the_settings_that_change_together_and_the_table_all(tmp_path):
    agents = dqn(), dqn(gamma=0.5, learning_rate=1), dqn("RainbowAgent", num_atoms=51)
    assert labels(tmp_path, *agents) == [
        "DQNAgent.gamma=0.99",
        "DQNAgent.gamma=0.5",
        "RainbowAgent",
    ]
    rows = [row for row in table(tmp_path, "settings") if row["group"] == "DQNAgent.gamma=0.5"]
    assert {row["setting"]: row["value"] for row in rows} == {
        "DQNAgent.gamma / RainbowAgent.gamma": "0.5",
        "Adam.learning_rate": "1",
        "RainbowAgent.num_atoms": None,
        # The runs leave these out, so they have each class's own default.
        "DQNAgent.replay_scheme / RainbowAgent.replay_scheme": "'uniform'",
        "DQNAgent.update_horizon / RainbowAgent.update_horizon": "1",
        "RainbowAgent.vmax": None,
        "RainbowAgent.vmin": None,
    }


def test_presets_that_are_tuned_for_each_task_stay_one_group(tmp_path):
    for task, gamma in (("A-v0", 0.5), ("B-v0", 0.9)):
        for name in ("DQNAgent", "PPOAgent"):
            write_run(tmp_path / task / name, agent=dqn(name, gamma=gamma), task=task)
    assert [row["group"] for row in table(tmp_path)] == ["DQNAgent"] * 2 + ["PPOAgent"] * 2


def test_wrappers_and_teams_are_named_by_the_agents_inside(tmp_path):
    def team(*agents):
        seats = [described("Seat", name=f"p{i}", agent=agent) for i, agent in enumerate(agents)]
        return described("Team", seats=seats)

    wrapped = described("Wrapper", agent=dqn(), reward_signals=[described("RND", strength=1)])
    teams = team(dqn("PR2"), None), *(team(dqn("PR2"), dqn("MADDPG", rate)) for rate in (1, 2))
    assert labels(tmp_path, dqn(), wrapped, *teams) == [
        "DQNAgent",
        "DQNAgent, create_agent.reward_signals=[@RND]",
        "PR2",
        "PR2 + MADDPG, p1/Adam.learning_rate=1",
        "PR2 + MADDPG, p1/Adam.learning_rate=2",
    ]


def test_two_optimizers_of_one_class_are_told_apart(tmp_path):
    agents = [dqn(critic_optimizer=described("Adam", learning_rate=rate)) for rate in (1, 2)]
    assert labels(tmp_path, *agents)[0] == "critic_optimizer/Adam.learning_rate=1"


def test_curves_interpolate_between_points_and_stop_where_a_seed_does(tmp_path):
    write_run(tmp_path / "a", [0, None, 20], seed=0)  # At 1, 2 and 3 seconds.
    write_run(tmp_path / "b", [2, 4], seed=1)  # At 2 and 4 seconds.
    rows = [row for row in table(tmp_path, "curves") if row["metric"] == "return"]
    points = {
        axis: [(row["x"], row["mean"], row["seeds"]) for row in rows if row["axis"] == axis]
        for axis in ("env_steps", "wall_seconds")
    }
    assert points["env_steps"] == [(100, 1, 2), (200, 7, 2), (300, 20, 1)]
    assert points["wall_seconds"] == [(1, 0, 1), (2, 6, 2), (3, 11.5, 2), (4, 4, 1)]


def test_scores_are_pooled_only_once_normalised_and_over_the_same_tasks(tmp_path):
    write_seeds(tmp_path / "a", [14.6], task="Pong")  # A human's score.
    write_seeds(tmp_path / "b", [59.3], task="breakout")  # Twice as far from random as a human's.
    write_seeds(tmp_path / "c", [-20.7], task="Pong", agent=dqn("PPOAgent"))
    write_seeds(tmp_path / "d", [99], task="breakout", agent=dqn("A2CAgent"))
    scores = {(r["tasks"], r["unit"], r["group"]): r["iqm"] for r in table(tmp_path, "scores")}
    pooled = {key[1:]: value for key, value in scores.items() if key[0] == "Pong, Breakout"}
    assert pooled == pytest.approx(
        {("human-normalised score", "DQNAgent"): 1.5, ("min-max normalised score", "DQNAgent"): 0.5}
    )
    assert scores["Pong", "return", "PPOAgent"] == pytest.approx(-20.7)


def test_the_other_tables(tmp_path):
    write_seeds(tmp_path / "a", [-9, -9, 1, 1])
    write_seeds(tmp_path / "b", [0, 0, 9, 9], agent=dqn("PPOAgent"))
    dqn_row, ppo_row = table(tmp_path, "improvement")
    assert (dqn_row["group"], dqn_row["probability"]) == ("DQNAgent", 0.25)
    assert (ppo_row["group"], ppo_row["probability"]) == ("PPOAgent", 0.75)
    assert dqn_row["low"] < 0.25 < dqn_row["high"] == pytest.approx(1 - ppo_row["low"])
    assert [row["share_above"] for row in table(tmp_path, "profiles")] == [1, 0.5, 0, 0] * 2
    assert [row["loss"] for row in table(tmp_path, "metrics")] == [None, 0.5, 0.5] * 8
    with pytest.raises(InputError, match="Did you mean 'scores'"):
        table(tmp_path, "score")


def test_a_task_on_which_all_runs_tie_is_left_out_of_the_min_max_scores(tmp_path):
    for task, scores in (("A-v0", (1, 2)), ("B-v0", (5, 9)), ("Tied-v0", (0.1 + 0.2, 0.3))):
        for name, score in zip(("DQNAgent", "PPOAgent"), scores, strict=True):
            write_seeds(tmp_path / task / name, [score], task=task, agent=dqn(name))
    pooled = [row for row in table(tmp_path, "scores") if row["unit"] != "return"]
    assert [(row["tasks"], row["iqm"]) for row in pooled] == [("A-v0, B-v0", 1), ("A-v0, B-v0", 0)]
    assert "All runs tie on Tied-v0" in report(tmp_path, tmp_path / "a.md").read_text()


def test_a_log_keeps_its_integers_and_drops_what_is_no_number():
    lines = [{"env_steps": 1, "x": 0.5, "h": {"counts": []}}, {"env_steps": 2, "x": "3"}]
    found = LogColumns.of(lines).lines()
    assert found == [{"env_steps": 1, "x": 0.5, "h": None}, {"env_steps": 2, "x": None, "h": None}]
    assert isinstance(found[0]["env_steps"], int)
