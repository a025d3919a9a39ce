"""Files as Dopamine's releases of 2018 and 2019 spelt them, written here from their names."""

from math import pi

import pytest

from tests.runners.gin_config.commands import agent_of, run_train, screens, write

CARTPOLE, ACROBOT = (2.4, 5, pi / 12, 2 * pi), (1, 1, 1, 1, 5, 5)
CLASSES = {
    "dqn": "DQNAgent",
    "rainbow": "RainbowAgent",
    "implicit_quantile": "ImplicitQuantileAgent",
}


def agent_with(network, agent_name, folder, *lines, env=None):
    file = write(
        folder / "old.gin",
        f"import dopamine.agents.{agent_name}.{agent_name}_agent",
        f"create_agent.agent_name = {agent_name!r}",
        f"{CLASSES[agent_name]}.network = @{network}",
        *lines,
    )
    return agent_of(files=[file], env=env)


@pytest.mark.parametrize(("task", "high"), [("cartpole", CARTPOLE), ("acrobot", ACROBOT)])
@pytest.mark.parametrize("kind", ["dqn", "rainbow", "fourier_dqn"])
def test_a_network_function_of_2019_equals_its_later_class(task, high, kind, tmp_path):
    agent_name = kind.removeprefix("fourier_")
    later = f"{task}_{kind}".title().replace("_", "").replace("Dqn", "DQN")
    lines = ["DQNAgent.epsilon_fn = @dqn_agent.identity_epsilon"]
    agent = agent_with(f"gym_lib.{task}_{kind}_network", agent_name, tmp_path, *lines)
    assert agent.network.input_high == high
    assert agent == agent_with(f"gym_lib.{later}Network", agent_name, tmp_path, *lines)


def test_the_fourier_order_of_2019_is_bound(tmp_path):
    order = "gym_lib.fourier_dqn_network.fourier_basis_order = 2"
    agent = agent_with("gym_lib.cartpole_fourier_dqn_network", "dqn", tmp_path, order)
    assert agent.network.order == 2


@pytest.mark.parametrize(
    ("network", "agent_name", "initializer"),
    [
        ("nature_dqn_network", "dqn", "xavier_uniform"),
        ("rainbow_network", "rainbow", "fan_in_uniform"),
        ("implicit_quantile_network", "implicit_quantile", "fan_in_uniform"),
        ("ImplicitQuantileNetwork", "implicit_quantile", "fan_in_uniform"),
    ],
)
def test_an_atari_network_has_its_padding_and_initializer(
    network, agent_name, initializer, tmp_path
):
    built = agent_with(f"atari_lib.{network}", agent_name, tmp_path, env=screens()).network
    assert (built.padding, built.initializer) == ("SAME", initializer)


def test_a_file_of_2018_runs_with_its_agent_on_the_command_line(tmp_path):
    file = write(
        tmp_path / "old.gin",
        "import dopamine.atari.run_experiment",
        "import dopamine.atari.preprocessing",
        "import dopamine.agents.implicit_quantile.implicit_quantile_agent",
        "import gin.tf.external_configurables",
        "Runner.game_name = 'Breakout'",
        "atari.run_experiment.Runner.sticky_actions = False",
        "preprocessing.AtariPreprocessing.terminal_on_life_loss = True",
        "RainbowAgent.update_horizon = 5",
        "WrappedPrioritizedReplayBuffer.replay_capacity = 100",
        "WrappedPrioritizedReplayBuffer.use_staging = False",
    )
    status, config, _ = run_train(
        f"--gin_files={file}", "--agent_name=implicit_quantile", "--dry_run"
    )
    assert status == 0
    assert set(config.splitlines()) >= {
        "create_atari_environment.game_name = 'Breakout'",
        "create_atari_environment.sticky_actions = False",
        "create_atari_environment.terminal_on_life_loss = True",
        "ImplicitQuantileAgent.update_horizon = 5",
        "ImplicitQuantileAgent.num_tau_samples = 32",
        "ReplayBuffer.replay_capacity = 100",
    }
