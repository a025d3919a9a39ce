"""A setting with no effect is refused where it would be varied, and otherwise labels no group."""

import json

import gin
import jax
import pytest

from agents import MLP, DQNAgent, InputError, register_agent
from runners.report import table
from runners.search import search
from runners.sweep import sweep
from runners.train import load_run, train
from tests import support

PENDULUM = "create_gym_environment.environment_name = 'Pendulum-v1'"
CROSSQ = "create_agent.agent_name = 'crossq'", PENDULUM, "CrossQAgent.network = @MLP()"
RAINBOW = ("create_agent.agent_name = 'rainbow'",)


@register_agent("forgetful")
class Forgetful(DQNAgent):
    bonus: float = 0.0

    def target(self, state, batch, key):
        _ = batch.reward + self.bonus
        return super().target(state, batch, key)


@register_agent("shaped_on_the_host")
class ShapedOnTheHost(DQNAgent):
    bonus: float = 0.0

    def target(self, state, batch, key):
        reward = jax.pure_callback(lambda own: own + self.bonus, batch.reward, batch.reward)
        return super().target(state, batch._replace(reward=reward), key)


def test_a_setting_that_only_a_callback_reads_counts(tmp_path):
    own = *support.TINY_DQN, "create_agent.agent_name = 'shaped_on_the_host'"
    assert not support.build(tmp_path, *own, "ShapedOnTheHost.bonus = 1.0").spec.unused
    sweep([], own, tmp_path, grid=["ShapedOnTheHost.bonus = [0.0, 1.0]"], dry_run=True)


@pytest.mark.parametrize(
    ("bindings", "axis"),
    [
        ((), "Runner.schedule_steps = [100, 200]"),
        ((), "PPOAgent.gamma = [0.9, 0.99]"),
        (CROSSQ, "CrossQAgent.tau = [0.01, 0.1]"),
        (RAINBOW, "DQNAgent.loss_type = ['huber', 'mse']"),
        ((), "ReplayBuffer.priority_exponent = [0.2, 0.6]"),
        (["DQNAgent.tau = 0.1"], "DQNAgent.target_update_period = [10, 20]"),
        (["create_agent.agent_name = 'forgetful'"], "Forgetful.bonus = [0.0, 1.0]"),
    ],
)
def test_a_grid_axis_with_no_effect_is_refused(tmp_path, bindings, axis):
    with pytest.raises(InputError, match=f"varies {axis.split()[0]}, but that has no effect"):
        sweep([], [*support.TINY_DQN, *bindings], tmp_path / "sweep", grid=[axis], dry_run=True)
    assert not (tmp_path / "sweep").exists()


@gin.configurable(module="axes")
def called_late(bonus=0.0):
    return bonus


def test_a_macro_of_a_function_that_may_be_called_late_counts(tmp_path, capsys):
    own = *support.TINY_DQN, "called_late.bonus = %late_bonus", "late_bonus = 0.0"
    sweep([], own, tmp_path, grid=["late_bonus = [0.0, 1.0]"], dry_run=True)
    assert "the macro" not in capsys.readouterr().err


def test_so_is_a_space(tmp_path):
    space = ["DQNAgent.noise_scale = uniform(0.1, 1.0)"]
    with pytest.raises(InputError, match="no run would use it"):
        search([], support.TINY_DQN, tmp_path / "search", space=space, dry_run=True)


@pytest.mark.parametrize(
    "grid",
    [
        ["DQNAgent.loss_type = ['huber', 'mse']", "create_agent.agent_name = ['rainbow', 'dqn']"],
        ["DQNAgent.min_replay_history = [16, 17]"],
        ["DQNAgent.epsilon_eval = [0.0, 0.1]"],
        ["DQNAgent.epsilon_decay_period = [10, 20]"],
        ["ReplayBuffer.replay_capacity = [64, 128]"],
        ["Runner.worker_processes = [False]", "Runner.log_every_n = [1, 2]"],
    ],
)
def test_an_axis_that_has_one_on_some_runs_is_taken(tmp_path, grid, capsys):
    sweep([], support.TINY_DQN, tmp_path, grid=grid, dry_run=True)
    assert "Points: " in capsys.readouterr().out


@pytest.mark.parametrize(
    ("bindings", "setting"),
    [(RAINBOW, "RainbowAgent.loss_type = 'mse'"), (CROSSQ, "CrossQAgent.tau = 0.5")],
)
def test_a_single_one_is_named_and_labels_no_group(tmp_path, capsys, bindings, setting):
    name = setting.split()[0]
    support.train(tmp_path / "plain", *support.TINY_DQN, *bindings)
    assert name not in capsys.readouterr().err
    support.train(tmp_path / "bound", *support.TINY_DQN, *bindings, setting, "Runner.seed = 1")
    assert f"nothing uses {name}" in capsys.readouterr().err
    assert len({row["group"] for row in table(tmp_path)}) == 1
    # An earlier release did not record which settings were unused.
    record = json.loads((tmp_path / "bound/run.json").read_text())
    del record["settings"]["gin"]["unused"]
    (tmp_path / "earlier").mkdir()
    (tmp_path / "earlier/run.json").write_text(json.dumps(record))
    (tmp_path / "earlier/metrics.jsonl").write_text((tmp_path / "bound/metrics.jsonl").read_text())
    assert len({row["group"] for row in table(tmp_path)}) == 1


def test_a_presets_own_is_not_named_but_a_keyword_of_train_is(tmp_path, capsys):
    runner = support.build(tmp_path, files=["configs/classic/rainbow_cartpole.gin"])
    assert runner.spec.unused == {"loss_type": "huber"} and not capsys.readouterr().err
    small = {"steps": 8, "evaluation_episodes": 0, "network": MLP(hidden_sizes=(4,))}
    train("dqn", "CartPole-v1", base_dir=tmp_path, noise_scale=0.1, **small)
    assert "nothing uses DQNAgent.noise_scale." in capsys.readouterr().err
    load_run(tmp_path).train(steps=8)
    assert "nothing uses" not in capsys.readouterr().err
