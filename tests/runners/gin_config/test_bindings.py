import re
import sys
import types
from unittest import mock

import gin
import pytest
from absl import flags
from absl.testing import flagsaver
from gymnasium.spaces import Box

from agents import Adam, DQNAgent, LinearSchedule, RainbowAgent, RMSProp
from agents.agent import AGENTS
from runners import run_experiment, train
from runners.environments import factories
from runners.environments.tasks import BitFlip
from runners.gin_config import operative
from tests import support
from tests.runners.gin_config.commands import agent_of, run_train, screens, vectors, write

DQN, RAINBOW = (f"create_agent.agent_name = '{name}'" for name in ("dqn", "rainbow"))
PRESETS = sorted(
    path.relative_to(support.ROOT).as_posix()
    for path in support.ROOT.glob("configs/*/*.gin")
    if path.parent.name != "base"
)


@pytest.fixture
def own_agents():
    """Forgets the agents that a test registers."""
    with mock.patch.dict(AGENTS):
        yield


@pytest.mark.parametrize(
    ("preset", "cls", "optimizer"), [("dqn", DQNAgent, Adam), ("rainbow", RainbowAgent, RMSProp)]
)
def test_a_presets_optimizer_and_capacity_can_be_overridden(preset, cls, optimizer):
    agent = agent_of(
        f"{cls.__name__}.optimizer = @{optimizer.__name__}()",
        f"{optimizer.__name__}.learning_rate = 100",
        "ReplayBuffer.replay_capacity = 100",
        files=[f"configs/atari/{preset}.gin"],
        env=screens(),
    )
    assert (type(agent), type(agent.optimizer)) == (cls, optimizer)
    assert (agent.optimizer.learning_rate, agent.replay.replay_capacity) == (100, 100)


def test_runner_bindings_reach_a_train_runner(tmp_path):
    own = ["Runner.log_every_n = 1729", "Runner.num_iterations = 0"]
    own.append(f"TrainRunner.base_dir = {str(tmp_path / 'bound')!r}")
    run_experiment.load_gin_configs([], [*support.TINY_DQN, *own])
    runner = run_experiment.TrainRunner(create_agent_fn=run_experiment.create_agent)
    assert (runner.base_dir, runner.log_every_n) == (str(tmp_path / "bound"), 1729)
    runner.run_experiment()
    assert "TrainRunner.num_iterations = 0\n" in (tmp_path / "bound/config.gin").read_text()
    assert not list(tmp_path.rglob("*.safetensors"))


def test_loading_makes_one_call_of_gins_parser():
    with mock.patch.object(gin, "parse_config_files_and_bindings") as parse:
        run_experiment.load_gin_configs(["a", "b"], ["x", "y"])
    parse.assert_called_once_with(["a", "b"], bindings=["x", "y"], skip_unknown=False)


@pytest.mark.parametrize(
    ("schedule", "name"),
    [("continuous_train_and_eval", "Runner"), ("continuous_train", "TrainRunner")],
)
def test_the_schedule_chooses_the_runner(schedule, name, tmp_path):
    runner = support.build(tmp_path, *support.TINY_DQN, f"create_runner.schedule = {schedule!r}")
    assert (type(runner).__name__, runner.base_dir) == (name, str(tmp_path))
    assert (runner.evaluation is None) == (name == "TrainRunner")


def test_launch_experiment_loads_the_flags_and_runs_the_runner():
    create_runner, create_agent = mock.Mock(), mock.Mock()
    files = ["configs/atari/dqn.gin"]
    with flagsaver.flagsaver():
        flags.FLAGS.unparse_flags()
        flags.FLAGS.gin_files, flags.FLAGS.gin_bindings = files, ["DQNAgent.gamma = 0.5"]
        flags.FLAGS.base_dir, flags.FLAGS.agent_name = "folder", "quantile"
        train.launch_experiment(create_runner, create_agent)
    create_runner.assert_called_once_with("folder", create_agent)
    create_runner.return_value.run_experiment.assert_called_once_with()
    agent = run_experiment.create_agent(screens())
    assert (type(agent).__name__, agent.gamma) == ("QuantileAgent", 0.5)
    assert agent.network.padding == "SAME"


def test_the_factories_work_on_their_own():
    env = run_experiment.create_atari_environment("Pong")
    agent = run_experiment.create_agent(env, "dqn")
    assert (agent.stack_size, agent.action_space.n) == (4, 6)


def test_help_is_short_and_shows_an_example():
    with mock.patch.dict(sys.modules, __main__=train):
        status, out, _ = run_train("--help")
    assert status == 0 and len(out.splitlines()) < 15
    assert "python -m runners.train" in out and "--dry_run" in out


@pytest.mark.parametrize("text", ["1e6", "1_000_000"])
def test_a_capacity_of_a_million(text):
    capacity = agent_of(DQN, f"ReplayBuffer.replay_capacity = {text}").replay.replay_capacity
    assert (capacity, type(capacity)) == (1_000_000, int)


@pytest.mark.parametrize(
    ("in_file", "on_command_line", "gamma"),
    [
        (["DQNAgent.gamma = 0.1"], [], 0.1),
        (["DQNAgent.gamma = 0.1", "DQNAgent.gamma = 0.2"], [], 0.2),
        (["RainbowAgent.gamma = 0.1", "DQNAgent.gamma = 0.2"], [], 0.1),
        (["RainbowAgent.gamma = 0.1"], ["DQNAgent.gamma = 0.2"], 0.2),
        ([], ["RainbowAgent.gamma = 0.1", "DQNAgent.gamma = 0.2"], 0.1),
        (["G = 0.1", "DQNAgent.gamma = %G"], ["G = 0.2"], 0.2),
        (["QuantileAgent.gamma = 0.1"], [], 0.99),
    ],
)
def test_precedence(in_file, on_command_line, gamma, tmp_path):
    file = write(tmp_path / "run.gin", RAINBOW, *in_file)
    assert agent_of(*on_command_line, files=[file]).gamma == gamma


def test_scopes_give_one_class_two_settings():
    agent = agent_of(
        RAINBOW,
        "Adam.learning_rate = @rate/LinearSchedule()",
        "ReplayBuffer.importance_exponent = @LinearSchedule()",
        "rate/LinearSchedule.start = 0.1",
        "LinearSchedule.start = 0.4",
        "LinearSchedule.steps = 10",
    )
    assert agent.optimizer.learning_rate == LinearSchedule(start=0.1, steps=10)
    assert agent.replay.importance_exponent == LinearSchedule(start=0.4, steps=10)


def test_all_unused_bindings_share_one_notice(tmp_path):
    file = write(tmp_path / "run.gin", "RainbowAgent.gamma = 0.1", "DQNAgent.gamma = 0.2", "N = 3")
    unused = ("RMSProp.decay = 0.5", "QuantileAgent.kappa = 2")
    outcome = run_train(f"--gin_files={file}", *support.TINY_DQN, RAINBOW, *unused, "--dry_run")
    assert outcome.status == 0
    assert outcome.err == (
        "Notice: nothing in this run uses DQNAgent.gamma (RainbowAgent.gamma outranks it), "
        "the macro N, RMSProp.decay, QuantileAgent.kappa.\n"
    )


def test_the_saved_config_alone_repeats_the_run(tmp_path, capsys):
    own = (RAINBOW, "G = 0.5", "DQNAgent.gamma = %G", "Adam.learning_rate = @a/LinearSchedule()")
    own += ("a/LinearSchedule.start = 0.1", "LinearSchedule.steps = 9", "Runner.num_iterations = 0")
    own += ("eval/create_gym_environment.max_episode_steps = 7",)
    first = support.train(tmp_path / "first", *support.TINY_DQN, *own)
    saved = tmp_path / "first/config.gin"
    second = support.train(tmp_path / "second", files=[saved])
    assert second.agent == first.agent and second.agent.gamma == 0.5
    assert second.spec == first.spec
    assert (tmp_path / "second/config.gin").read_text() == saved.read_text()
    assert capsys.readouterr().err == ""

    other = "create_gym_environment.environment_name = 'Acrobot-v1'"
    evaluated_on = support.build(tmp_path / "third", other, files=[saved]).spec.policy_environment
    assert evaluated_on["create_gym_environment.environment_name"] == "'Acrobot-v1'"
    assert evaluated_on["create_gym_environment.max_episode_steps"] == "7"


def test_a_runner_built_in_python_saves_its_class_and_arguments(tmp_path, capsys):
    run_experiment.load_gin_configs(
        [], [*support.TINY_DQN, "create_runner.schedule = 'continuous_train'"]
    )
    run_experiment.TrainRunner(tmp_path, seed=7, num_iterations=0).run_experiment()
    assert capsys.readouterr().err == ""
    run_experiment.Runner(tmp_path / "other")
    assert "nothing in this run uses create_runner.schedule" in capsys.readouterr().err
    again = support.build(tmp_path / "again", files=[tmp_path / "config.gin"])
    assert (type(again), again.seed, again.training_steps) == (run_experiment.TrainRunner, 7, 48)


@pytest.mark.parametrize("source", [*PRESETS, *sorted(AGENTS)])
def test_the_operative_config_rebuilds_an_equal_agent(source, tmp_path, request):
    if "imitation" in source:
        request.getfixturevalue("cartpole_expert")
    files, own = ([source], []) if source in PRESETS else ([], [DQN.replace("dqn", source)])
    run_experiment.load_gin_configs(files, own)
    env = screens() if "atari" in source else vectors()
    if "goals" in source:
        env = BitFlip()
        env.action_space = env.action_space if "dqn" in source else Box(-1, 1, (2,))
    elif any(folder in source for folder in ("multi_agent", "self_play", "jaxmarl", "imitation")):
        env = factories.default_factory()()
    elif AGENTS[gin.query_parameter("create_agent.agent_name")].unmet_need(env.action_space):
        env.action_space = Box(-1, 1, (2,))
    agent = run_experiment.create_agent(env)
    assert (
        agent_of(
            files=[
                write(
                    tmp_path / "config.gin",
                    operative.expressed(operative.resolve({})).as_file(),
                )
            ],
            env=env,
        )
        == agent
    )


CELL = """
import agents
from runners import run_experiment

@agents.register_agent("notebook")
class NotebookAgent(agents.DQNAgent):
    bonus: float = default
    sizes: list[int] = ()

run_experiment.load_gin_configs([], [*bindings, "create_agent.agent_name = @NotebookAgent"])
runner = run_experiment.create_runner(folder)
runner.run_experiment()
"""


def test_a_notebook_cell_runs_twice_and_carries_nothing_over(tmp_path, own_agents):
    notebook = types.ModuleType("notebook")

    def run_cell(default, *own):
        bindings = [*support.TINY_DQN, "create_runner.schedule = 'continuous_train'", *own]
        vars(notebook).update(default=default, bindings=bindings, folder=tmp_path / str(default))
        with mock.patch.dict(sys.modules, notebook=notebook):
            exec(CELL, vars(notebook))
        assert type(notebook.runner.agent) is notebook.NotebookAgent
        assert len(support.read_log(notebook.folder)) == 2
        return notebook.runner.agent

    first = run_cell(1, "DQNAgent.gamma = 0.5", "NotebookAgent.sizes = [1, 2]")
    second = run_cell(2)
    assert (first.bonus, first.gamma, first.sizes) == (1, 0.5, (1, 2))
    assert (second.bonus, second.gamma, second.sizes) == (2, 0.99, ())


def test_the_docs_own_network_and_agent(tmp_path, monkeypatch, own_agents):
    page = (support.ROOT / "docs/configuration.md").read_text(encoding="utf-8")
    for code, name in re.findall(r"```\w+\n(# (\w+\.(?:py|gin))\n.*?)```", page, re.S):
        write(tmp_path / name, code)
    monkeypatch.syspath_prepend(tmp_path)
    runner = support.build(tmp_path / "run", files=[tmp_path / "mine.gin"])
    agent = runner.agent
    assert (type(agent).__name__, agent.reward_scale) == ("ScaledAgent", 0.1)
    assert (type(agent.network).__name__, agent.network.widths) == ("SineTorso", (32, 32))
    saved = write(tmp_path / "config.gin", runner.dry_run())
    assert "import my_parts\n" in saved.read_text()
    assert support.build(tmp_path / "again", files=[saved]).agent == agent

    annealed = agent_of(files=[tmp_path / "annealed.gin"])
    assert annealed.optimizer.learning_rate == LinearSchedule(start=1e-3, end=0, steps=100_000)
    assert annealed.replay.importance_exponent == LinearSchedule(start=0.4, end=1, steps=100_000)
