"""Every number has a limit, which is checked before any environment opens."""

import inspect
import sys
import typing

import gin
import gymnasium
import pytest

from agents import Adam, InputError
from agents.settings import annotations, gin_internals, normalise
from runners.run_experiment import Runner
from tests import support
from tests.runners.gin_config.commands import agent_of, run_train

opened = []
gin.constant("test_limits.BILLION", 10**9)


@gin.configurable
def recorded_cartpole():
    opened.append("CartPole-v1")
    return gymnasium.make("CartPole-v1")


RECORDED = ("Runner.create_environment_fn = @recorded_cartpole", "--agent_name=ppo", "--dry_run")
TOO_LARGE = {
    "Runner.num_envs = 1e9": "Runner.num_envs is too large, at 1,000,000,000. The limit is 1,048,5",
    "PPOAgent.rollout_length = 1e9": "The limit is 10,000,000.",
    "A = 1e9\nB = %A\nPPOAgent.num_epochs = %B": "The limit is 100,000.",
    "PPOAgent.num_epochs = %test_limits.BILLION": "The limit is 100,000.",
    "WIDTH = 1e9\nPPOAgent.network = @a/MLP()\na/MLP.hidden_sizes = [8, %WIDTH]": "a/MLP.hidden_s",
    f"MLP.hidden_sizes = {(8,) * 101}": "has 101 items. The limit is 100.",
    "NatureCNN.convolutions = [[8, 1e9, 1]]": "The limit is 100,000.",
    "eval/create_atari_environment.frame_skip = 1e9": "The limit is 1,000.",
    f"Runner.training_steps = {10**400}": "at 1e400. The limit is 9.2e18.",
    f"Runner.seed = {2**128}": "The limit is 3.4e38.",
    "Adam.learning_rate = 1e39": "The limit is 3.4e38.",
    "PPOAgent.initial_log_std = -1e39": "The limit is -3.4e38.",
    "ClassicControlDQNNetwork.num_layers = 1e12": "num_layers is too large",
    "Curriculum.min_lesson_length = 1e9": "The limit is 1,000,000.",
}


@pytest.mark.parametrize("binding", TOO_LARGE, ids=lambda binding: binding[:40])
def test_a_number_past_its_limit_is_refused_before_an_environment_opens(binding):
    opened.clear()
    status, _, message = run_train(*RECORDED, binding)
    assert (status, opened) == (2, [])
    assert TOO_LARGE[binding] in message


def test_overridden_numbers_and_unused_values_of_any_type_pass():
    opened.clear()
    overridden = ("PPOAgent.rollout_length = 1e9", "PPOAgent.rollout_length = 64")
    unused = ("SACAgent.num_critics = 'many'", "RainbowAgent.num_atoms = -1")
    assert run_train(*RECORDED, *overridden, *unused).status == 0
    assert opened


def test_limits_hold_in_python_too():
    opened.clear()
    with pytest.raises(InputError, match=r"Runner\.num_envs is too large"):
        Runner(create_environment_fn=recorded_cartpole, num_envs=10**5000)
    with pytest.raises(InputError, match=r"Adam\.beta1 must be a finite number"):
        Adam(beta1=10**400)
    assert opened == []


@pytest.mark.parametrize("never", [1e12, sys.maxsize])
def test_a_period_that_means_never_is_legal(never):
    names = ("target_update_period", "update_period", "min_replay_history", "epsilon_decay_period")
    agent = agent_of(*support.TINY_DQN, *(f"DQNAgent.{name} = {never}" for name in names))
    assert {getattr(agent, name) for name in names} == {int(never)}


@pytest.mark.parametrize("driver", [(), (support.COMPILED,)], ids=["host", "compiled"])
def test_limits_that_mean_never_train(tmp_path, driver):
    names = (
        *("DQNAgent.target_update_period", "DQNAgent.epsilon_decay_period", "Runner.patience"),
        *("Runner.max_steps_per_episode", "create_gym_environment.max_episode_steps"),
    )
    never = [f"{name} = {sys.maxsize}" for name in names]
    support.train(tmp_path, *support.TINY_DQN, *driver, *never)
    assert support.read_log(tmp_path)[-1]["updates"] == 20


@pytest.mark.parametrize(
    "bindings",
    [
        ("Runner.num_envs = 1e4", "PPOAgent.rollout_length = 1e7"),
        ("PPOAgent.num_epochs = 1e5", "PPOAgent.rollout_length = 1e7"),
    ],
)
def test_legal_numbers_that_are_too_much_together_are_refused(bindings):
    opened.clear()
    status, _, message = run_train(*RECORDED, *bindings)
    assert (status, len(opened)) == (2, 1) and "does not fit in" in message


def test_a_seed_of_128_bits_trains(tmp_path):
    support.train(tmp_path, *support.TINY_DQN, f"Runner.seed = {2**128 - 1}")
    assert len(support.read_log(tmp_path)) == 2


def takes_whole_numbers(annotation):
    return annotation is int or any(map(takes_whole_numbers, typing.get_args(annotation)))


def test_every_whole_number_of_a_built_in_configurable_has_a_limit():
    fields = {}
    for selector, configurable in gin_internals.CONFIGURABLES.items():
        if configurable.wrapped.__module__.startswith(("agents.", "runners.")):
            if inspect.isclass(configurable.wrapped):
                declared = annotations(configurable.wrapped)
            else:
                declared = typing.get_type_hints(configurable.wrapped, include_extras=True)
            fields |= {f"{selector}.{n}": a for n, a in declared.items() if takes_whole_numbers(a)}
    assert len(fields) > 100
    for name, annotation in fields.items():
        with pytest.raises(InputError, match="The limit is"):
            normalise(name, annotation, 10**40)
