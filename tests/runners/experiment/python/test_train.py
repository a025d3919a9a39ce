"""`train`, `load_run` and `Run`."""

import functools
import json
import signal
from unittest import mock

import flax.linen as nn
import gin
import gymnasium
import numpy as np
import pytest

from agents import MLP, Adam, DQNAgent, InputError, PPOAgent
from agents.settings import gin_internals
from runners import run_experiment
from runners.evaluate import evaluate
from runners.experiment import display
from runners.experiment.python import arguments
from runners.export import export
from runners.hooks import Hook
from runners.report import table
from runners.train import load_run, train
from tests import support

TINY = {"num_envs": 2, "rollout_length": 8, "num_epochs": 1, "evaluation_episodes": 2}


def ppo(folder, environment="CartPole-v1", steps=32, **settings):
    settings = {**TINY, "network": MLP(hidden_sizes=(4,)), "training_steps": 16, **settings}
    return train(PPOAgent, environment, steps=steps, base_dir=folder, **settings)


def settings_of(folder):
    return json.loads((folder / "run.json").read_text())["settings"]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    own = {"optimizer": Adam(learning_rate=1e-3), "gamma": 0.9, "seed": 3}
    return ppo(tmp_path_factory.mktemp("runs") / "run", **own)


def test_numpy_numbers_among_the_options_count_as_plain_ones(tmp_path):
    options = {"max_episode_steps": np.int64(3), "reset_options": {"low": np.float32(-0.25)}}
    ppo(tmp_path, environment_options=options)
    assert load_run(tmp_path).evaluate(episodes=1)["lengths"][0] <= 3


def test_a_run_knows_itself(run):
    assert (run.seed, run.env_steps, len(run.metrics)) == (3, 32, 2)
    assert (run.agent.gamma, run.settings["gamma"]) == (0.9, 0.9)
    assert run.settings["optimizer.learning_rate"] == 1e-3
    assert support.trees_equal(run.state.params, run.policy.params)
    assert run.policy is run.policy
    assert run.sample(5).observation.shape == (5, 4)
    assert "PPOAgent on CartPole-v1: seed 3, 32 steps, eval_return" in repr(run)
    record = json.loads((run.base_dir / "run.json").read_text())
    assert record["preset"] == "configs/classic/ppo_cartpole.gin"


def test_the_other_commands_take_it(run, tmp_path):
    assert run.evaluate(episodes=2) == evaluate(run.base_dir, episodes=2)
    assert table(run.base_dir)[0]["env_steps"] == 32
    assert export(run.base_dir, tmp_path / "a.onnx").inputs


def test_its_plot_has_the_returns(run):
    (axes,) = run.plot().axes
    assert axes.lines[0].get_ydata().tolist() == [line["eval_return"] for line in run.metrics]
    assert run.plot(axes, label="$x^{") is axes.figure
    axes.figure.canvas.draw()


def test_its_config_repeats_it(run, tmp_path):
    support.train(tmp_path, files=[run.base_dir / "config.gin"])
    assert settings_of(tmp_path) == settings_of(run.base_dir)
    assert support.read_log(tmp_path) == support.read_log(run.base_dir)


def test_the_config_of_a_runner_with_a_lambda_holds_its_values(tmp_path):
    def create_agent(env):
        spaces = {"observation_space": env.observation_space, "action_space": env.action_space}
        optimizer = Adam(learning_rate=1e-3)
        return PPOAgent(**spaces, optimizer=optimizer, gamma=0.9, network=MLP(hidden_sizes=(4,)))

    run_experiment.load_gin_configs([], [*support.TINY_DQN, "Runner.num_iterations = 0"])
    run_experiment.Runner(tmp_path / "a", create_agent, callbacks=[print]).run_experiment()
    config = tmp_path / "a/config.gin"
    support.train(tmp_path / "b", files=[config])
    assert settings_of(tmp_path / "b")["agent"] == settings_of(tmp_path / "a")["agent"]
    assert "gin cannot express it: Runner.callbacks = [print]" in config.read_text()


def test_training_on_equals_training_at_once(run, tmp_path):
    own = {"optimizer": Adam(learning_rate=1e-3), "gamma": 0.9, "seed": 3}
    ppo(tmp_path, steps=16, **own)
    longer = load_run(tmp_path).train(steps=16)
    assert support.trees_equal(longer.state, run.state)
    assert support.read_log(tmp_path) == support.read_log(run.base_dir)


@pytest.mark.parametrize(("steps", "iterations", "total"), [(160, 10, 160), (200, 13, 208)])
def test_steps_are_divided_into_about_ten_iterations(tmp_path, steps, iterations, total):
    run = train("ppo", "CartPole-v1", steps=steps, base_dir=tmp_path, **TINY)
    assert (len(run.metrics), run.env_steps) == (iterations, total)


def test_neither_touches_the_loaded_config(tmp_path):
    run_experiment.load_gin_configs(["configs/classic/dqn_cartpole.gin"], ["Adam.epsilon = 0.5"])
    before = gin.config_str(), dict(gin_internals.BINDINGS)
    run = ppo(tmp_path, steps=16, optimizer=Adam(learning_rate=1e-3))
    evaluate(tmp_path, episodes=1)
    assert (gin.config_str(), gin_internals.BINDINGS) == before
    assert (run.agent.optimizer.epsilon, run.agent.network.layer_norm) == (1e-8, False)


def test_two_lambdas_are_two_tasks(tmp_path):
    ppo(tmp_path / "a", lambda: gymnasium.make("CartPole-v1"), 16)
    ppo(tmp_path / "b", lambda: gymnasium.make("Acrobot-v1", max_episode_steps=5), 16)
    assert sorted(row["task"] for row in table(tmp_path)) == ["Acrobot-v1", "CartPole-v1"]


def test_a_lambda_is_needed_again_and_must_make_the_same(tmp_path):
    def pendulum(g):
        return lambda: gymnasium.make("Pendulum-v1", g=g, max_episode_steps=5)

    ppo(tmp_path, pendulum(3.0), 16)
    with pytest.raises(InputError, match="Pass it again"):
        load_run(tmp_path)
    with pytest.raises(InputError, match=r"environment's argument g from 3.0 to 9.0"):
        load_run(tmp_path, pendulum(9.0)).train(16)
    again = load_run(tmp_path, pendulum(3.0)).train(16)
    assert (again.env_steps, again.evaluate(1)["lengths"]) == (32, [5])


def test_a_network_that_gin_cannot_name_is_named_and_kept(tmp_path):
    class Own(nn.Module):
        width: int = 2

        @nn.compact
        def __call__(self, x):
            return nn.Dense(self.width)(x)

    ppo(tmp_path, steps=16, network=Own(width=3), environment_options={"max_episode_steps": 4})
    assert "cannot express it: PPOAgent.network = Own" in (tmp_path / "config.gin").read_text()
    run = load_run(tmp_path).train(16)
    assert (run.agent.network.width, run.metrics[-1]["eval_length"]) == (3, 4)


@pytest.mark.parametrize("is_notebook", [False, True])
def test_ctrl_c_saves_and_stops_a_script(run, tmp_path, monkeypatch, is_notebook):
    class Impatient(Hook):
        def on_iteration(self, run):
            if run.env_steps == 16:
                signal.raise_signal(signal.SIGINT)

    own = {"optimizer": Adam(learning_rate=1e-3), "gamma": 0.9, "seed": 3}
    if is_notebook:
        monkeypatch.setattr(display, "is_in_notebook", lambda: True)
        monkeypatch.setattr(display, "_NotebookBar", mock.Mock())
        stopped = ppo(tmp_path, hooks=[Impatient()], **own)
    else:
        with pytest.raises(KeyboardInterrupt):
            ppo(tmp_path, hooks=[Impatient()], **own)
        stopped = load_run(tmp_path)
    assert stopped.env_steps == 16
    assert support.trees_equal(stopped.train().policy.params, run.policy.params)


@pytest.mark.parametrize(
    ("agent", "environment", "settings", "message"),
    [
        ("ppo", "CartPole-v1", {"gama": 0.9}, "Did you mean 'gamma'"),
        ("ppo", "CartPole-v1", {"learning_rate": 0.1}, r"Adam\.learning_rate.*gin_bindings"),
        ("ppo", "CartPole-v1", {"gamma": 2}, "PPOAgent.gamma must be"),
        ("ppo", "CartPole-v1", {"steps": 0}, "steps must be"),
        ("ppo", "CartPole-v1", {"gin_bindings": {"PPOAgent.gamma": 0.9}}, "not a dict"),
        ("ppo", "CartPole-v1", {"gin_bindings": [("PPOAgent.gamma", 0.9)]}, "not a tuple"),
        ("ppo", "CartPole-v1", {"environment_options": ["a"]}, "takes a dict"),
        ("ppo", "CartPole-v1", {"num_iterations": 500}, "num_iterations = 500 contradicts steps"),
        ("ppo", "CartPole-v1", {"num_iterations": 2, "training_steps": 10**6}, "contradicts"),
        ("PPO", "CartPole-v1", {}, "Did you mean 'ppo'"),
        (Adam, "CartPole-v1", {}, "an agent's class or name"),
        ("ppo", gymnasium.make("CartPole-v1"), {}, "an environment's id or a factory"),
        ("ppo", functools.partial(gymnasium.make, "CartPole-v1"), {"backend": "gymnax"}, "an id"),
        ("ppo", "CartPole-v1", {"hooks": [print]}, "Runner.hooks must be"),
    ],
)
def test_a_mistake_is_named_before_anything_is_written(
    tmp_path, agent, environment, settings, message
):
    with pytest.raises(InputError, match=message):
        train(agent, environment, **{"steps": 16, "base_dir": tmp_path / "run", **settings})
    assert not (tmp_path / "run").exists()


class Subclass(DQNAgent):
    pass


@pytest.mark.parametrize(
    ("agent", "environment", "preset"),
    [
        (DQNAgent, "Acrobot-v1", "classic/dqn_acrobot"),
        (Subclass, "", "classic/dqn_cartpole"),
        (DQNAgent, "ALE/Breakout-v5", "atari/dqn"),
        (PPOAgent, "Hopper-v5", "mujoco/ppo"),
        (PPOAgent, "Asterix-MinAtar", "minatar/ppo"),
    ],
)
def test_the_preset_fits_the_task(agent, environment, preset):
    assert arguments.choose_preset(agent, environment).path == f"configs/{preset}.gin"


@pytest.mark.parametrize(
    ("agent", "game", "backend", "preset", "left_out"),
    [
        ("ppo", "minatar-breakout", "pgx", "pgx/ppo", ()),
        ("ppo", "kuhn_poker", "pgx", "self_play/ppo_kuhn_poker", ()),
        ("ppo", "hex", "pgx", "self_play/ppo_tic_tac_toe", ()),
        ("alpha_zero", "hex", "pgx", "self_play/alpha_zero_connect_four", ()),
        ("ppo", "MPE_simple_spread_v3", "jaxmarl", "jaxmarl/ippo", ()),
        ("ppo", "SMAX", "jaxmarl", "jaxmarl/ippo", ("Player.shares_with",)),
    ],
)
def test_the_preset_fits_the_game(agent, game, backend, preset, left_out):
    chosen = arguments.choose_preset(arguments.agent_class(agent), game, backend)
    assert chosen == (f"configs/{preset}.gin", left_out)


def test_a_presets_rate_never_falls_to_zero(tmp_path, capsys):
    own = {"min_replay_history": 8, "num_envs": 1, "evaluation_episodes": 0}
    run = train("dqn", "CartPole-v1", steps=16, training_steps=16, base_dir=tmp_path, **own)
    assert run.agent.optimizer.learning_rate(np.float32(1e9)) == pytest.approx(2e-4)
    assert run.sample(3).discount.shape == (3,)
    said = capsys.readouterr()
    assert "Starting from the preset configs/classic/dqn_cartpole.gin" in said.out
    assert said.err == ""


def test_the_notebook_runs(tmp_path, monkeypatch):
    """Its runs are cut short here. `benchmarks.python_api` shows that the whole ones learn."""
    notebook = json.loads((support.ROOT / "examples/quickstart.ipynb").read_text())
    cells = ["".join(cell["source"]) for cell in notebook["cells"] if cell["cell_type"] == "code"]
    monkeypatch.chdir(tmp_path)
    names = {}
    for cell in cells:
        exec(cell.replace("steps=50_000", "steps=2_048"), names)
    assert (names["run"].env_steps, names["short_sighted"].settings["gamma"]) == (2_048, 0.8)
    assert len(names["figure"].axes[0].lines) == 4
    assert names["action"] in (0, 1)
