"""What the host driver steps, and the bookkeeping that single and vector environments share."""

import abc
import collections
import copy
import math
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, cast

import gymnasium
import jax
import numpy as np
from gymnasium.spaces import Space
from numpy.typing import NDArray

from agents import spaces
from agents.policy import tensor_file
from agents.policy.tensor_file import Arrays
from replay_memory.records import Tree
from runners.core.time_step import TimeStep
from runners.environments import conversions
from runners.environments.curricula import Upcoming, Values
from runners.environments.host import inspection, masks
from runners.environments.host.reward_aids import TRUE_REWARD, TRUE_REWARDS
from runners.environments.spec import Episode, Spaces
from runners.environments.step_info import InfoReader

Flags = NDArray[np.bool_]
# An environment sets this in `info` to end the learner's episode while its own goes on.
LIFE_LOST = "life_lost"
_NESTED = (dict, tuple)
_NOT_LOGGED = (LIFE_LOST, TRUE_REWARD, TRUE_REWARDS)


class HostEnvironments(abc.ABC):
    """Environments that step together and reset themselves. Arrays lead with the environment.

    Attributes:
        took_step: If some steps only reset an environment, which ones really took the latest.
            The others' entries of that step mark a new episode, and are not to be stored.
        is_gymnasiums: Whether they are Gymnasium's own, which any thread may step beside others.
        why_not_repeated: What to tell the user if `restore` had to start new episodes.
    """

    num_envs: int
    took_step: Flags | None = None
    is_gymnasiums = False
    why_not_repeated: str

    @abc.abstractmethod
    def check_parameters(self, names: Sequence[str]) -> None: ...

    def check_spaces(self) -> None:  # noqa: B027
        """Refuses a change that is too costly to look for at each step."""

    @abc.abstractmethod
    def start(self, seed: Sequence[int], parameters: Sequence[Values] = ()) -> Tree: ...

    @abc.abstractmethod
    def step_into(
        self, result: TimeStep, actions: Tree, upcoming: Upcoming = None, cut: bool = False
    ) -> list[Episode]:
        """Writes a step into the arrays of `result`, and returns the episodes that it ended.

        `upcoming` are the parameters of each one's next episode, and `cut` truncates the present.
        """

    @abc.abstractmethod
    def snapshot(self) -> Arrays: ...

    @abc.abstractmethod
    def restore(self, seed: Sequence[int], saved: Arrays) -> tuple[Tree, Flags]:
        """Returns the observations, and which environments had to start a new episode."""


class Bookkeeping:
    """Keeps the running episode's number, totals and actions, and checks a replay against them.

    Each count is a number for a single environment, and an array for a vector's members. `wanted`
    are the agent's spaces. Without them, they are those of the environment's spec.
    """

    # A checkpoint's names for the episode's number, length and return.
    _STORED_AS: ClassVar[tuple[str, str, str]]
    _observation: Tree

    def __init__(
        self,
        env: gymnasium.Env[Any, Any],
        max_steps: int | None,
        wanted: Spaces | None,
        info_reader: InfoReader | None,
    ) -> None:
        spec = inspection.read_spec(env)
        if wanted is not None:
            spec.check_fit(wanted, "environment")
        self._space = wanted[0] if wanted else spec.observation_space
        self._own_space, self._action_space = env.observation_space, env.action_space
        self._max_steps, self._info_reader = max_steps or math.inf, info_reader
        self._adds_masks = spaces.has_mask(self._space) and not spaces.has_mask(self._own_space)
        self._ignores_masks = not spaces.has_mask(self._space)
        if self._adds_masks:
            self._all_legal = np.ones(cast(Any, self._space)[spaces.MASK].shape, bool)

    def _begin(self, seed: Sequence[int], episode: Any) -> None:
        self._seed, self._episode = list(seed), episode
        self._length, self._return = episode * 0, episode * 0.0
        stored = self._info_reader.shapes if self._info_reader else ()
        self._info_sums = {key: copy.copy(self._return) for key in stored}
        self._actions = collections.deque[Tree]()

    def _count(self, reward: Any, steps: Any) -> Any:
        """Returns whether the episode has reached the time limit."""
        self._return += reward
        self._length += steps
        return self._length >= self._max_steps

    def _snapshot(self, **others: Tree) -> Arrays:
        counts = zip(self._STORED_AS, (self._episode, self._length, self._return), strict=True)
        actions = stack(list(self._actions)) if self._actions else None
        state = {**dict(counts), "observation": self._observation, "actions": actions, **others}
        return {path: np.array(leaf) for path, leaf in tensor_file.flatten(state).items()}

    def _saved_observation(self, saved: Arrays) -> Tree:
        return tensor_file.unflatten({"observation": self._observation}, saved)["observation"]

    def _saved_actions(self, saved: Arrays) -> Sequence[Tree]:
        template = {"actions": spaces.map_leaves(lambda _: 0, self._action_space)}
        return unstack(tensor_file.unflatten(template, saved)["actions"])

    def _differs_from(self, saved: Arrays) -> Any:
        _, length, total_reward = (saved[name] for name in self._STORED_AS)
        differs = (length != self._length) | (total_reward != self._return)
        pairs = map(jax.tree.leaves, (self._observation, self._saved_observation(saved)))
        for now, then in zip(*pairs, strict=True):
            differs |= (now != then).reshape(*differs.shape, -1).any(-1)
        return differs


def logged_numbers(info: Mapping[str, Any]) -> dict[str, float]:
    return conversions.info_numbers({k: v for k, v in info.items() if k not in _NOT_LOGGED})


def random_actions(observation_space: Space[Any], space: Space[Any], observations: Tree) -> Tree:
    """Returns an action for each observation, which its mask allows."""
    drawn = (masks.random_action(observation_space, space, own) for own in unstack(observations))
    return stack([space.sample() if own is None else own for own in drawn])


def episode_seed(seed: Sequence[int], episode: int) -> int:
    return int(np.random.SeedSequence([*seed, episode]).generate_state(1)[0] >> 1)


def stack(trees: Sequence[Tree]) -> Tree:
    if isinstance(trees[0], _NESTED):
        return jax.tree.map(lambda *leaves: np.array(leaves), *trees)
    return np.array(trees)


def unstack(tree: Tree) -> Sequence[Tree]:
    """Returns copies."""
    if not isinstance(tree, _NESTED):
        rows = np.array(tree)
        return rows.tolist() if rows.ndim == 1 else [rows[i] for i in range(len(rows))]
    leaves, structure = jax.tree.flatten(tree)
    return [jax.tree.unflatten(structure, row) for row in zip(*map(np.array, leaves), strict=True)]
