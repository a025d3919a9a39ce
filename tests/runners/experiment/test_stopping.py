"""Scores, and what follows from them: the best policy, early stopping and callbacks."""

import gin
import gymnasium
import pytest

from agents import load_policy
from tests import support
from tests.runners import disturbances
from tests.runners.disturbances import FOUR_ITERATIONS, NO_EVALUATION, run_in
from tests.support import TINY_DQN

scores, heard = [], []


@gin.configurable
class ScriptedScore(gymnasium.Wrapper):
    """Ends each episode at once, with the score of the iteration under way."""

    def step(self, action):
        observation, *_, info = super().step(action)
        return observation, scores[len(heard)], True, False, info


@gin.configurable
def hear(metrics):
    heard.append(metrics)


SCRIPTED = (
    *TINY_DQN,
    FOUR_ITERATIONS,
    "eval/create_gym_environment.wrappers = [@ScriptedScore]",
    "Runner.callbacks = [@hear]",
)


@pytest.fixture(autouse=True)
def script():
    scores[:], heard[:] = [1, 9, 2, 2, 9, 10], []


@pytest.fixture(scope="module")
def runner():
    return support.build("unused", *SCRIPTED, "Runner.keep_policy_every = 2")


def step_of(policy):
    return load_policy(policy).origin["env_steps"]


def test_the_best_policy_survives_a_restart(tmp_path, runner):
    runner.base_dir = tmp_path
    disturbances.interrupt(runner, 97)
    support.train(tmp_path, *SCRIPTED, "Runner.keep_policy_every = 2")

    assert [line["eval_return"] for line in support.read_log(tmp_path)] == [1, 9, 2, 2]
    assert (step_of(tmp_path / "best_policy.safetensors"), step_of(tmp_path)) == (96, 192)
    kept = {file.name: step_of(file) for file in (tmp_path / "policies").iterdir()}
    assert kept == {"step_96.safetensors": 96, "step_192.safetensors": 192}
    best, second = "best_policy.safetensors", "policies/step_96.safetensors"
    assert (tmp_path / best).read_bytes() == (tmp_path / second).read_bytes()


def test_target_return_stops_a_run_until_it_is_raised(tmp_path, capsys):
    for target, iterations in [(9, 2), (9, 2), (10, 6)]:
        support.build(
            tmp_path, *SCRIPTED, num_iterations=100, target_return=target
        ).run_experiment()
        assert len(support.read_log(tmp_path)) == iterations
        assert f"Reached Runner.target_return = {target}." in capsys.readouterr().out


def test_patience_counts_across_a_restart_and_a_tie_is_no_better(tmp_path, capsys):
    runner = support.build(tmp_path, *SCRIPTED, num_iterations=100, patience=3)
    disturbances.interrupt(runner, 150)
    runner.run_experiment()

    assert [line["eval_return"] for line in support.read_log(tmp_path)] == [1, 9, 2, 2, 9]
    assert "No better score in Runner.patience = 3 iterations." in capsys.readouterr().out


def test_without_evaluation_the_score_is_the_training_return(tmp_path):
    scripted = "create_gym_environment.wrappers = [@ScriptedScore]"
    support.train(
        tmp_path,
        *TINY_DQN,
        FOUR_ITERATIONS,
        NO_EVALUATION,
        scripted,
        "Runner.callbacks = [@hear]",
        "TrainRunner.target_return = 5",
    )
    assert [line["train_return"] for line in support.read_log(tmp_path)] == [1, 9]


def test_callbacks_get_each_line_once_it_is_saved(tmp_path):
    def fail(metrics):
        if metrics.pop("iteration") == 1:
            raise ZeroDivisionError

    runner = support.build(tmp_path, *SCRIPTED, callbacks=[hear, fail])
    with pytest.raises(ZeroDivisionError):
        run_in(tmp_path, runner)
    assert disturbances.saved_step(tmp_path) == 96
    runner.run_experiment()

    untimed = [{k: v for k, v in line.items() if k not in support.TIMINGS} for line in heard]
    assert untimed == support.read_log(tmp_path) and len(heard) == 4
