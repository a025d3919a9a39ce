"""Records a trained policy's episodes as a Minari dataset, to imitate or to learn from offline.

python -m runners.record --policy=runs/first --episodes=10 --dataset_id=cartpole/expert-v0
"""

import os
import statistics
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from absl import flags

import runners.run_experiment  # noqa: F401 (It registers what a policy's bindings name.)
from agents import spaces
from agents.agent import Agent
from agents.errors import InputError
from agents.imitation.exploring import Exploring
from agents.settings import Count, Fraction, NonNegative, Seed, normalise
from runners.experiment import playing
from runners.experiment.evaluation import Evaluation
from runners.formats import minari_files
from runners.formats.recordings import Trajectory
from runners.support import command

__all__ = ["record"]

# Runs and runners.evaluate have other second words in their seeds, so these episodes are new ones.
_STREAM = 4


def record(
    policy: str | os.PathLike[str],
    dataset_id: str,
    episodes: int = 10,
    seed: int = 0,
    gin_bindings: Sequence[str] = (),
    imports: Sequence[str] = (),
    noise: float = 0.0,
    epsilon: float = 0.0,
) -> tuple[Path, list[float]]:
    """Returns the dataset's folder and the episodes' returns."""
    episodes, seed = normalise("--episodes", Count, episodes), normalise("--seed", Seed, seed)
    noise = normalise("--noise", NonNegative, noise)
    epsilon = normalise("--epsilon", Fraction, epsilon)
    if not minari_files.is_id(dataset_id):
        raise InputError(
            f"--dataset_id={dataset_id} is not a Minari id. Write a name with a version, and "
            "perhaps a group of two letters or more, as in cartpole/expert-v0."
        )
    folder, returns = minari_files.root() / dataset_id, []
    minari_files.check_writable(folder)
    with playing.reopen(policy, gin_bindings, imports) as (loaded, builder, max_steps):
        agent = loaded.agent
        if agent.reward_shape:
            raise InputError(
                "A dataset holds one agent's episodes, with one reward a step, but this policy is "
                "a team's."
            )
        # A policy that reads rewards must get those that it learnt with.
        builder.bypasses_reward_aids = not agent.reads_rewards
        player = Exploring.around(agent, noise, epsilon)
        evaluation = Evaluation(
            player,
            builder,
            episodes=1,
            max_steps=max_steps,
            watched=True,
            info_keys=agent.info_keys,
        )

        def play() -> Iterator[Trajectory]:
            for index in range(episodes):
                played = evaluation.watch(loaded.params, [seed, _STREAM, index])
                returns.append(float(played.reward.sum()))
                yield _trajectory(agent, played)

        minari_files.write(folder, dataset_id, agent.observation_space, agent.action_space, play())
    return folder, returns


def _trajectory(agent: Agent, played: Any) -> Trajectory:
    observations = spaces.map_leaves(
        lambda leaf, now, after: np.concatenate(
            [now, after[-1:]], dtype=leaf.dtype, casting="unsafe"
        ),
        agent.observation_space,
        played.observation,
        played.next_observation,
    )
    actions = spaces.as_sample(agent.action_space, jax.tree.map(np.array, played.action))
    rewards = played.reward.astype(float)
    return Trajectory(observations, actions, rewards, played.terminated[-1], played.info)


def _main() -> None:
    if flags.FLAGS.dataset_id is None:
        raise InputError("Give --dataset_id, such as cartpole/expert-v0. See --help.")
    policy, imports = command.policy_flags()
    folder, returns = command.call_with_flags(record, policy=policy, imports=imports)
    mean = statistics.fmean(returns)
    print(f"Wrote {len(returns)} episodes, of mean return {mean:.2f}, to {folder}")


if __name__ == "__main__":
    command.define_policy_flags()
    flags.DEFINE_string("dataset_id", None, "Such as cartpole/expert-v0, in MINARI_DATASETS_PATH.")
    flags.DEFINE_integer("episodes", 10, "How many to record. Default: 10.")
    flags.DEFINE_integer("seed", 0, "Decides the episodes. Default: 0.")
    flags.DEFINE_float("noise", 0.0, "The deviation of noise on Box actions, which span 2 units.")
    flags.DEFINE_float("epsilon", 0.0, "The chance of a random action at each step.")
    command.run(_main, __doc__)
