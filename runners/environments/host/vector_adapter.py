"""Steps a vector environment, in any of its auto-reset modes, as separate ones are stepped.

If its members take seeds of their own, each episode gets the seed that a separate environment
would, and resumes by replaying that and its actions. Any other vector replays all its steps so far.
"""

import collections
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
from gymnasium.vector import AutoresetMode
from gymnasium.vector.utils import batch_space
from numpy.typing import NDArray

from agents import spaces
from agents.errors import InputError, notice
from agents.policy import tensor_file
from agents.policy.tensor_file import Arrays
from replay_memory.records import Tree
from runners.core.time_step import TimeStep
from runners.environments.curricula.curricula import Values
from runners.environments.host import conversions, inspection, masks
from runners.environments.host.adapter import LIFE_LOST, episode_seed, stack, unstack
from runners.environments.host.vector import Info, Vector, info_of, row
from runners.environments.spec import Episode, Spaces

Flags = NDArray[np.bool_]
# Every checkpoint holds the actions of that many steps, and a resume takes them again.
MOST_REPLAYED_STEPS = 1_000_000
_FINAL_OBSERVATION, _FINAL_INFO = "final_obs", "final_info"


class VectorEnvironments:
    """Has the methods of `HostEnvironments`.

    Attributes:
        took_step: If some steps only reset a member, which members really took the latest one.
            The others' entries of that step mark a new episode, and are not to be stored.
    """

    _observation: Tree
    _awaits_reset: Flags

    def __init__(self, env: Vector, max_steps: int | None, wanted: Spaces | None = None) -> None:
        spec = inspection.read_spec(env)
        if wanted is not None:
            spec.check_fit(wanted, "environment")
        self._env, self.num_envs, self._max_steps = env, env.num_envs, max_steps or math.inf
        self._space = wanted[0] if wanted else spec.observation_space
        self._adds_masks = spaces.has_mask(self._space) and not spaces.has_mask(
            env.observation_space
        )
        self._action_batch = batch_space(env.action_space, self.num_envs)
        has_reset_steps = env.mode is AutoresetMode.NEXT_STEP and not env.resets_singly
        self.took_step = np.ones(self.num_envs, bool) if has_reset_steps else None
        self._has_told_of_cuts = self._had_history = False

    @property
    def why_not_repeated(self) -> str:
        if self._env.seeds_singly or self._had_history:
            return "Something other than the vector's seed and actions decides an episode."
        return (
            "This vector's members take no seeds of their own, so it resumes exactly only by "
            f"replaying the whole run, which is done up to {MOST_REPLAYED_STEPS:,} steps."
        )

    def check_parameters(self, names: Sequence[str]) -> None:
        raise InputError(
            f"environment_parameters.{names[0]} is bound, but a vector environment's members "
            "cannot be given parameters. Return a single environment, and bind Runner.num_envs."
        )

    def start(self, seed: Sequence[int], parameters: Sequence[Values] = ()) -> Tree:
        return self._start(seed, np.zeros(self.num_envs, np.int64))

    def step(
        self, actions: Tree, upcoming: Sequence[Values] = (), cut: bool = False
    ) -> tuple[TimeStep, list[Episode]]:
        env, before, is_reset = self._env, self._observation, self._awaits_reset
        actions = jax.tree.map(np.array, actions)
        result = env.vector.step(spaces.as_sample(self._action_batch, actions))
        shown, rewards, terminated, truncated, info = self._read_step(result)
        terminated, truncated = terminated & ~is_reset, truncated & ~is_reset
        self._returns += np.where(is_reset, 0.0, rewards)
        self._lengths += ~is_reset
        has_ended = terminated | truncated
        is_cut = (self._lengths >= self._max_steps) & ~has_ended
        successor = self._observation = self._read(shown, info)
        final_info, ended = info, has_ended | is_cut
        if env.mode is AutoresetMode.SAME_STEP and has_ended.any():
            successor, final_info = self._finals(shown, info, has_ended)
        episodes = [
            self._episode(index, final_info if has_ended[index] else info)
            for index in np.flatnonzero(ended).tolist()
        ]
        if ended.any():
            self._begin_episodes(ended, is_cut)
        if self.took_step is not None:
            self.took_step, self._awaits_reset = ~is_reset, has_ended
            # The next action of these is ignored, and a final observation may leave none legal.
            self._observation = _where(has_ended, before, self._observation)
        self._remember(actions)
        terminated = terminated | np.asarray(info.get(LIFE_LOST, False), bool)
        flags = terminated, truncated | is_cut | is_reset
        return TimeStep(np.float32(rewards), *flags, successor, self._observation), episodes

    def snapshot(self) -> Arrays:
        state = {
            "episodes": self._episodes,
            "first_episodes": self._first_episodes,
            "lengths": self._lengths,
            "returns": self._returns,
            "observation": self._observation,
            "actions": stack(list(self._actions)) if self._actions else None,
        }
        return {path: np.array(leaf) for path, leaf in tensor_file.flatten(state).items()}

    def restore(self, seed: Sequence[int], saved: Arrays) -> tuple[Tree, Flags]:
        """Returns the observations, and which members had to start a new episode."""
        is_single, episodes = self._env.seeds_singly, saved["episodes"]
        template = {
            "observation": self._start(seed, episodes if is_single else saved["first_episodes"]),
            "actions": spaces.map_leaves(lambda _: 0, self._env.action_space),
        }
        self._had_history = tensor_file.flatten(template).keys() <= saved.keys()
        if not self._had_history:
            del template["actions"]
        stored = tensor_file.unflatten(template, saved)
        history = unstack(stored["actions"]) if self._had_history else []
        if is_single:
            self._replay_episodes(history, episodes, saved["lengths"])
        else:
            for actions in history:
                self.step(actions)
        pairs = map(jax.tree.leaves, (self._observation, stored["observation"]))
        differs = (self._lengths != saved["lengths"]) | (self._returns != saved["returns"])
        for now, then in zip(*pairs, strict=True):
            differs |= (now != then).reshape(self.num_envs, -1).any(1)
        if differs.any() and is_single:
            self._episodes[differs] = episodes[differs] + 1
            self._reset(differs)
        elif differs.any():
            return self._start(seed, episodes + 1), np.ones(self.num_envs, bool)
        return self._observation, differs

    def _start(self, seed: Sequence[int], episodes: NDArray[np.int64]) -> Tree:
        count, self._seed = self.num_envs, list(seed)
        self._episodes, self._first_episodes = episodes.copy(), episodes.copy()
        self._returns, self._lengths = np.zeros(count), np.zeros(count, np.int64)
        self._awaits_reset = np.zeros(count, bool)
        self._actions: collections.deque[Tree] | None = collections.deque()
        own: Any = self._seeds(np.ones(count, bool))
        if not self._env.seeds_singly:
            # Members may count on from the vector's seed, in 32 bits.
            own = episode_seed([*seed, *episodes.tolist()], 0) >> 1
        self._observation = self._read(*conversions.read_reset(self._env.vector.reset(seed=own)))
        return self._observation

    def _seeds(self, members: Flags) -> list[int | None] | None:
        if not self._env.seeds_singly:
            return None
        return [
            episode_seed([*self._seed, env], int(self._episodes[env])) if is_reset else None
            for env, is_reset in enumerate(members.tolist())
        ]

    def _reset(self, members: Flags) -> None:
        seeds: Any = self._seeds(members)
        result = self._env.vector.reset(seed=seeds, options={"reset_mask": members.copy()})
        first = self._read(*conversions.read_reset(result))
        self._observation = _where(members, first, self._observation)
        self._returns[members], self._lengths[members] = 0.0, 0

    def _begin_episodes(self, ended: Flags, is_cut: Flags) -> None:
        self._episodes += ended
        self._returns[ended], self._lengths[ended] = 0.0, 0
        if self._env.resets_singly:
            self._reset(ended)
        elif is_cut.any() and not self._has_told_of_cuts:
            self._has_told_of_cuts = True
            notice(
                f"an episode was cut after {self._max_steps:,} steps, but this vector cannot reset "
                "one member, so the next episode goes on from there. Give the environment itself "
                "a time limit, or use AutoresetMode.DISABLED."
            )

    def _remember(self, actions: Tree) -> None:
        if (kept := self._actions) is None:
            return
        kept.append(actions)
        if self._env.seeds_singly:
            for _ in range(len(kept) - self._lengths.max()):
                kept.popleft()
        elif len(kept) * self.num_envs > MOST_REPLAYED_STEPS:
            self._actions = None

    def _replay_episodes(
        self, history: Sequence[Tree], episodes: NDArray[np.int64], lengths: NDArray[np.int64]
    ) -> None:
        """Members step together, so each plays at random until its own episode is due to start."""
        for left in range(len(history), -1, -1):
            if (starts := lengths == left).any():
                self._episodes[starts] = episodes[starts]
                self._reset(starts)
            if left:
                self.step(_where(lengths < left, self.legal_actions(), history[-left]))

    def legal_actions(self) -> Tree:
        """Returns a random action for each member, which its mask allows."""
        rows = (row(self._space, self._observation, env) for env in range(self.num_envs))
        space = self._env.action_space
        drawn = [masks.random_action(self._space, space, own) for own in rows]
        return stack([space.sample() if own is None else own for own in drawn])

    def _episode(self, env: int, info: Info) -> Episode:
        own = info_of({k: v for k, v in info.items() if not str(k).startswith("final_")}, env)
        totals = float(self._returns[env]), int(self._lengths[env])
        return Episode(0, env, *totals, conversions.info_numbers(own))

    def _finals(self, shown: Tree, info: Info, has_ended: Flags) -> tuple[Tree, Info]:
        """Returns the true successors and their info, where the step has also reset."""
        if _FINAL_OBSERVATION not in info:
            raise InputError(
                "A vector environment in the mode SAME_STEP must give each ended episode's last "
                f"observation in info['{_FINAL_OBSERVATION}']. If it resets on the next step, say "
                "so in its metadata['autoreset_mode']."
            )
        finals, space = info[_FINAL_OBSERVATION], self._env.observation_space
        if not isinstance(finals, Mapping | tuple):
            rows = enumerate(has_ended)
            finals = stack([finals[i] if ended else row(space, shown, i) for i, ended in rows])
        final_info = info.get(_FINAL_INFO, info)
        read = self._read(finals, final_info, asks_for_masks=False)
        return _where(has_ended, read, self._observation), final_info

    def _read_step(self, result: Any) -> tuple[Tree, Any, Flags, Flags, Info]:
        conversions.check_step(result)
        observations, *numbers, info = result
        if any(np.size(own) != self.num_envs for own in numbers):
            raise InputError(
                f"A vector of {self.num_envs} environments must return as many rewards and flags, "
                f"but their shapes are {', '.join(str(np.shape(own)) for own in numbers)}."
            )
        rewards, terminated, truncated = (np.array(own, float).ravel() for own in numbers)
        return observations, rewards, terminated != 0, truncated != 0, info

    def _read(self, observations: Tree, info: Info, asks_for_masks: bool = True) -> Tree:
        if self._adds_masks:
            flags = self._masks(info, asks_for_masks)
            observations = masks.with_mask(self._env.observation_space, observations, flags)
            observations[spaces.MASK] = flags
        return conversions.read_observations(self._space, self.num_envs, observations)

    def _masks(self, info: Info, asks: bool) -> Flags:
        """A member that gives no mask allows every action."""
        given = {key: info[key] for key in (spaces.MASK, f"_{spaces.MASK}") if key in info}
        found = self._env.masks_of_method() if asks and not given else None
        if found is None:
            found = [info_of(given, env).get(spaces.MASK) for env in range(self.num_envs)]
        space: Any = self._space
        every = np.ones(space[spaces.MASK].shape, bool)
        return np.array([every if mask is None else masks.flags(mask) for mask in found])


def _where(members: Flags, chosen: Tree, others: Tree) -> Tree:
    def of_leaf(own: Any, other: Any) -> Any:
        rows = np.expand_dims(members, tuple(range(1, other.ndim)))
        return np.where(rows, own, other).astype(other.dtype)

    return jax.tree.map(of_leaf, chosen, others)
