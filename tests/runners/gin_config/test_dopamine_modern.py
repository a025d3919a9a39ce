"""SAC, PPO and SPR in Dopamine's vocabulary, written here from the parameters of its classes."""

import pytest

from agents import InputError, LinearSchedule
from tests import support
from tests.runners.gin_config.commands import run_train, write
from tests.runners.gin_config.test_dopamine import bind, check

CONTINUOUS = [
    f"import dopamine.{module}"
    for module in (
        "continuous_domains.run_experiment",
        "discrete_domains.gym_lib",
        "jax.agents.sac.sac_agent",
        "jax.agents.ppo.ppo_agent",
        "jax.continuous_networks",
    )
]
CHEETAH = bind("create_gym_environment", environment_name="HalfCheetah", version="v2")
SAC = [
    *CONTINUOUS,
    *CHEETAH,
    *bind("create_continuous_agent", agent_name="sac"),
    *bind("create_continuous_runner", schedule="continuous_train_and_eval"),
    *bind("ContinuousTrainRunner", create_environment_fn="@gym_lib.create_gym_environment"),
    *bind("ContinuousRunner", num_iterations=7, training_steps=1000, evaluation_steps=500),
    *bind("SACAgent", network="@continuous_networks.ActorCriticNetwork", optimizer="adam"),
    *bind("SACAgent", reward_scale_factor=0.1, num_layers=3, target_update_type="soft"),
    *bind("SACAgent", target_smoothing_coefficient=0.01, target_entropy=None, seed=None),
    *bind("SACAgent", observation_dtype="%sac_agent.STATE_DTYPE"),
    *bind("create_optimizer", learning_rate=3e-4, beta1=0.8),
    *bind("ReplayBuffer", max_capacity=5000, batch_size=128),
]
PPO = [
    *bind("PPOAgent", optimizer="adam", update_period=512, batch_size=128, num_epochs=5),
    *bind("PPOAgent", lambda_=0.9, epsilon=0.1, vf_coefficient=1.0, clip_critic_loss=True),
    *bind("create_optimizer", learning_rate=3e-4, anneal_learning_rate=True, anneal_steps=2000),
    *bind("ReplayBuffer", max_capacity=512, batch_size=512),
]
PPO_MUJOCO = [
    *CONTINUOUS,
    *CHEETAH,
    *PPO,
    *bind("create_gym_environment", use_legacy_gym=True, use_ppo_preprocessing=True),
    *bind("create_continuous_agent", agent_name="ppo"),
    *bind("create_continuous_runner", schedule="continuous_train"),
    *bind("ContinuousRunner", training_steps=512, max_steps_per_episode=None),
    *bind("PPOAgent", network="@continuous_networks.PPOActorCriticNetwork", activation="tanh"),
]
PPO_ATARI = [
    "import dopamine.discrete_domains.atari_lib",
    "import dopamine.jax.agents.ppo.ppo_agent",
    *PPO,
    *bind("atari_lib.create_atari_environment", game_name="Pong", use_ppo_preprocessing=True),
    *bind("create_agent", agent_name="ppo", debug_mode=True),
    *bind("create_runner", schedule="continuous_train"),
    *bind("Runner", training_steps=512, max_steps_per_episode=None),
    *bind("PPOAgent", network="@networks.PPODiscreteActorCriticNetwork"),
]
LAB = "dopamine.labs.atari_100k"
REPLAY = f"{LAB}.replay_memory.subsequence_replay_buffer"
LINEAR = "@jax.agents.dqn.dqn_agent.linearly_decaying_epsilon"
SPR = [
    *(f"import {module}" for module in (f"{LAB}.spr_agent", f"{LAB}.spr_networks", REPLAY)),
    *bind("JaxDQNAgent", update_horizon=10, update_period=1, target_update_period=1),
    *bind("JaxDQNAgent", epsilon_train=0.0, epsilon_decay_period=2001, optimizer="adam"),
    *bind("JaxFullRainbowAgent", noisy=True, distributional=True, vmax=5.0, epsilon_fn=LINEAR),
    *bind("JaxFullRainbowAgent", num_updates_per_train_step=2),
    *bind("JaxFullRainbowAgent", network=f"@{LAB}.spr_networks.SPRNetwork"),
    *bind("Atari100kRainbowAgent", data_augmentation=True),
    *bind(f"{LAB}.spr_agent.SPRAgent", jumps=3, spr_weight=2, epsilon_fn=LINEAR),
    *bind(f"{REPLAY}.PrioritizedJaxSubsequenceParallelEnvReplayBuffer", replay_capacity=2000),
    *bind("atari_lib.create_atari_environment", game_name="Pong", sticky_actions=False),
    *bind("MaxEpisodeEvalRunner", num_eval_episodes=1),
    *bind("Checkpointer", keep_every=1),
]


@pytest.fixture
def build(tmp_path):
    def build(lines, *bindings):
        return support.build(tmp_path / "run", *bindings, files=[write(tmp_path / "a.gin", *lines)])

    return build


def test_sac(build, capsys):
    runner = build(SAC)
    check(runner.agent, kind="SACAgent", reward_scale=0.1, tau=0.01, min_replay_history=20_000)
    check(runner.agent, network__hidden_sizes=(256,) * 3, network__initializer="xavier_uniform")
    check(runner.agent, target_entropy=None, target_entropy_per_dimension=-0.5)
    check(runner.agent.optimizer, learning_rate=3e-4, beta1=0.8, epsilon=1.5e-4)
    check(runner.agent.replay, replay_capacity=5000, batch_size=128)
    check(runner, clip_rewards=False, max_steps_per_episode=1000, num_iterations=7)
    notices = capsys.readouterr().err
    assert "retired HalfCheetah-v2, so this run uses HalfCheetah-v5" in notices
    assert "no effect: SACAgent.observation_dtype." in notices


@pytest.mark.parametrize("lines", [PPO_MUJOCO, PPO_ATARI], ids=["mujoco", "atari"])
def test_ppo(lines, build):
    runner, is_atari = build(lines), lines is PPO_ATARI
    check(runner.agent, kind="PPOAgent", rollout_length=512, minibatch_size=128, gae_lambda=0.9)
    check(runner.agent, clip_range=0.1, value_clip_range=0.1, value_coefficient=0.5)
    check(runner.agent, normalize_observations=not is_atari, normalize_rewards=not is_atari)
    check(runner.agent, network__kind="NatureCNN" if is_atari else "MLP")
    check(runner, clip_rewards=is_atari, evaluation_mode="sample")
    # A rollout of 512 steps has 20 updates, so 2,000 updates take 51,200 steps.
    assert runner.agent.optimizer.learning_rate == LinearSchedule(start=3e-4, steps=51_200)


def test_ppo_follows_later_bindings(build):
    agent = build(PPO_MUJOCO, "PPOAgent.clip_critic_loss = False", "Adam.learning_rate = 0.5").agent
    check(agent, value_clip_range=None, optimizer__learning_rate=0.5)


def test_spr(build):
    agent = build(SPR).agent
    check(agent, kind="SPRAgent", future_steps=3, spr_weight=2, vmax=5, data_augmentation=True)
    check(agent, noise_scale=0.5, epsilon_fn="linear", epsilon_decay_period=2001)
    check(agent, tau=None, target_update_period=1, updates_per_period=2, network__padding="SAME")
    check(agent, replay__replay_capacity=2000, replay_scheme="prioritized", dueling=True)
    with pytest.raises(InputError, match="SPR is always distributional"):
        build([*SPR, "JaxFullRainbowAgent.distributional = False"])


@pytest.mark.parametrize("lines", [SAC, PPO_MUJOCO], ids=["sac", "ppo"])
def test_one_run_migrates_a_file(lines, tmp_path):
    short = ["Runner.num_iterations = 1", "Runner.training_steps = 32", "MLP.hidden_sizes = (4,)"]
    if lines is SAC:
        short += ["SACAgent.min_replay_history = 16", "Runner.evaluation_steps = 0"]
    else:
        short.append("PPOAgent.update_period = 32")
    old, folder = write(tmp_path / "old.gin", *lines), tmp_path / "run"
    assert run_train(f"--gin_files={old}", f"--base_dir={folder}", *short).status == 0
    assert support.read_log(folder)[0]["updates"] > 0
    assert run_train(f"--gin_files={folder / 'config.gin'}", f"--base_dir={folder}").err == ""
