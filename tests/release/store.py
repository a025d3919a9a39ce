"""Writes the tiny runs that stand for a format version. Once committed, they never change.

python -m tests.release.store
"""

import contextlib
import json
import shutil
from pathlib import Path

import jax
import numpy as np

from agents import load_policy
from agents.policy import tensor_file
from runners.sweep import sweep
from tests import support

STORED = Path(__file__).with_name("stored")
RUNS = {
    "prioritized": (
        *support.TINY_DQN,
        "create_agent.agent_name = 'rainbow'",
        "RainbowAgent.num_atoms = 5",
        "DQNAgent.noisy = True",
        "DQNAgent.dueling = True",
        "MLP.layer_norm = True",
        "Runner.num_envs = 2",
    ),
    "recurrent": (
        *support.SHORT_RUN,
        support.COMPILED,
        "create_gym_environment.environment_name = 'Pendulum-v1'",
        "create_agent.agent_name = 'ppo'",
        "PPOAgent.recurrent = 'lstm'",
        "PPOAgent.memory_size = 3",
        "PPOAgent.rollout_length = 16",
        "PPOAgent.sequence_length = 4",
        "PPOAgent.num_epochs = 1",
        "PPOAgent.normalize_observations = True",
        "PPOAgent.normalize_rewards = True",
        "MLP.hidden_sizes = (4,)",
        "Runner.max_steps_per_episode = 20",
    ),
    "team": (
        *support.SHORT_RUN,
        "create_game.game_name = 'two_quadratics'",
        "player_0/create_agent.agent_name = 'maddpg'",
        "player_1/create_agent.agent_name = 'sac'",
        "JointLearner.min_replay_history = 16",
        "SACAgent.min_replay_history = 16",
        "MLP.hidden_sizes = (4,)",
        "ReplayBuffer.replay_capacity = 64",
        "ReplayBuffer.batch_size = 4",
    ),
}


def behaviour(policy):
    """What a policy makes of three observations in a row, as one list of numbers."""
    numbers = []
    for player in getattr(policy, "players", {"": policy}).values():
        for seen in np.linspace(-1, 1, 3):
            observation = np.full(player.agent.observation_space.shape, seen, np.float32)
            if hasattr(player.agent, "dueling"):
                numbers.append(player.q_values(observation))
            numbers.append(player.act(observation))
    return np.hstack(jax.tree.leaves(numbers)).tolist()


def main():
    version = STORED / f"v{tensor_file.FORMAT_VERSION}"
    version.mkdir(parents=True)
    with contextlib.chdir(version):
        for name, bindings in RUNS.items():
            support.train(name, *bindings)
        sweep([], [*support.TINY_DQN, support.COMPILED], "sweep", seeds=2)
        load_policy("prioritized").network("q_network").save("q_network.safetensors")
        expected = {name: behaviour(load_policy(name)) for name in RUNS}
        Path("behaviour.json").write_text(json.dumps(expected, indent=2) + "\n")
    # These name the machine, and a run makes them again.
    for folder in [*version.rglob("tensorboard"), version / "sweep/logs"]:
        shutil.rmtree(folder)
    for lock in version.rglob(".lock"):
        lock.unlink()


if __name__ == "__main__":
    main()
