"""Fits demonstrations to an agent's spaces, and puts them in its rings."""

import hashlib
from typing import Any

import jax
import numpy as np
from gymnasium.spaces import Box

from agents import Demonstrations, spaces
from agents.agent import Agent, AgentState
from agents.errors import InputError
from agents.imitation.wrapper import Wrapper
from replay_memory import Step
from replay_memory.dataset import fill
from replay_memory.records import InfoShapes
from runners.formats.datasets import read_demonstrations
from runners.formats.recordings import Trajectory, check_bounds, fitter
from runners.support import machine

# As read and as fitted, and then on both sides of each step, in order and as dealt to a ring.
_COPIES_WHILE_READ = 6


def summary(wanted: Demonstrations, agent: Agent) -> dict[str, Any]:
    """Checks the demonstrations, and returns the fields by which a `Wrapper` knows them."""
    if not (episodes := _episodes(wanted, agent)):
        raise InputError(f"There are no steps in {wanted.source}. Record some, or unbind it.")
    digest = hashlib.sha256()
    for leaf in jax.tree.leaves(episodes):
        digest.update(np.asarray(leaf).tobytes())
    return {
        "expert_steps": sum(len(episode.rewards) for episode in episodes),
        "expert_episodes": len(episodes),
        "expert_checksum": digest.hexdigest()[:16],
    }


def check_room(agent: Agent, num_envs: int) -> None:
    if not (isinstance(agent, Wrapper) and agent.prefills):
        return
    ring = agent.replay_ring(num_envs)
    if (needed := agent.expert_steps + agent.expert_episodes) > ring.length * ring.columns:
        raise InputError(
            f"The demonstrations do not fit in the replay. Raise ReplayBuffer.replay_capacity to "
            f"{needed + ring.columns:,} or more, or bind Demonstrations.max_episodes."
        )


def check_info(agent: Agent, shapes: InfoShapes) -> None:
    """`shapes` are the environment's, whose steps share a replay with the prefilled ones."""
    if not (shapes and isinstance(agent, Wrapper) and agent.demonstrations and agent.prefills):
        return
    episodes = _episodes(agent.demonstrations, agent)
    for key, rows in (entry for episode in episodes for entry in episode.info.items()):
        if rows.shape[1:] != shapes[key]:
            raise InputError(
                f"info[{key!r}] has the shape {rows.shape[1:]} in Demonstrations.source, but "
                f"{shapes[key]} in the environment. Record the demonstrations in this environment."
            )


def size_while_read(agent: Agent) -> int:
    """Returns the bytes of the host's memory that the demonstrations take as a run starts."""
    if not isinstance(agent, Wrapper):
        return 0
    observation = machine.size_of(jax.eval_shape(lambda: spaces.zeros(agent.observation_space, 1)))
    return _COPIES_WHILE_READ * agent.expert_steps * observation


def supply(agent: Agent, state: Any, clip_rewards: bool) -> tuple[AgentState, Step | None]:
    """Returns a new run's state with its demonstrations, and any steps to prefill the replay."""
    if not (isinstance(agent, Wrapper) and agent.demonstrations):
        return state, None
    steps = _steps(_episodes(agent.demonstrations, agent), agent, clip_rewards)
    if agent.imitates:
        rows = fill(agent.expert_ring, state.demonstrations, steps._replace(info={}))
        state = state._replace(demonstrations=rows)
    return state, steps if agent.prefills else None


def _steps(episodes: list[Trajectory], agent: Agent, clip_rewards: bool) -> Step:
    def of_episode(episode: Trajectory) -> Step:
        rewards = episode.rewards.clip(-1, 1) if clip_rewards else episode.rewards
        is_last = np.arange(len(rewards)) == len(rewards) - 1
        now, after = (
            jax.tree.map(lambda leaf, rows=rows: leaf[rows], episode.observations)
            for rows in (slice(-1), slice(1, None))
        )
        flags: Any = is_last & episode.terminated, is_last
        return Step(now, episode.actions, np.float32(rewards), *flags, after, info=episode.info)  # type: ignore

    steps: Step = jax.tree.map(lambda *parts: np.concatenate(parts), *map(of_episode, episodes))
    # The agent's own actions are clipped before the environment takes them.
    clipped = spaces.map_leaves(
        lambda leaf, x: x.clip(leaf.low, leaf.high) if isinstance(leaf, Box) else x,
        agent.action_space,
        steps.action,
    )
    actions = spaces.from_environment(agent.action_space, clipped)
    return steps._replace(action=jax.tree.map(np.array, actions))


def _episodes(wanted: Demonstrations, agent: Agent) -> list[Trajectory]:
    episodes = list[Trajectory]()
    for found in read_demonstrations(wanted, agent.info_keys if wanted.prefill_replay else ()):
        fit = fitter(found, agent.observation_space, agent.action_space)
        check_bounds(found, agent.action_space, may_lack=True)
        episodes += map(fit, found.episodes)
    return episodes
