"""Kills, full disks, damaged files and NaNs cost at most the work since the last checkpoint."""

import errno
import itertools
import json
import os
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest

from agents import load_policy
from agents.errors import InputError
from agents.policy import tensor_file
from runners.support.errors import RunError
from tests import support
from tests.runners import disturbances
from tests.runners.disturbances import (
    FOUR_ITERATIONS,
    NO_EVALUATION,
    TAMPERED,
    Tampered,
    outcome,
    run_in,
)
from tests.support import COMPILED, TINY_DQN


@pytest.fixture(scope="module")
def runner():
    return support.build("unused", *TINY_DQN, FOUR_ITERATIONS, TAMPERED)


@pytest.fixture(scope="module")
def finished(tmp_path_factory, runner):
    """The folder of an undisturbed run, and its outcome."""
    folder = tmp_path_factory.mktemp("finished")
    return folder, outcome(run_in(folder, runner))


@pytest.fixture
def expected(finished):
    return finished[1]


@pytest.fixture
def copy(tmp_path, finished):
    return shutil.copytree(finished[0], tmp_path / "run")


@pytest.fixture(autouse=True)
def quick_disk(monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda _: None)


@pytest.mark.parametrize("log_every_n", [1, 3])
def test_a_kill_at_any_write_loses_nothing(tmp_path, expected, monkeypatch, log_every_n):
    """A kill leaves the files as they are, so a copy of the folder stands for one."""
    runner = support.build("unused", *TINY_DQN, FOUR_ITERATIONS, TAMPERED, log_every_n=log_every_n)
    copies = {}

    def copy_first(function):
        def call(*arguments, **keywords):
            if (files := frozenset(disturbances.contents(tmp_path / "run").items())) not in copies:
                copies[files] = shutil.copytree(tmp_path / "run", tmp_path / str(len(copies)))
            return function(*arguments, **keywords)

        return call

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", copy_first(os.fsync))
        patch.setattr(Path, "unlink", copy_first(Path.unlink))
        run_in(tmp_path / "run", runner)

    folders = list(copies.values())
    assert sum(any(folder.rglob("*.partial")) for folder in folders) > 20
    for folder in folders[::log_every_n]:
        assert outcome(run_in(folder, runner)) == expected, folder


def test_a_full_disk_at_any_write_is_reported_and_resumed(tmp_path, runner, expected, monkeypatch):
    for room in range(0, 48, 3):
        writes = itertools.count()

        def fsync(_, room=room, writes=writes):
            if next(writes) >= room:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

        with monkeypatch.context() as patch:
            patch.setattr(os, "fsync", fsync)
            with pytest.raises(RunError, match=r"No space left.*last good checkpoint stays"):
                run_in(tmp_path / str(room), runner)
        assert not any(tmp_path.rglob("*.partial"))
        assert outcome(run_in(tmp_path / str(room), runner)) == expected, room


def cut(path):
    path.write_bytes(path.read_bytes()[:-9])


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[-1] ^= 1
    path.write_bytes(data)


def empty(path):
    path.write_bytes(b"")


def alter_header(path):
    path.write_bytes(path.read_bytes().replace(b'env_steps\\": 192', b'env_steps\\": 193'))


@pytest.mark.parametrize("damage", [cut, flip_a_bit, empty, alter_header])
def test_a_damaged_newest_checkpoint_falls_back(copy, runner, expected, capsys, damage):
    older, newest = disturbances.checkpoints(copy)
    damage(newest)

    assert outcome(run_in(copy, runner)) == expected
    printed = capsys.readouterr()
    assert f"Notice: {newest} " in printed.err and f"Falling back to {older.name}" in printed.err
    assert "at step 144" in printed.out
    assert disturbances.checkpoints(copy) == [older, newest.with_stem("00000005")]


@pytest.mark.parametrize("damage", [cut, flip_a_bit, Path.unlink])
def test_damaged_newest_replay_falls_back(tmp_path, runner, expected, capsys, damage):
    runner.base_dir = tmp_path
    disturbances.interrupt(runner, 120)
    damage(piece := max(tmp_path.glob("checkpoints/replay/*")))

    assert outcome(run_in(tmp_path, runner)) == expected
    printed = capsys.readouterr()
    assert piece.name in printed.err and "at step 96" in printed.out


def test_a_run_with_no_whole_checkpoint_never_starts_afresh(copy, runner):
    for file in disturbances.checkpoints(copy):
        cut(file)
    before = disturbances.contents(copy)
    with pytest.raises(InputError, match=r"No checkpoint .* is whole.*initial_policy"):
        run_in(copy, runner)
    assert disturbances.contents(copy) == before


@pytest.mark.parametrize("also_deleted", ["metrics.jsonl", "policy.safetensors"])
def test_results_without_checkpoints_are_never_overwritten(copy, runner, also_deleted):
    shutil.rmtree(copy / "checkpoints")
    (copy / also_deleted).unlink()
    with pytest.raises(InputError, match="holds results but no checkpoint"):
        run_in(copy, runner)


def test_a_checkpoint_of_a_newer_format_is_refused_and_kept(copy, runner):
    newest = disturbances.checkpoints(copy)[-1]
    tensor_file.write(newest, "checkpoint", {"format_version": 99}, {"x": np.zeros(1)})
    before = disturbances.contents(copy)
    with pytest.raises(InputError, match=f"{newest.name} has format version 99.*Upgrade"):
        run_in(copy, runner)
    assert disturbances.contents(copy) == before


def test_a_record_of_a_newer_format_is_refused(copy, runner):
    record = json.loads((copy / "run.json").read_text())
    (copy / "run.json").write_text(json.dumps({"kind": record["kind"], "format_version": 99}))
    with pytest.raises(InputError, match=r"run\.json has format version 99.*Upgrade"):
        run_in(copy, runner)


def test_logs_that_an_editor_saved_lose_no_line(copy, runner, expected):
    for name in ("metrics.jsonl", "episodes.jsonl"):
        (copy / name).write_bytes((copy / name).read_bytes().replace(b"\n", b"\r\n").rstrip())
    cut(disturbances.checkpoints(copy)[-1])
    assert outcome(run_in(copy, runner)) == expected


def test_a_deleted_log_gets_a_notice(copy, runner, capsys):
    (copy / "metrics.jsonl").unlink()
    run_in(copy, runner)
    assert "metrics.jsonl has lost lines" in capsys.readouterr().err
    assert [line["iteration"] for line in support.read_log(copy)] == [3]


def spoil(monkeypatch, runner, step, **values):
    """Makes the training environment return these values at one step."""
    steps_before = disturbances.clock_of(runner)

    def on_step(env, observation, reward, *rest):
        if steps_before(env) + 1 == step:
            observation = observation + np.array([0, 0, values.get("observation", 0), 0])
            reward = values.get("reward", reward)
        return observation, reward, *rest

    monkeypatch.setattr(Tampered, "on_step", on_step)


@pytest.mark.parametrize(
    ("step", "field", "value", "saved"),
    [
        (37, "observation", np.nan, 0),
        (37, "reward", np.nan, 0),
        (100, "observation", -np.inf, 96),
        (144, "reward", np.inf, 96),
    ],
)
def test_a_bad_number_from_the_environment_names_step_and_field(
    tmp_path, runner, expected, monkeypatch, step, field, value, saved
):
    with monkeypatch.context() as patch:
        spoil(patch, runner, step, **{field: value})
        with pytest.raises(
            RunError, match=f"{field} is NaN or infinite at training step {step}\\."
        ):
            run_in(tmp_path, runner)

    assert disturbances.saved_step(tmp_path) == saved
    assert outcome(run_in(tmp_path, runner)) == expected


def test_a_bad_first_observation_leaves_nothing_in_the_way(tmp_path, runner, expected, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(Tampered, "on_reset", lambda _, seen, info: (seen * np.nan, info))
        with pytest.raises(RunError, match=r"observation is NaN or infinite at training step 0\."):
            run_in(tmp_path, runner)
    assert outcome(run_in(tmp_path, runner)) == expected


def test_a_bad_reward_in_evaluation_is_named(tmp_path, runner, monkeypatch):
    spoil(monkeypatch, runner, 49, reward=np.nan)
    with pytest.raises(RunError, match=r"reward is NaN or infinite at evaluation step 1\."):
        run_in(tmp_path, runner)
    assert disturbances.saved_step(tmp_path) == 0


def test_a_loss_that_overflows_names_its_step(tmp_path, runner, monkeypatch):
    monkeypatch.setattr(Tampered, "on_step", lambda _, seen, reward, *rest: (seen, 3e38, *rest))
    with pytest.raises(RunError, match=r"agent's loss is NaN or infinite at training step 2[04]:"):
        run_in(tmp_path, runner)
    assert disturbances.saved_step(tmp_path) == 0


def test_a_bad_parameter_is_named_and_never_saved(tmp_path, runner, monkeypatch):
    run = runner.open().driver.run

    def spoil_after(steps, **options):
        episodes, driver = run(steps), runner.driver
        if driver.step == 96:
            params = jax.tree.map(lambda leaf: leaf * np.inf, driver.agent_state.params)
            driver.agent_state = driver.agent_state._replace(params=params)
        return episodes

    monkeypatch.setattr(runner.driver, "run", spoil_after)
    with pytest.raises(
        RunError, match=r"parameter \S+/bias is NaN or infinite by training step 96"
    ):
        run_in(tmp_path, runner)
    assert disturbances.saved_step(tmp_path) == 48
    assert np.isfinite(load_policy(tmp_path).q_values(np.zeros(4))).all()


def test_the_compiled_driver_names_the_step_of_a_bad_number(tmp_path):
    # The first step multiplies an acceleration by this time step.
    bindings = (*TINY_DQN, COMPILED, NO_EVALUATION, "create_gym_environment.tau = 3e38")
    with pytest.raises(RunError, match=r"observation is NaN or infinite at training step 1\."):
        support.train(tmp_path, *bindings)
    assert disturbances.saved_step(tmp_path) == 0
