"""What a run writes, and the folders that it refuses."""

import json
import struct
import time
from pathlib import Path

import jax
import numpy as np
import pytest
from tensorboardX.proto.event_pb2 import Event

from agents import load_policy
from agents.errors import InputError
from runners import run_experiment
from runners.environments.spec import Episode
from runners.experiment.progress import add_episodes, summarise
from tests import support
from tests.runners import disturbances
from tests.runners.disturbances import NO_EVALUATION, TAMPERED, Tampered, run_in
from tests.support import TINY_DQN


def with_info(env, observation, reward, terminated, truncated, info):
    info = {"is_success": np.True_, "side": np.array([2.5]), "name": "pole", "gap": np.nan}
    return observation, reward, terminated, truncated, info


@pytest.fixture(scope="module")
def runner():
    scoped = "eval/create_gym_environment.max_episode_steps = 3"
    return support.build("unused", *TINY_DQN, TAMPERED, scoped)


@pytest.fixture(scope="module")
def folder(tmp_path_factory, runner):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Tampered, "on_step", with_info)
        return run_in(tmp_path_factory.mktemp("run") / "a [1]" / "é", runner).base_dir


def read_events(folder):
    """Reads TensorBoard's records: a length, its checksum, the event, and the event's checksum."""
    (file,) = folder.glob("tensorboard/*.levodopa")
    data, events = file.read_bytes(), []
    while data:
        (length,) = struct.unpack_from("Q", data)
        events.append(Event.FromString(data[12 : 12 + length]))
        data = data[16 + length :]
    return events[1:]


def test_the_folder_holds_what_the_docs_list(folder):
    names = sorted(path.name for path in folder.iterdir())
    assert names == [
        ".lock",
        "best_policy.safetensors",
        "checkpoints",
        "config.gin",
        "episodes.jsonl",
        "metrics.jsonl",
        "policy.safetensors",
        "run.json",
        "tensorboard",
    ]
    page = (support.ROOT / "docs/runs.md").read_text()
    assert [name for name in names if f"| `{name}" not in page] == []


def test_metrics_count_steps_and_updates_and_average_the_episodes(folder):
    lines = list(map(json.loads, (folder / "metrics.jsonl").read_text().splitlines()))
    episodes = support.read_log(folder, "episodes")

    counts = [(line["iteration"], line["env_steps"], line["updates"]) for line in lines]
    assert counts == [(0, 48, 8), (1, 96, 20)]
    assert 0 < lines[0]["wall_seconds"] < lines[1]["wall_seconds"]
    for line in lines:
        assert line["loss"] > 0 and line["gradient_norm"] > 0 and np.isfinite(line["mean_q"])
        assert line["steps_per_second"] > 48 / line["wall_seconds"]
        own = [episode for episode in episodes if 0 <= line["env_steps"] - episode["step"] < 48]
        for phase in ("train", "eval"):
            returns = [episode["return"] for episode in own if episode["phase"] == phase]
            assert line[f"{phase}_episodes"] == len(returns) > 0
            assert line[f"{phase}_return"] == pytest.approx(np.mean(returns))


def test_episodes_carry_on_across_iterations(folder):
    trained = [line for line in support.read_log(folder, "episodes") if line["phase"] == "train"]
    lengths = [line["length"] for line in trained]
    assert [line["step"] for line in trained] == list(np.cumsum(lengths))
    assert [line["return"] for line in trained] == lengths


def test_the_eval_scope_reaches_only_evaluation(folder):
    episodes = support.read_log(folder, "episodes")
    assert [line["length"] for line in episodes if line["phase"] == "eval"] == [3] * 4
    assert all(line["length"] > 3 for line in episodes if line["phase"] == "train")


def test_the_finite_numbers_in_info_are_logged(folder):
    line = support.read_log(folder)[0]
    assert (line["train_is_success"], line["eval_is_success"], line["train_side"]) == (1, 1, 2.5)
    assert not {"train_name", "train_gap"} & line.keys()


def test_a_flag_is_averaged_over_all_episodes_and_an_amount_over_those_that_have_it():
    infos = [{"won": 1.0, "far": 1e308}, {"won": 0.0, "far": 1e308}, {}]
    means = add_episodes({}, [Episode(0, 0, 2.0, 1, info) for info in infos])
    assert summarise(means, "x") == {
        "x_return": 2,
        "x_length": 1,
        "x_episodes": 3,
        "x_won": 1 / 3,
        "x_far": 1e308,
        "x_far/episodes": 1,
    }
    assert summarise({}, "x") == {"x_return": None, "x_length": None, "x_episodes": 0}


def test_tensorboard_matches_the_metrics_after_a_resume(tmp_path, runner):
    began, runner.base_dir = time.time(), tmp_path
    disturbances.interrupt(runner, 60)
    (own := tmp_path / "tensorboard/events.out.tfevents.1.mine").touch()
    runner.run_experiment()

    lines = map(json.loads, (tmp_path / "metrics.jsonl").read_text().splitlines())
    for event, line in zip(read_events(tmp_path), lines, strict=True):
        assert event.step == line["env_steps"] and began < event.wall_time < time.time()
        assert {v.tag: v.simple_value for v in event.summary.value} == pytest.approx(line)
    assert own.exists()


def test_the_record_holds_settings_and_versions(folder):
    record = json.loads((folder / "run.json").read_text())
    settings = record["settings"]

    assert (record["format_version"], record["device"], record["changes"]) == (3, "cpu", [])
    assert record["versions"]["jax"] == jax.__version__ and "git_commit" in record
    assert settings["runner"]["fields"]["training_steps"] == 48
    assert settings["agent"]["fields"]["optimizer"]["fields"]["learning_rate"] == 2.5e-4
    assert settings["environment"]["create_gym_environment.environment_name"] == "'CartPole-v1'"


def test_log_every_n_delays_lines_and_drops_none(tmp_path):
    written = []
    callbacks = [lambda _: written.append(len(support.read_log(tmp_path)))]
    run_experiment.load_gin_configs([], support.TINY_DQN)
    runner = run_experiment.Runner(tmp_path, num_iterations=5, log_every_n=2, callbacks=callbacks)
    with pytest.raises(InputError, match="Pass it as an argument"):
        runner.num_iterations = 6
    runner.run_experiment()

    assert written == [0, 2, 2, 4, 4]
    assert [line["iteration"] for line in support.read_log(tmp_path)] == [0, 1, 2, 3, 4]


def test_zero_iterations_only_record_the_run_in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    support.train(None, *TINY_DQN, NO_EVALUATION, "Runner.num_iterations = 0")

    (made,) = Path("runs").glob("DQNAgent_CartPole-v1_*")
    assert sorted(path.name for path in made.iterdir()) == [".lock", "config.gin", "run.json"]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("config.gin", "mine", "not a run's folder.*config.gin"),
        ("run.json", '{"kind": "mine", "format_version": 7}', "not written by Levodopa"),
        ("run.json", "[]", "not written by Levodopa"),
        ("run.json", '{"kind": "levodopa run", "format_version": 1}', "damaged"),
        ("run.json", '{"kind": "levo', "damaged"),
    ],
)
def test_a_folder_that_holds_something_else_is_left_alone(tmp_path, runner, name, text, message):
    (tmp_path / name).write_text(text)
    with pytest.raises(InputError, match=message):
        run_in(tmp_path, runner)
    assert disturbances.contents(tmp_path) == {tmp_path / name: text.encode()}


@pytest.mark.parametrize(
    ("base_dir", "message"),
    [("file", "is a file"), ("file/run", "is a file"), ("scheme://runs/a", "is a URL")],
)
def test_a_place_that_is_no_folder_is_refused(tmp_path, runner, monkeypatch, base_dir, message):
    monkeypatch.chdir(tmp_path)
    Path("file").touch()
    with pytest.raises(InputError, match=message):
        run_in(base_dir, runner)
    assert list(Path().iterdir()) == [Path("file")]


def test_initial_policy_gives_its_q_values_at_step_zero(tmp_path, folder):
    bindings = (*TINY_DQN, NO_EVALUATION, f"Runner.initial_policy = {str(folder)!r}")
    runner = support.build(tmp_path, *bindings, "Runner.seed = 1")
    disturbances.interrupt(runner, 1)

    observations = np.random.default_rng(0).normal(size=(5, 4))
    np.testing.assert_array_equal(
        load_policy(tmp_path).q_values(observations), load_policy(folder).q_values(observations)
    )
    state = runner.driver.agent_state
    assert support.trees_equal(state.target_params, state.params)


def test_initial_policy_of_another_task_names_the_layers_that_misfit(tmp_path, folder):
    bindings = (*TINY_DQN, NO_EVALUATION, f"Runner.initial_policy = {str(folder)!r}")
    acrobot = "create_gym_environment.environment_name = 'Acrobot-v1'"
    with pytest.raises(InputError, match=r"\S+/kernel is \(4, 8\) but should be \(6, 8\)"):
        support.train(tmp_path / "run", *bindings, acrobot)
    assert not (tmp_path / "run").exists()
