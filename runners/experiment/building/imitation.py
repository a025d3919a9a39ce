"""Fits demonstrations to an agent's spaces, and puts them in its rings."""

import hashlib
from typing import Any

import jax
import numpy as np
from gymnasium.spaces import Box, Dict, MultiBinary, Space
from numpy.typing import NDArray

from agents import Demonstrations, spaces
from agents.agent import Agent, AgentState
from agents.components.actions import ActionLayout
from agents.errors import InputError, notice
from agents.imitation.wrapper import Wrapper
from agents.networks.observations import visible
from replay_memory import Step
from replay_memory.filling import fill
from replay_memory.records import Tree
from runners.formats import sources
from runners.formats.recordings import Recording, Trajectory


def summary(wanted: Demonstrations, agent: Agent) -> dict[str, Any]:
    """Checks the demonstrations, and returns the fields by which a `Wrapper` knows them."""
    if not (episodes := _episodes(wanted, agent)):
        raise InputError(f"There are no steps in {wanted.source}. Record some, or unbind it.")
    digest = hashlib.sha256()
    for leaf in jax.tree.leaves(episodes):
        digest.update(np.asarray(leaf).tobytes())
    if count := sum(count_outside(agent.action_space, episode.actions) for episode in episodes):
        notice(f"{count:,} values of the demonstrations' actions lie outside {agent.action_space}.")
    return {
        "expert_steps": sum(len(episode.rewards) for episode in episodes),
        "expert_episodes": len(episodes),
        "expert_checksum": digest.hexdigest()[:16],
    }


def count_outside(space: Space[Any], actions: Tree) -> int:
    """Counts the values in a batch of actions that the space does not allow."""

    def count(leaf: Any, values: NDArray[Any]) -> int:
        if isinstance(leaf, Box):
            low, high = leaf.low, leaf.high
        else:
            low = np.asarray(getattr(leaf, "start", 0))
            high = low + np.reshape(ActionLayout(leaf).branches, leaf.shape) - 1
        return int((~((low <= values) & (values <= high))).sum())

    return sum(jax.tree.leaves(spaces.map_leaves(count, space, actions)))


def check_room(agent: Agent, num_envs: int) -> None:
    if not (isinstance(agent, Wrapper) and agent.prefills):
        return
    ring = agent.replay_ring(num_envs)
    if (needed := agent.expert_steps + agent.expert_episodes) > ring.length * ring.columns:
        raise InputError(
            f"The demonstrations do not fit in the replay. Raise ReplayBuffer.replay_capacity to "
            f"{needed + ring.columns:,} or more, or bind Demonstrations.max_episodes."
        )


def supply(agent: Agent, state: Any, clip_rewards: bool) -> tuple[AgentState, Step | None]:
    """Returns a new run's state with its demonstrations, and any steps to prefill the replay."""
    if not (isinstance(agent, Wrapper) and agent.demonstrations):
        return state, None
    steps = _steps(_episodes(agent.demonstrations, agent), agent, clip_rewards)
    if agent.imitates:
        rows = fill(agent.expert_ring, state.demonstrations, steps)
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
        return Step(now, episode.actions, np.float32(rewards), *flags, after)  # type: ignore

    steps: Step = jax.tree.map(lambda *parts: np.concatenate(parts), *map(of_episode, episodes))
    actions = spaces.from_environment(agent.action_space, steps.action)
    return steps._replace(action=jax.tree.map(np.array, actions))


def _episodes(wanted: Demonstrations, agent: Agent) -> list[Trajectory]:
    return [episode for found in sources.read(wanted) for episode in _fit(found, agent)]


def _fit(recording: Recording, agent: Agent) -> list[Trajectory]:
    """A mask that only the recording has is dropped. One that it lacks allows everything."""
    source, own = recording.source, agent.observation_space
    seen = _without_extra_parts(recording.observation_space, own)
    has_mask = spaces.has_mask(own) and spaces.has_mask(seen)
    pairs = (own, seen) if has_mask else (visible(own), visible(seen))
    read_observations = _reader(source, "observation", *pairs)
    read_actions = _reader(source, "action", agent.action_space, recording.action_space)

    def fit(episode: Trajectory) -> Trajectory:
        length = len(episode.rewards)
        if not np.isfinite(episode.rewards).all():
            raise InputError(f"{source} holds a reward that is NaN or infinite. Record it again.")
        observations = read_observations(episode.observations, length + 1)
        if spaces.has_mask(own) and not has_mask:
            mask: Any = own[spaces.MASK]  # type: ignore[index]
            observations[spaces.MASK] = np.ones((length + 1, *mask.shape), spaces.dtype_of(mask))
        actions = read_actions(episode.actions, length)
        return episode._replace(observations=observations, actions=actions)

    return [fit(episode) for episode in recording.episodes]


def _without_extra_parts(given: Space[Any], wanted: Space[Any] | None) -> Space[Any]:
    """Drops the parts of a Dict that no agent can read, such as text, or that `wanted` lacks."""
    if not isinstance(given, Dict):
        return given
    own = dict(wanted.items()) if isinstance(wanted, Dict) else {}
    parts = {key: _without_extra_parts(part, own.get(key)) for key, part in given.items()}
    names = own.keys() - {spaces.MASK}
    if names and names <= parts.keys():
        return Dict({key: part for key, part in parts.items() if key in own})
    readable = {key: part for key, part in parts.items() if spaces.is_supported(part)}
    return Dict(readable or parts)


def _reader(source: str, role: str, wanted: Space[Any], given: Space[Any]) -> Any:
    """Returns a function from a batch of `given` to one of `wanted`. Unnamed parts go by order."""
    spaces.check_supported(given, f"{source} {role}")
    fields, recorded = (spaces.named_leaves(role, space) for space in (wanted, given))
    are_named = all(isinstance(space, Dict) and len(space) > 1 for space in (wanted, given))
    if len(fields) != len(recorded) or (are_named and list(fields) != list(recorded)):
        raise InputError(
            f"{source} has {_listed(recorded)}, but the environment has {_listed(fields)}. Record "
            "the demonstrations in this environment."
        )
    for (field, own), other in zip(fields.items(), recorded.values(), strict=True):
        if _form(own) != _form(other):
            raise InputError(
                f"In {source}, {field} has {_form(other)}, but the environment's has {_form(own)}. "
                "Record the demonstrations in this environment."
            )

    def read(batch: Tree, length: int) -> Tree:
        try:
            values = jax.tree.leaves(spaces.map_leaves(lambda _, x: np.asarray(x), given, batch))
            arrays = map(_convert, fields.values(), recorded.values(), values)
            return spaces.map_leaves(lambda own: next(arrays).reshape(length, *own.shape), wanted)
        except (KeyError, IndexError, TypeError, ValueError) as error:
            raise InputError(f"An {role} in {source} does not fit {wanted}: {error}.") from None

    return read


def _form(leaf: Any) -> str:
    if isinstance(leaf, Box | MultiBinary):
        return f"shape {leaf.shape}"
    first = np.ravel(leaf.start).tolist()
    choices = f"choices {ActionLayout(leaf).branches}"
    return f"{choices} from {first}" if any(first) else choices


def _listed(fields: dict[str, Any]) -> str:
    return ", ".join(f"{name} of {_form(leaf)}" for name, leaf in fields.items())


def _convert(own: Any, other: Any, values: NDArray[Any]) -> NDArray[Any]:
    """Pictures in bytes and pictures in 0..1 stand for each other."""
    if not np.isfinite(values).all():
        raise ValueError("it is NaN or infinite")
    if spaces.image_size(own) and {own.high.max(), other.high.max()} == {1, 255}:
        values = values / np.float32(255) if own.high.max() == 1 else np.rint(values * 255.0)
    return spaces.as_array(values, spaces.dtype_of(own))
