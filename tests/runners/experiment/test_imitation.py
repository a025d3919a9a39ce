import json
import os
from pathlib import Path

import gymnasium
import jax
import minari
import numpy as np
import pytest
from gymnasium import spaces

from agents import Demonstrations, DQNAgent, InputError, PPOAgent, load_policy
from benchmarks.imitation import record_script
from replay_memory import views
from runners import record
from runners.experiment.building import imitation
from runners.formats import minari_files
from runners.formats.recordings import Trajectory
from tests import support

HYBRID_GOAL = (
    "create_gym_environment.environment_name = 'Goal1D-v0'",
    "create_gym_environment.continuous = 1",
    "Runner.max_steps_per_episode = 10",
    "Runner.num_iterations = 2",
    "Runner.training_steps = 32",
    "Runner.evaluation_episodes = 4",
    "MLP.hidden_sizes = (8,)",
    "Demonstrations.source = 'goal/hybrid-v0'",
)
EVERYTHING = (
    *HYBRID_GOAL,
    "create_agent.reward_signals = [@Extrinsic(), @GAIL(), @Curiosity(), @RND()]",
    "create_agent.cloning = @Cloning()",
    "Cloning.steps = 50",
    "GAIL.variational = True",
    "GAIL.use_actions = True",
    *(f"{name}.hidden_sizes = (4,)" for name in ("GAIL", "Curiosity", "RND")),
)
PPO = "create_agent.agent_name = 'ppo'", "PPOAgent.rollout_length = 16", "PPOAgent.num_epochs = 1"
SAC = (
    "create_agent.agent_name = 'sac'",
    "SACAgent.min_replay_history = 8",
    "SACAgent.update_horizon = 2",
    "ReplayBuffer.replay_capacity = 64",
    "ReplayBuffer.batch_size = 4",
    "Demonstrations.prefill_replay = True",
)


def write(dataset_id, observation_space, action_space, *episodes):
    folder = minari_files.root() / dataset_id
    minari_files.write(folder, dataset_id, observation_space, action_space, episodes)
    return folder


@pytest.fixture(scope="module", autouse=True)
def datasets(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MINARI_DATASETS_PATH", str(tmp_path_factory.mktemp("datasets")))
        env = gymnasium.make("Goal1D-v0", continuous=1)
        episodes = [
            Trajectory(
                np.full((6, 1), goal, np.float32),
                {"continuous": np.full((5, 1), goal, "f4"), "discrete": np.full(5, int(goal > 0))},
                np.array([-0.01] * 4 + [1.06]),
                True,
            )
            for goal in (-1, 1)
        ]
        write("goal/hybrid-v0", env.observation_space, env.action_space, *episodes)
        write("goal/empty-v0", env.observation_space, env.action_space)
        record_script("cartpole/left-v0", gymnasium.make("CartPole-v1"), lambda _: 0, episodes=10)
        yield


@pytest.mark.parametrize("agent", [PPO, SAC], ids=["ppo", "sac"])
def test_every_wrapper_logs(agent, tmp_path):
    runner = support.train(tmp_path, *EVERYTHING, *agent)
    first, second = support.read_log(tmp_path)
    assert all(first[f"{name}_reward"] for name in ("extrinsic", "gail", "curiosity", "rnd"))
    assert first["cloning_rate"] > second["cloning_rate"] and first["cloning_loss"] > 0
    assert -1.2 < first["train_return"] < 1.06 and runner.agent.gamma == 0.99
    assert load_policy(tmp_path).agent == runner.agent.unwrapped


@pytest.mark.parametrize("memory", [None, "gru"])
def test_ten_steps_at_batch_64_teach_a_hybrid_policy_that_is_then_recorded(memory, tmp_path):
    alone = "create_agent.reward_signals = []", "create_agent.cloning = @Cloning()"
    own = "Cloning.batch_size = 64", "Cloning.num_epochs = 40", "Adam.learning_rate = 0.02"
    support.train(tmp_path, *HYBRID_GOAL, *PPO, *alone, *own, f"PPOAgent.recurrent = {memory!r}")
    last = support.read_log(tmp_path)[-1]
    assert last["eval_return"] == pytest.approx(1.02) and last["updates"] == 160

    record.record(tmp_path, dataset_id := f"goal/{memory}-v0", episodes=3)
    dataset = minari.load_dataset(dataset_id)
    assert (dataset.total_episodes, dataset.total_steps) == (3, 15)
    for episode in dataset.iterate_episodes():
        assert episode.terminations.tolist() == [False] * 4 + [True]
        assert (episode.actions["continuous"] * episode.observations[1:] > 0.2).all()
        assert episode.rewards.sum() == pytest.approx(1.02)
    with pytest.raises(InputError, match="already exists"):
        record.record(tmp_path, dataset_id)


def test_gail_alone_learns_to_fall_from_an_expert_that_falls(tmp_path):
    own = "Demonstrations.source = 'cartpole/left-v0'", "Runner.num_iterations = 1"
    runner = support.train(
        tmp_path, *own, support.COMPILED, files=["configs/imitation/gail_cartpole.gin"]
    )
    returns = [e["return"] for e in support.read_log(tmp_path, "episodes") if e["phase"] == "train"]
    assert np.mean(returns[:50]) > 15 and np.mean(returns[-50:]) < 11
    assert "extrinsic_reward" not in runner.driver.loop.metric_names


def test_a_recorded_compiled_run_fills_a_replay_of_several_columns(tmp_path):
    support.train(tmp_path / "first", *support.TINY_DQN, support.COMPILED)
    folder, returns = record.record(tmp_path / "first", "cartpole/tiny-v0", episodes=3)
    own = f"Demonstrations.source = {str(folder)!r}", "Demonstrations.prefill_replay = True"
    sizes = (
        "Runner.num_envs = 2",
        "ReplayBuffer.replay_capacity = 4_000",
        "Runner.num_iterations = 1",
    )
    runner = support.train(tmp_path / "second", *support.TINY_DQN, *own, *sizes)
    ring, rows = runner.driver.loop.buffer, runner.driver.state.buffer_state
    assert rows.size.sum() == sum(returns) + 48
    recorded = [e.observations[:-1] for e in minari.load_dataset("cartpole/tiny-v0")]
    stretches = [views.steps(ring, rows, np.arange(rows.size[c] - 24), c) for c in (0, 1)]
    stored = jax.tree.map(lambda *parts: np.concatenate(parts), *stretches)
    np.testing.assert_array_equal(stored.observation, np.concatenate(recorded))
    assert stored.terminated.sum() == 3
    assert all(steps.terminated[-1] | steps.truncated[-1] for steps in stretches)


def test_pictures_masks_and_unnamed_parts_are_fitted():
    picture, mask = spaces.Box(0.0, 1.0, (6, 6, 1)), spaces.MultiBinary(3)
    episode = Trajectory((np.full((2, 6, 6, 1), 0.2, "f4"),), np.array([[2]]), np.ones(1), False)
    folder = write("seen-v0", spaces.Tuple([picture]), spaces.MultiDiscrete([3]), episode)
    own = spaces.Dict(pixels=spaces.Box(0, 255, (6, 6, 1), np.uint8), action_mask=mask)
    agent = DQNAgent(observation_space=own, action_space=spaces.Discrete(3))
    (fitted,) = imitation._episodes(Demonstrations(source=folder), agent)
    assert (fitted.observations["pixels"] == 51).all() and fitted.observations["action_mask"].all()
    assert fitted.actions.tolist() == [2]


@pytest.mark.parametrize("is_filtered", [True, False])
def test_parts_that_the_environment_lacks_are_dropped(is_filtered):
    vector = spaces.Box(0.0, 1.0, (2,))
    seen = {"position": np.full((2, 2), 0.5, "f4"), "mission": ["go", "go"]}
    recorded = spaces.Dict(position=vector, mission=spaces.Text(5))
    if is_filtered:
        seen["turn"], recorded["turn"] = np.zeros(2, int), spaces.Discrete(2)
    episode = Trajectory(seen, np.array([1]), np.ones(1), False)
    folder = write(f"text{is_filtered}-v0", recorded, spaces.Discrete(2), episode)
    own = spaces.Dict(position=vector) if is_filtered else vector
    agent = DQNAgent(observation_space=own, action_space=spaces.Discrete(2))

    (fitted,) = imitation._episodes(Demonstrations(source=folder), agent)
    assert [leaf.tolist() for leaf in jax.tree.leaves(fitted.observations)] == [[[0.5, 0.5]] * 2]


def test_a_unity_recording_stands_for_a_dataset():
    if not (file := Path(os.environ.get("LEVODOPA_DATA", ""), "unity", "test4.demo")).is_file():
        pytest.skip("LEVODOPA_DATA does not name the folder of public data.")
    agent = PPOAgent(
        observation_space=spaces.Box(-9, 9, (8,)), action_space=spaces.Box(-1, 1, (2,))
    )
    assert imitation.summary(Demonstrations(source=[file, file]), agent)["expert_steps"] == 48


def test_a_value_agent_takes_the_signals_on_stacked_pictures(tmp_path):
    env = gymnasium.make("Goal1D-v0", image=True)
    record_script("goal/pictures-v0", env, lambda seen: int(seen.max() > 0), episodes=1)
    own = (
        *("create_gym_environment.continuous = 0", "create_gym_environment.image = True"),
        *("Demonstrations.source = 'goal/pictures-v0'", "create_agent.cloning = None"),
        *("create_agent.agent_name = 'rainbow'", "DQNAgent.stack_size = 2"),
    )
    names = support.build(tmp_path, *EVERYTHING, *own).driver.loop.metric_names
    assert {"loss", "gail_loss", "curiosity_loss", "rnd_loss"} <= set(names)


def test_another_width_names_the_file_the_field_and_both_shapes():
    narrow, wide = (spaces.Dict(a=spaces.Discrete(2), b=spaces.Box(0, 1, (n,))) for n in (8, 9))
    episode = Trajectory(
        {"a": np.zeros(2, int), "b": np.zeros((2, 8))}, np.zeros(1, int), [1], True
    )
    write("narrow-v0", narrow, spaces.Discrete(2), episode)
    agent = PPOAgent(observation_space=wide, action_space=spaces.Discrete(2))
    with pytest.raises(
        InputError, match=r"narrow-v0, observation/b has shape \(8,\).*shape \(9,\)"
    ):
        imitation.summary(Demonstrations(source="narrow-v0"), agent)


def test_a_dataset_without_its_spaces_is_not_opened(tmp_path):
    spec = {"env_spec": '{"id": "X-v0", "entry_point": "no_such_module:X"}', "data_format": "hdf5"}
    (tmp_path / "metadata.json").write_text(json.dumps(spec))
    with pytest.raises(InputError, match="does not store its spaces"):
        minari_files.read(tmp_path, "it")


CLONING = "create_agent.cloning = @Cloning()"


@pytest.mark.parametrize(
    ("bindings", "message"),
    [
        ([CLONING, "Demonstrations.source = 'goal/empty-v0'"], "no steps in"),
        ([CLONING, "Demonstrations.source = []"], "no demonstrations"),
        ([CLONING, "Demonstrations.source = 'goal/hybird-v0'"], "Did you mean 'goal/hybrid-v0'"),
        ([CLONING, "Demonstrations.source = 'cartpole/left-v0'"], r"shape \(4,\)"),
        ([], "Nothing learns from"),
        (["create_agent.reward_signals = []"], "is empty"),
        (["create_agent.reward_signals = [@RND(), @RND()]"], "each kind once"),
        (["create_agent.reward_signals = ['gail']"], "@reference to a RewardSignal"),
        (
            ["create_agent.reward_signals = [@GAIL()]", "PPOAgent.normalize_rewards = True"],
            "takes its scale from the task's reward",
        ),
        (["Demonstrations.prefill_replay = True"], "PPOAgent has no replay"),
        ([*SAC, "ReplayBuffer.replay_capacity = 8"], "do not fit in the replay"),
        ([CLONING, "create_game.game_name = 'climbing'"], "game of several players"),
        (
            [
                CLONING,
                "create_gym_environment.continuous = 0",
                "create_agent.agent_name = 'dqn'",
                "Demonstrations.source = []",
            ],
            "DQNAgent has none",
        ),
    ],
)
def test_mistakes(bindings, message, tmp_path):
    with pytest.raises(InputError, match=message):
        support.build(tmp_path, *HYBRID_GOAL, *PPO, *bindings)
