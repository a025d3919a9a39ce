"""Writes a tiny run of each kind of state, stopped in mid-iteration, and how each went on.

It adds only the runs that the present format version lacks.

python -m tests.release.families
"""

import contextlib
import json
import os
import shutil
import tempfile
from pathlib import Path

import gin
import gymnasium
import jax
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary

from agents import MLP, InputError, load_policy
from agents.policy import tensor_file
from benchmarks.imitation import record_script
from tests import support
from tests.runners import disturbances

FAMILIES = Path(__file__).with_name("stored_families")
STOP = 72


@gin.configurable(module="families")
class DoubledMLP(MLP):
    def __call__(self, *inputs):
        return 2 * super().__call__(*inputs)


class Mixed(gymnasium.Env):
    """Shows a picture, a matrix, a choice and a mask."""

    observation_space = Dict(
        picture=Box(0, 255, (5, 5, 1), np.uint8),
        matrix=Box(5, 9, (2, 3)),
        choice=Discrete(3),
        action_mask=MultiBinary(3),
    )
    action_space = Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.observe(), {}

    def step(self, action):
        return self.observe(), float(action), self.np_random.random() < 0.1, False, {}

    def observe(self):
        draw = self.np_random.integers
        return {
            "picture": draw(256, size=(5, 5, 1)),
            "matrix": draw(5, 10, (2, 3)),
            "choice": draw(3),
            "action_mask": np.arange(3) != draw(3),
        }


gymnasium.registry["FamiliesMixed-v0"] = gymnasium.envs.registration.EnvSpec(
    "FamiliesMixed-v0", Mixed
)


def task(name):
    return f"create_gym_environment.environment_name = {name!r}"


def agent(name, owner, **fields):
    own = (f"{owner}.{field} = {value}" for field, value in fields.items())
    return f"create_agent.agent_name = {name!r}", *own


SMALL_CNN = "SmallCNN.convolutions = [(2, 3, 1)]", "SmallCNN.features_dim = 3"
REPLAY = "ReplayBuffer.replay_capacity = 64", "ReplayBuffer.batch_size = 4"
ROLLOUT = {"rollout_length": 16, "minibatch_size": 8, "num_epochs": 1}
NORMALIZED = {**ROLLOUT, "normalize_observations": True}
PPO = agent("ppo", "PPOAgent", **NORMALIZED, normalize_rewards=True)
EXPERT = "Demonstrations.source = 'cartpole/expert-v0'"
RUNS = {
    "normalized_pqn": (
        *(task("FamiliesMixed-v0"), *SMALL_CNN),
        *agent("pqn", "PQNAgent", **NORMALIZED, stack_size=2),
    ),
    "normalized_ppo": (task("FamiliesMixed-v0"), *SMALL_CNN, *PPO, "PPOAgent.stack_size = 2"),
    "imitation": (
        *(task("CartPole-v1"), support.COMPILED, *PPO, EXPERT),
        "create_agent.reward_signals = [@Extrinsic(), @GAIL(), @RND()]",
        "create_agent.cloning = @Cloning()",
        *("GAIL.hidden_sizes = (3,)", "RND.hidden_sizes = (3,)"),
    ),
    "prefilled": (
        *(task("CartPole-v1"), *REPLAY, EXPERT, "Demonstrations.prefill_replay = True"),
        *agent("implicit_quantile", "DQNAgent", min_replay_history=16),
        "ImplicitQuantileAgent.quantile_embedding_dim = 3",
    ),
    "curriculum": (
        *(task("Pendulum-v1"), *REPLAY, "Runner.max_steps_per_episode = 10"),
        *agent("td3", "TD3Agent", min_replay_history=16, recurrent="'gru'", memory_size=3),
        *("TD3Agent.sequence_length = 2", "environment_parameters.g = @Curriculum()"),
        *("Curriculum.lessons = [1.0, 5.0, 10.0]", "Curriculum.thresholds = [0.3, 0.8]"),
        *("Curriculum.measure = 'progress'", "Curriculum.steps = 100"),
    ),
    "atari": (
        *("create_atari_environment.game_name = 'Pong'", *REPLAY),
        *("create_atari_environment.screen_size = 8", "Runner.max_steps_per_episode = 40"),
        *agent("quantile", "QuantileAgent", min_replay_history=16, num_atoms=3),
    ),
    "turn_based_team": (
        "create_pettingzoo_environment.environment_name = 'classic/tictactoe-v3'",
        *(*REPLAY, *PPO, "PPOAgent.rollout_length = 8"),
        *("player_2/create_agent.agent_name = 'dqn'", "DQNAgent.min_replay_history = 16"),
        "DQNAgent.replay_scheme = 'prioritized'",
    ),
    "own_trunk": (
        *(task("Pendulum-v1"), support.COMPILED, *REPLAY, "Runner.max_steps_per_episode = 20"),
        *agent("tqc", "TQCAgent", min_replay_history=16, num_quantiles=3, trunk="@DoubledMLP()"),
    ),
    "own_network": (
        *(task("Pendulum-v1"), *REPLAY, "Runner.max_steps_per_episode = 20"),
        *agent("ddpg", "DDPGAgent", min_replay_history=16, network="@DoubledMLP()"),
    ),
    "own_multi_input": (
        *(task("FamiliesMixed-v0"), *SMALL_CNN, *REPLAY),
        *agent("dqn", "DQNAgent", min_replay_history=16, network="@DoubledMLP()"),
    ),
    "own_learner": (
        *("create_game.game_name = 'stag_hunt'", *REPLAY),
        *agent("ddpg_om", "JointLearner", min_replay_history=16, network="@DoubledMLP()"),
    ),
    "batch_statistics": (
        *(task("Pendulum-v1"), *REPLAY, "Runner.max_steps_per_episode = 20"),
        *agent("crossq", "CrossQAgent", min_replay_history=16),
        *("BatchRenormMLP.hidden_sizes = (4,)", "BatchRenormMLP.warm_up = 8"),
    ),
    "resets": (
        *(task("CartPole-v1"), support.COMPILED, *REPLAY, "ShrinkAndPerturb.period = 80"),
        *agent("dqn", "DQNAgent", min_replay_history=16, resets="@ShrinkAndPerturb()"),
    ),
    "offline": (
        *(task("CartPole-v1"), "ReplayBuffer.batch_size = 4", "create_agent.agent_name = 'bc'"),
        *("create_runner.schedule = 'offline'", "OfflineRunner.dataset = 'cartpole/expert-v0'"),
    ),
    "hindsight": (
        *(task("BitFlip-v0"), *REPLAY, "ReplayBuffer.hindsight = @Hindsight()"),
        *agent("dqn", "DQNAgent", min_replay_history=32),
    ),
    "two_devices": (
        *(task("CartPole-v1"), support.COMPILED, *REPLAY),
        *("Runner.num_envs = 2", "Runner.num_devices = 2"),
        *agent("dqn", "DQNAgent", min_replay_history=16, replay_scheme="'prioritized'"),
    ),
}


def bindings(name):
    return *support.SHORT_RUN, "MLP.hidden_sizes = (4,)", *RUNS[name]


def record_expert():
    record_script("cartpole/expert-v0", gymnasium.make("CartPole-v1"), lambda _: 0, episodes=1)


def observations(agent):
    """A batch of three that depends on no random generator."""
    stack = (agent.stack_size,) if agent.stack_size > 1 else ()

    def draw(leaf):
        shape = (3, *leaf.shape, *stack)
        ramp = np.arange(np.prod(shape)).reshape(shape) % 7
        return (
            ramp.astype(leaf.dtype) if leaf.dtype in (np.uint8, np.float32) else np.ones(shape, int)
        )

    space = agent.observation_space
    return (
        {key: draw(leaf) for key, leaf in space.items()} if isinstance(space, Dict) else draw(space)
    )


def numbers(tree):
    return np.hstack([np.ravel(leaf) for leaf in jax.tree.leaves(tree)]).tolist()


def behaviour(policy):
    players = getattr(policy, "players", {"": policy}).values()
    found = []
    for own in players:
        seen = observations(own.agent)
        found.append(own.act(seen))
        with contextlib.suppress(InputError):  # A joint learner has no value.
            found.append(own.value(seen))
    return numbers(found)


# The networks that are saved alone, with the run that each comes from.
MODELS = {"q_network": "normalized_pqn", "actor": "normalized_ppo", "critic": "normalized_ppo"}


def write(name):
    disturbances.interrupt(support.build(name, *bindings(name)), STOP)
    with tempfile.TemporaryDirectory() as scratch:
        copy = shutil.copytree(name, Path(scratch, name))
        support.train(copy, *bindings(name))
        last_line = support.read_log(copy)[-1]
    shutil.rmtree(Path(name, "tensorboard"))
    Path(name, ".lock").unlink()
    return {"behaviour": behaviour(load_policy(name)), "last_line": last_line}


def read_expected(version):
    file = FAMILIES / version / "expected.json"
    return json.loads(file.read_text()) if file.exists() else {}


def main():
    jax.config.update("jax_num_cpu_devices", 2)
    version = FAMILIES / f"v{tensor_file.FORMAT_VERSION}"
    version.mkdir(exist_ok=True)
    expected = read_expected(version.name)
    with contextlib.chdir(version), tempfile.TemporaryDirectory() as datasets:
        os.environ["MINARI_DATASETS_PATH"] = datasets
        record_expert()
        expected |= {name: write(name) for name in RUNS if name not in expected}
        for name, run in MODELS.items():
            if name not in expected:
                policy = load_policy(run)
                policy.network(name).save(f"{name}.safetensors")
                expected[name] = numbers(policy.network(name)(observations(policy.agent)))
        Path("expected.json").write_text(json.dumps(expected, indent=2) + "\n")


if __name__ == "__main__":
    # Stored files name a class by its module, which must be the one that tests import.
    from tests.release import families

    families.main()
