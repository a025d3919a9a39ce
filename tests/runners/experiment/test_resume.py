"""Resuming at awkward moments, and with other settings. tests/doors resumes each feature."""

import json
import re
import shutil
import signal

import jax
import numpy as np
import pytest

from agents.errors import InputError
from agents.policy import tensor_file
from runners.experiment.progress import Progress
from runners.support.errors import Interrupted
from tests import support
from tests.runners import disturbances
from tests.runners.disturbances import (
    FOUR_ITERATIONS,
    NO_EVALUATION,
    TAMPERED,
    Tampered,
    interrupt,
    outcome,
)
from tests.support import TINY_DQN


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    return support.train(tmp_path_factory.mktemp("undisturbed"), *TINY_DQN, FOUR_ITERATIONS)


@pytest.fixture(scope="module")
def two_iterations(tmp_path_factory):
    return support.train(tmp_path_factory.mktemp("two_iterations"), *TINY_DQN).base_dir


@pytest.fixture
def half_done(tmp_path, two_iterations):
    return shutil.copytree(two_iterations, tmp_path / "run")


def recorded_changes(folder):
    return [
        tuple(change.values())
        for change in json.loads((folder / "run.json").read_text())["changes"]
    ]


def test_a_finished_run_extends_and_then_stays_as_it_is(half_done, undisturbed, capsys):
    runner = support.train(half_done, *TINY_DQN, FOUR_ITERATIONS)
    assert outcome(runner) == outcome(undisturbed)
    assert recorded_changes(half_done) == [(96, "Runner.num_iterations", 2, 4)]
    assert "at step 96" in capsys.readouterr().out

    before = disturbances.contents(half_done / "checkpoints"), support.read_log(half_done)
    runner.run_experiment()
    assert (disturbances.contents(half_done / "checkpoints"), support.read_log(half_done)) == before
    assert "Finished 4 iterations" in capsys.readouterr().out


def test_evaluation_does_not_change_training(tmp_path, undisturbed):
    runner = support.train(tmp_path, *TINY_DQN, FOUR_ITERATIONS, NO_EVALUATION)

    assert disturbances.training_state(runner) == disturbances.training_state(undisturbed)
    assert support.read_log(tmp_path) == [
        {**line, "eval_return": None, "eval_length": None, "eval_episodes": 0}
        for line in support.read_log(undisturbed.base_dir)
    ]
    assert not (tmp_path / "best_policy.safetensors").exists()


def test_a_signal_during_evaluation_repeats_only_the_evaluation(half_done, undisturbed):
    runner = support.build(half_done, *TINY_DQN, FOUR_ITERATIONS)
    handler = signal.getsignal(signal.SIGINT)
    stop = interrupt(runner, 144, signal.SIGINT)
    assert stop.signal_number == signal.SIGINT
    assert len(support.read_log(half_done)) == 2
    assert signal.getsignal(signal.SIGINT) is handler

    runner.run_experiment()
    assert outcome(runner) == outcome(undisturbed)


def test_a_signal_after_the_last_save_is_not_swallowed(half_done):
    callbacks = [lambda _: signal.raise_signal(signal.SIGTERM)]
    runner = support.build(half_done, *TINY_DQN, "Runner.num_iterations = 3", callbacks=callbacks)
    with pytest.raises(Interrupted, match="SIGTERM and saved at step 144"):
        runner.run_experiment()
    assert [file.stem for file in disturbances.checkpoints(half_done)] == ["00000002", "00000003"]


def test_a_changed_setting_is_applied_and_recorded(half_done, capsys):
    changed = (*TINY_DQN, "Runner.num_iterations = 3", "RMSProp.learning_rate = 0.0")
    before = tensor_file.read(half_done / "policy.safetensors", "policy").arrays
    support.train(half_done, *changed)
    after = tensor_file.read(half_done / "policy.safetensors", "policy").arrays

    assert support.read_log(half_done)[-1]["updates"] == 32
    assert support.trees_equal(before, after)
    assert (96, "RMSProp.learning_rate", 2.5e-4, 0.0) in recorded_changes(half_done)
    assert "RMSProp.learning_rate from 0.00025 to 0.0" in capsys.readouterr().err
    assert "RMSProp.learning_rate = 0.0\n" in (half_done / "config.gin").read_text()


@pytest.mark.parametrize(
    ("bindings", "named"),
    [
        (
            ["MLP.hidden_sizes = (9,)", "Runner.seed = 1", "ReplayBuffer.replay_capacity = 65"],
            ["MLP.hidden_sizes from [8] to [9]", "seed from 0 to 1", "capacity from 64 to 65"],
        ),
        (
            ["DQNAgent.optimizer = @Adam()", "create_gym_environment.sutton_barto_reward = True"],
            ["optimizer from RMSProp to Adam", "sutton_barto_reward from (unset) to True"],
        ),
        (["create_agent.agent_name = 'quantile'"], ["agent_name from DQNAgent to QuantileAgent"]),
    ],
)
def test_a_change_that_cannot_apply_is_refused_by_name(half_done, bindings, named):
    before = disturbances.contents(half_done)
    with pytest.raises(InputError, match="cannot resume") as error:
        support.train(half_done, *TINY_DQN, FOUR_ITERATIONS, NO_EVALUATION, *bindings)
    assert [name for name in named if name not in error.value.message] == []
    assert disturbances.contents(half_done) == before


def test_a_field_that_the_stored_run_lacks_had_its_default(half_done):
    record = json.loads((half_done / "run.json").read_text())
    for field in "gamma", "min_replay_history":
        del record["settings"]["agent"]["fields"][field]
    (half_done / "run.json").write_text(json.dumps(record))
    support.train(half_done, *TINY_DQN, FOUR_ITERATIONS)
    assert recorded_changes(half_done) == [
        (96, "Runner.num_iterations", 2, 4),
        (96, "DQNAgent.min_replay_history", 20_000, 16),
    ]


def test_scores_are_compared_only_within_one_phase_and_environment():
    progress = Progress()
    progress.evaluate_on({"size": "5"})
    assert progress.finish_iteration(1, "eval", 9.0)
    assert progress.finish_iteration(2, "train", 1.0)
    progress.evaluate_on({"size": "5"})
    assert not progress.finish_iteration(3, "eval", 2.0)
    progress.evaluate_on({"size": "50"})
    assert progress.finish_iteration(4, "eval", 2.0)


def test_an_environment_that_ignores_its_seed_resumes_with_a_notice(tmp_path, monkeypatch, capsys):
    noise = np.random.default_rng(0)
    monkeypatch.setattr(
        Tampered, "on_step", lambda _, seen, *rest: (seen + noise.random(4) / 100, *rest)
    )
    runner = support.build(tmp_path, *TINY_DQN, NO_EVALUATION, TAMPERED)
    interrupt(runner, 5)
    runner.run_experiment()

    assert "1 of 1 environments did not repeat their episode" in capsys.readouterr().err
    first = support.read_log(tmp_path, "episodes")[0]
    assert first["step"] == 5 + first["length"]
    assert support.read_log(tmp_path)[-1]["env_steps"] == 96


def test_the_example_in_the_docs(tmp_path, monkeypatch, capsys):
    page = (support.ROOT / "docs/runs.md").read_text()
    monkeypatch.chdir(tmp_path)
    exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], {"__name__": "__main__"})

    assert "Resuming runs/example at step 96" in capsys.readouterr().out
    assert [line["env_steps"] for line in support.read_log("runs/example")] == [48, 96, 144, 192]


@pytest.mark.parametrize("driver", [(), (support.COMPILED,)], ids=["host", "compiled"])
def test_nothing_compiles_after_the_first_iteration(driver, tmp_path, caplog):
    # This capacity is no other test's, so the programs are new to the process.
    own = "Runner.num_iterations = 3", "ReplayBuffer.replay_capacity = 61"
    counts = []
    callbacks = [lambda _: counts.append(caplog.text.count("Compiling"))]
    runner = support.build(tmp_path, *support.TINY_DQN, *own, *driver, callbacks=callbacks)
    with jax.log_compiles():
        runner.run_experiment()
    assert 0 < counts[0] == counts[-1]
