import os
import sys

import pytest

from runners.support import machine
from tests import support
from tests.runners.gin_config.commands import run_train, write

GYM = "create_gym_environment"
# Each mistake is made over a sound config. A message must hold the text on the right.
MISTAKES = {
    "DQNAgent.gama = 0.9": "Did you mean DQNAgent.gamma = 0.9?",
    "DQNAgent:\n  gamma = 0.5\n  gama = 0.9": "Did you mean DQNAgent.gamma = 0.9?",
    "DQNagent.gamma = 0.9": "Did you mean DQNAgent.gamma?",
    "gamma = 0.9": "needs its class in front. Did you mean DQNAgent.gamma",
    "DQNAgent.learning_rate = 0.1": "Did you mean Adam.learning_rate or RMSProp.learning_rate or",
    "DQNAgent.observation_space = 3": "cannot be bound",
    "create_runner.base_dir = 'x'": "Did you mean Runner.base_dir?",
    f"{GYM}.enviroment_name = 'Acrobot-v1'": "Did you mean 'environment_name'?",
    f"evl/{GYM}.max_episode_steps = 3": "'evl', which nothing enters. Did you mean 'eval'?",
    "--gin_files=configs/classic/dqn_cartpol.gin": "Did you mean configs/classic/dqn_cartpole.gin?",
    "--gin_files=dqn_cartpole": "Did you mean configs/classic/dqn_cartpole.gin?",
    "--gin_files=a.gin,b.gin": "Give each file its own --gin_files",
    "--gin_file=a.gin": "Did you mean: gin_files",
    "--agent_name=rainbw": "Did you mean 'rainbow'?",
    "--agent_name=unregistered": "`import your_module`",
    "--agent_name=RainbowAgent": "Did you mean 'rainbow'?",
    "--agent_name=td3": "action space is Discrete(2).\nAgents that fit it: a2c, bbf, bc, dqn,",
    f"{GYM}.environment_name = 'Cartpole-v1'": "Did you mean 'CartPole-v1'?",
    "create_atari_environment.game_name = 'Pongg'": "Did you mean 'Pong'?",
    "import no_such_module": "add that folder to PYTHONPATH",
    "import no_such_module.py": "Leave out the suffix: no_such_module",
    "from __gin__ import dynamic_registration": "@gin.configurable",
    # Syntax.
    "create_atari_environment.game_name=Pong": "\"create_atari_environment.game_name='Pong'\"",
    "DQNAgent.optimizer = Adam()": "Failed to parse token 'Adam'. A binding is a name and one",
    "DQNAgent.optimizer = @Adam(epsilon=1)": "Expected ')'",
    "DQNAgent.double_dqn = true": "Failed to parse token 'true'",
    "DQNAgent.gamma": "Cannot read `DQNAgent.gamma`. Couldn't parse statement",
    "DQNAgent.gamma = 0,9": "Cannot read `DQNAgent.gamma = 0,9`. Expected newline",
    "DQNAgent.gamma = {[1]: 2}": "Unhashable type",
    "DQNAgent.loss_type = \u2018mse\u2019": (
        # Gin's words follow Python's tokenizer, which changed in 3.12.
        "Unable to parse value" if sys.version_info < (3, 12) else "Failed to parse token"
    ),
    "DQNAgent.loss_type = 'mse": "Cannot read `DQNAgent.loss_type = 'mse`",
    "MLP.hidden_sizes = (64, 64": "Cannot read `MLP.hidden_sizes = (64, 64`",
    "DQNAgent:\n  gamma = 0.5\n  noisy = false": "Cannot read `noisy = false`",
    "include base.gin": "Failed to parse token 'base'",
    # Values.
    "DQNAgent.gamma = 1.5": "DQNAgent.gamma must be a finite number from 0 to 1 or an @reference",
    "DQNAgent.gamma = 1e999": "must be a finite number",
    "DQNAgent.gamma = '0.9'": "Leave out the quotes: DQNAgent.gamma = 0.9",
    "DQNAgent.double_dqn = 1": "must be True or False",
    "DQNAgent.stack_size = 1e9": "The limit is 1,024.",
    "DQNAgent.replay_scheme = 'prioritised'": "Did you mean 'prioritized'?",
    "ReplayBuffer.replay_capacity = 0.5": "ReplayBuffer.replay_capacity must be a whole number",
    "MLP.hidden_sizes = (8, 0)": "each item a whole number of 1 or more",
    "Runner.num_iterations = -1": "Runner.num_iterations must be a whole number of 0 or more",
    "create_runner.schedule = 'continuous_training'": "Did you mean 'continuous_train'?",
    # References and macros.
    "DQNAgent.optimizer = @adam()": "Did you mean Adam?",
    "DQNAgent.optimizer = 'adam'": "DQNAgent.optimizer = @Adam()",
    "DQNAgent.optimizer = @MLP()": "must be an @reference to an Optimizer, not MLP.",
    "RMSProp.learning_rate = @LinearSchedule()": "a binding for LinearSchedule.start",
    "create_agent.agent_name = @RainbowAgent()": "Write @RainbowAgent, with no parentheses",
    "Runner.create_agent_fn = @RainbowAgent": "create_agent.agent_name = @RainbowAgent",
    f"Runner.create_environment_fn = @{GYM}()": "without parentheses",
    f"{GYM}.wrappers = [@FlattenObservation()]": "Write @FlattenObservation, with no parentheses",
    f"{GYM}.wrappers = [@TimeLimit]": "needs a binding for TimeLimit.max_episode_steps",
    "GAMMA = 0.9\nDQNAgent.gamma = %GAMA": "%GAMA is never given a value. Did you mean 'GAMMA'?",
    "DQNAgent.gamma = %gin.REQUIRED": "DQNAgent.gamma is %gin.REQUIRED",
    "A = %B\nB = %A\nDQNAgent.gamma = %A": "A -> B -> A",
    "DQNAgent.network = @RainbowAgent()": "need themselves",
    # Settings that do not go together, or do not fit.
    "DQNAgent.network = @NatureCNN()": "NatureCNN needs images",
    "RainbowAgent.vmin = 20\ncreate_agent.agent_name = 'rainbow'": "vmin below vmax",
    "Runner.num_envs = 64": "replay_capacity = 64 is too small",
    "MLP.hidden_sizes = (1e7, 1e7)": "does not fit in memory",
    f"{GYM}.environment_name = 'LongCorridor-v0'\n{GYM}.length = 1e5\n"
    "ReplayBuffer.batch_size = 1e7": "Lower ReplayBuffer.batch_size",
}


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")


def refusal(*arguments):
    """Returns the message, having checked all that every refusal promises."""
    outcome = run_train(*arguments)
    assert (outcome.status, outcome.out) == (2, "")
    assert outcome.err.startswith("Error: ") and len(outcome.err.splitlines()) <= 3
    assert run_train(*arguments, "--dry_run", "--base_dir=run") == outcome
    assert os.listdir() == []
    return outcome.err


@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_mistake_is_refused_with_its_cure(mistake):
    assert MISTAKES[mistake] in refusal(*support.TINY_DQN, mistake)


def test_a_command_that_chooses_too_little_says_what_is_missing():
    assert "No environment is chosen" in refusal()
    assert "Give --agent_name" in refusal(f"{GYM}.environment_name = 'CartPole-v1'")


def test_a_missing_extra_names_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "ale_py", None)
    assert 'pip install -c constraints.txt -e ".[atari]"' in refusal(
        "--gin_files=configs/atari/dqn.gin"
    )


def test_a_containers_memory_limit_counts(tmp_path, monkeypatch):
    limit = write(tmp_path / "memory.max", "max")
    monkeypatch.setattr(machine, "_CGROUPS", limit.parent)
    big = (*support.TINY_DQN, "ReplayBuffer.replay_capacity = 1e6")
    assert run_train(*big, "--dry_run").status == 0
    write(limit, "10000000")
    assert "of 10.0 MB on this machine" in refusal(*big)


@pytest.mark.parametrize(
    "line", ["DQNAgent.gama = 1", "DQNAgent.gamma = 0,9", "Nothing.x = 1", "MLP.hidden_sizes = (1,"]
)
def test_a_mistake_in_an_included_file_gives_that_file_and_line(line, tmp_path):
    inner = write(tmp_path / "inner.gin", "# A comment.", "", line, "Runner.seed = 1")
    outer = write(tmp_path / "outer.gin", "include 'inner.gin'")
    assert refusal(f"--gin_files={outer}").startswith(f"Error: {inner}, line 3: ")


OWN_CODE = """
import gin

@gin.configurable
def needs_size(size): ...

@gin.configurable
def requires_size(size=gin.REQUIRED): ...

@gin.configurable
def calls_wrongly():
    (lambda size: size)()

@gin.configurable
def fails():
    try:
        {}["level"]
    except KeyError as error:
        raise ValueError("my own words") from error
"""


@pytest.fixture
def own_module(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    write(tmp_path / "faulty_factories.py", OWN_CODE)
    return (*support.TINY_DQN, "import faulty_factories")


@pytest.mark.parametrize("name", ["needs_size", "requires_size"])
def test_an_unbound_argument_of_a_users_function_is_a_mistake(name, own_module):
    message = refusal(*own_module, f"Runner.create_environment_fn = @{name}")
    assert name in message and "size" in message.replace(name, "")


def test_an_exception_in_a_users_code_keeps_its_type_cause_and_frames(own_module):
    with pytest.raises(ValueError) as caught:
        run_train(*own_module, "Runner.create_environment_fn = @fails")
    assert (type(caught.value), caught.value.args) == (ValueError, ("my own words",))
    assert isinstance(caught.value.__cause__, KeyError)
    assert caught.traceback[-1].name == "fails"
    with pytest.raises(TypeError, match="missing 1 required") as caught:
        run_train(*own_module, "Runner.create_environment_fn = @calls_wrongly")
    assert "calls_wrongly" in [entry.name for entry in caught.traceback]
    assert os.listdir() == []


@pytest.mark.parametrize(
    ("code", "error"), [("import absent_package", ModuleNotFoundError), ("def (", SyntaxError)]
)
def test_a_users_module_that_cannot_be_imported_keeps_its_exception(
    code, error, tmp_path, monkeypatch
):
    monkeypatch.syspath_prepend(tmp_path)
    write(tmp_path / "unimportable.py", code)
    with pytest.raises(error):
        run_train("import unimportable")


def test_the_real_command_prints_one_line_and_exits_2():
    result = support.run_python(
        "-m", "runners.train", *support.binding_flags("DQNAgent.gama=0.9"), cwd="."
    )
    assert (result.returncode, os.listdir()) == (2, [])
    assert result.stdout == "Starting: loading JAX and building the run.\n"
    assert result.stderr == (
        "Error: In the bindings: DQNAgent has no parameter 'gama'. "
        "Did you mean DQNAgent.gamma = 0.9?\n"
    )
