"""Which runs a report takes for one task, and for one group."""

import functools
import json
import shutil

import gin
import gymnasium
import pytest

from benchmarks.imitation import record_script
from runners import run_experiment
from runners.report import report, table
from runners.reports import page
from runners.train import load_run
from tests import support
from tests.release.store import STORED
from tests.runners.reports.sweeps import write_baselines
from tests.runners.run_spec.parts import PAY, RECORD_ONLY, Pay, cells, record_of
from tests.support import TINY_DQN

GYM, QUANTILE = "create_gym_environment", "create_agent.agent_name = 'quantile'"
PONG = "create_atari_environment.game_name = 'Pong'"


def recorded(folder, *variants):
    for index, bindings in enumerate(variants):
        support.train(folder / str(index), *TINY_DQN, RECORD_ONLY, *bindings)
    return cells(folder)


@pytest.mark.parametrize(
    ("first", "second", "tasks"),
    [
        ([PAY, f"{GYM}.pay = 1"], [PAY, f"{GYM}.pay = 2"], ["Pay-v0 (pay=1)", "Pay-v0 (pay=2)"]),
        ([], [support.COMPILED], ["CartPole-v1", "CartPole-v1 (backend='gymnax')"]),
        (
            [],
            [f"{GYM}.wrappers = [@FlattenObservation]"],
            ["CartPole-v1", "CartPole-v1 (wrappers=[@FlattenObservation])"],
        ),
        (
            [],
            ["Runner.max_steps_per_episode = 9"],
            ["CartPole-v1", "CartPole-v1 (Runner.max_steps_per_episode=9)"],
        ),
        (
            ["Runner.create_environment_fn = @Named"],
            ["Runner.create_environment_fn = @Named", "Named.name = 'b'"],
            ["Named (Named.name='a')", "Named (Named.name='b')"],
        ),
        (
            ["TASK = 'Pay-v0'", f"{GYM}.environment_name = %TASK"],
            ["TASK = 'CartPole-v1'", f"{GYM}.environment_name = %TASK"],
            ["Pay-v0", "CartPole-v1"],
        ),
    ],
)
def test_what_differs_in_the_environment_makes_another_task(first, second, tasks, tmp_path):
    found = recorded(tmp_path, first, [*second, QUANTILE])
    assert found == list(zip(tasks, ["DQNAgent", "QuantileAgent"], strict=True))


def test_sticky_actions_make_another_task_and_dopamines_baselines_have_them(tmp_path):
    recorded(tmp_path / "runs", [PONG], [PONG, "create_atari_environment.sticky_actions = False"])
    baselines = write_baselines(tmp_path / "pong.json", DQN=[[14.6]])
    rows = table([tmp_path / "runs", baselines])
    assert [row["task"] for row in rows] == [
        f"Pong (sticky_actions={x})" for x in (True, False, True)
    ]
    assert rows[-1]["human_normalised"] == pytest.approx(1)


def test_a_task_name_makes_the_differences_those_of_a_method(tmp_path):
    variants = ([PAY, f"{GYM}.pay = {pay}", "Runner.task_name = 'Shop'"] for pay in (1, 2))
    assert recorded(tmp_path, *variants) == [("Shop", "pay=1"), ("Shop", "pay=2")]


def test_runs_that_are_evaluated_alike_are_methods_on_one_task(tmp_path):
    lessons = "Curriculum.lessons = [@easy/Uniform(), 10.0]", "Curriculum.thresholds = [50]"
    lessons += "easy/Uniform.low = 1", "easy/Uniform.high = 2"
    pushed = "environment_parameters.force_mag = "
    found = recorded(tmp_path, [pushed + "10"], [pushed + "@Curriculum()", *lessons])
    assert [task for task, _ in found] == ["CartPole-v1"] * 2 and len(set(found)) == 2


def test_the_evaluation_environment_names_the_task(tmp_path):
    scored = f"eval/{GYM}.environment_name = 'Pay-v0'"
    found = recorded(tmp_path, [scored], [PAY])
    assert found == [("Pay-v0", "environment_name='CartPole-v1'"), ("Pay-v0", "DQNAgent")]


def test_the_order_of_a_dict_makes_no_other_task(tmp_path):
    options = f"{GYM}.url = {{'a': 1, 'b': 2}}", f"{GYM}.url = {{'b': 2, 'a': 1.0}}"
    assert len(set(recorded(tmp_path, *([PAY, own] for own in options)))) == 1


class Tipping(Pay):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)


@pytest.mark.parametrize(
    "make", [lambda n: gymnasium.wrappers.ClipReward(Pay(), 0, n), lambda n: Tipping(pay=n)]
)
def test_what_a_lambda_gives_a_wrapper_or_a_parent_class_makes_a_task(make, tmp_path):
    for number in 2, 3:
        run_experiment.load_gin_configs([], [*TINY_DQN, RECORD_ONLY])
        folder = tmp_path / str(number)
        run_experiment.Runner(folder, None, lambda n=number: make(n)).run_experiment()
    assert len({task for task, _ in cells(tmp_path)}) == 2


def test_an_id_and_a_function_that_make_the_same_are_one_task(tmp_path):
    recorded(tmp_path, [])
    make = functools.partial(gymnasium.make, "CartPole-v1")
    run_experiment.Runner(tmp_path / "1", None, make, seed=1).run_experiment()
    assert cells(tmp_path) == [("CartPole-v1", "DQNAgent")] * 2


@gin.configurable
def bonus_of_own_code(size=0):
    return size


def test_a_binding_that_only_the_users_code_reads_is_recorded_and_splits_groups(tmp_path):
    found = recorded(tmp_path, *([f"bonus_of_own_code.size = {size}"] for size in (1, 2)))
    assert [group for _, group in found] == ["bonus_of_own_code.size=1", "bonus_of_own_code.size=2"]
    assert "bonus_of_own_code.size = 2" in (tmp_path / "1/config.gin").read_text()


def test_a_dataset_is_its_checksum(tmp_path, monkeypatch):
    offline = "create_runner.schedule = 'offline'", "create_agent.agent_name = 'bc'"
    for action in 0, 1:
        monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / f"data_{action}"))
        record_script("pole/a-v0", gymnasium.make("CartPole-v1"), lambda _, a=action: a, 1)
        recorded(tmp_path / f"runs/{action}", [*offline, "OfflineRunner.dataset = 'pole/a-v0'"])
    copy = shutil.copytree(tmp_path / "data_1/pole/a-v0", tmp_path / "copy")
    recorded(tmp_path / "runs/2", [*offline, f"OfflineRunner.dataset = {str(copy)!r}"])
    first, second, copied = cells(tmp_path / "runs")
    assert first != second == copied and "dataset='pole/a-v0'" in first[0]


@pytest.mark.parametrize(
    ("factory", "wrappers", "is_pooled"),
    [("partial", "[]", False), ("<lambda>", '["Own"]', False), ("Pay", "[]", True)],
)
def test_old_runs_that_may_differ_are_not_pooled(factory, wrappers, is_pooled, tmp_path):
    for seed in 0, 1:
        run = shutil.copytree(STORED / f"v2/sweep/base/seed_{seed}", tmp_path / str(seed))
        record = record_of(run)
        record["settings"]["runner"]["fields"]["create_environment_fn"] = repr(factory)
        made = {"name": "Pay", "argument wrappers": wrappers}
        record["settings"] |= {"made_by_factory": made, "environment": {}, "evaluation": {}}
        (run / "run.json").write_text(json.dumps(record))
    assert (len(set(cells(tmp_path))) == 1) == is_pooled


def test_an_old_run_records_its_constant_when_it_goes_on(tmp_path):
    run = shutil.copytree(STORED / "v2/prioritized", tmp_path / "run")
    record, binding = record_of(run), {f"{GYM}.max_episode_steps": "%old_script.LIMIT"}
    record["settings"]["environment"] |= binding
    record["settings"]["evaluation"] |= {f"eval/{key}": text for key, text in binding.items()}
    (run / "run.json").write_text(json.dumps(record))
    with (run / "config.gin").open("a") as config:
        config.write(f"{GYM}.max_episode_steps = %old_script.LIMIT\n")
    gin.constant("old_script.LIMIT", 400)
    recorded(tmp_path, [f"{GYM}.max_episode_steps = 400"])
    assert len({task for task, _ in cells(tmp_path)}) == 2
    load_run(run).train(1)
    assert len({task for task, _ in cells(tmp_path)}) == 1


def test_a_report_holds_no_absolute_path(tmp_path):
    support.train(tmp_path / "runs/first", *TINY_DQN)
    start = f"Runner.initial_policy = {str(tmp_path / 'runs/first')!r}"
    support.train(tmp_path / "runs/second", *TINY_DQN, start)
    study = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(page, "collect", functools.partial(kept, page.collect, study))
        report(tmp_path / "runs", tmp_path / "report.html")
    (data,) = study
    assert [run["run"] for run in data["runs"]] == ["runs/first", "runs/second"]
    assert "Runner.initial_policy='first'" in data["groups"]
    assert tmp_path.parent.name not in json.dumps(data, default=str)


def kept(function, results, *arguments):
    results.append(function(*arguments))
    return results[-1]
