"""Steps a vector environment, in any of its auto-reset modes, as separate ones are stepped.

If its members take seeds of their own, each episode gets the seed that a separate environment
would, and resumes by replaying that and its actions. Any other vector replays all its steps so far.
"""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
from gymnasium.spaces import Box, Discrete, Space
from gymnasium.vector import AutoresetMode
from gymnasium.vector.utils import batch_space
from gymnasium.wrappers.vector import RecordEpisodeStatistics
from numpy.typing import NDArray

from agents import spaces
from agents.errors import InputError
from agents.policy import tensor_file
from agents.policy.tensor_file import Arrays
from replay_memory.records import NO_INFO, Tree
from runners.core.layout import copy_into
from runners.core.time_step import TimeStep
from runners.environments import conversions
from runners.environments.curricula import Upcoming, Values
from runners.environments.host import masks, reward_aids, wrappers
from runners.environments.host.infos import (
    FINAL_INFO,
    FINAL_OBSERVATION,
    Info,
    LatestNumbers,
    info_of,
    read_members,
)
from runners.environments.host.protocol import (
    LIFE_LOST,
    Bookkeeping,
    Flags,
    HostEnvironments,
    episode_seed,
    logged_numbers,
    random_actions,
    stack,
)
from runners.environments.host.reward_aids import TRUE_REWARD, TRUE_REWARDS
from runners.environments.host.vector_view import Vector, row
from runners.environments.spec import Episode, Spaces, check_bounds_kept
from runners.environments.step_info import InfoReader, named_sums

# Every checkpoint holds the actions of that many steps, and a resume takes them again.
MOST_REPLAYED_STEPS = 1_000_000


class VectorEnvironments(Bookkeeping, HostEnvironments):
    _STORED_AS = "episodes", "lengths", "returns"
    _awaits_reset: Flags

    def __init__(
        self,
        env: Vector,
        max_steps: int | None,
        wanted: Spaces | None = None,
        info_reader: InfoReader | None = None,
    ) -> None:
        super().__init__(env, max_steps, wanted, info_reader)
        self._env, self.num_envs = env, env.num_envs
        self._to_samples = spaces.to_samples(batch_space(env.action_space, self.num_envs))
        self._read_observations = conversions.observation_reader(self._space, self.num_envs)
        has_reset_steps = env.mode is AutoresetMode.NEXT_STEP and not env.resets_singly
        self.took_step = np.ones(self.num_envs, bool) if has_reset_steps else None
        reward_aids.report_true_rewards(env.vector)
        env.ask(reward_aids.report_true_rewards)
        # Gymnasium's RecordEpisodeStatistics miscounts a vector in any other mode.
        self._unread = {FINAL_OBSERVATION, FINAL_INFO} | {
            own._stats_key
            for own in wrappers.layers(env.vector)
            if isinstance(own, RecordEpisodeStatistics) and env.mode is not AutoresetMode.NEXT_STEP
        }
        self._action_spaces = copy.deepcopy(self._present_action_spaces())

    def check_spaces(self) -> None:
        for before, now in zip(self._action_spaces, self._present_action_spaces(), strict=True):
            if not _is_same(before, now):
                check_bounds_kept(before, now)

    def check_parameters(self, names: Sequence[str]) -> None:
        raise InputError(
            f"environment_parameters.{names[0]} is bound, but a vector environment's members "
            "cannot be given parameters. Return a single environment, and bind Runner.num_envs."
        )

    def start(self, seed: Sequence[int], parameters: Sequence[Values] = ()) -> Tree:
        return self._start(seed, np.zeros(self.num_envs, np.int64))

    def step_into(
        self, result: TimeStep, actions: Tree, upcoming: Upcoming = None, cut: bool = False
    ) -> list[Episode]:
        timestep, episodes = self.step(actions)
        copy_into(result, timestep)
        return episodes

    def step(self, actions: Tree) -> tuple[TimeStep, list[Episode]]:
        env, before, is_reset = self._env, self._observation, self._awaits_reset
        actions = jax.tree.map(np.array, actions)
        result = env.vector.step(self._to_samples(actions))
        shown, rewards, terminated, truncated, info = self._read_step(result)
        terminated, truncated = terminated & ~is_reset, truncated & ~is_reset
        has_ended = terminated | truncated
        paid = np.where(is_reset, 0.0, _true_rewards(rewards, info))
        is_cut = self._count(paid, ~is_reset) & ~has_ended
        successor = self._observation = self._read(shown, info)
        final_info, ended = info, has_ended | is_cut
        if env.mode is AutoresetMode.SAME_STEP and has_ended.any():
            successor, final_info = self._finals(shown, info, has_ended)
        stored = self._take_in_info(info, final_info, has_ended, is_reset)
        episodes = [
            self._finished(index, final_info if has_ended[index] else info)
            for index in np.flatnonzero(ended & ~self._is_idle).tolist()
        ]
        self._numbers.take_in(info)
        if ended.any():
            self._begin_episodes(ended, is_cut)
        if self.took_step is not None:
            self._numbers.forget(is_reset)
            self.took_step, self._awaits_reset = ~is_reset, has_ended
            # The next action of these is ignored, and a final observation may leave none legal.
            self._observation = _where(has_ended, before, self._observation)
        self._remember(actions)
        if episodes and self._is_idle.all():
            self._start(self._seed, self._episode)
            is_cut = ~has_ended
        terminated = terminated | np.asarray(info.get(LIFE_LOST, False), bool)
        flags = terminated, truncated | is_cut | is_reset
        return TimeStep(np.float32(rewards), *flags, successor, self._observation, stored), episodes

    def snapshot(self) -> Arrays:
        aids = [reward_aids.snapshot(self._env.vector), *self._env.ask(reward_aids.snapshot)]
        return self._snapshot(first_episodes=self._first_episodes, reward_aids=aids)

    def restore(self, seed: Sequence[int], saved: Arrays) -> tuple[Tree, Flags]:
        is_single, episodes = self._env.seeds_singly, saved["episodes"]
        self._start(seed, episodes if is_single else saved["first_episodes"])
        self._first_episodes = saved["first_episodes"].copy()
        has_history = any(path.partition("/")[0] == "actions" for path in saved)
        history = self._saved_actions(saved) if has_history else []
        self.why_not_repeated = (
            "Something other than the vector's seed and actions decides an episode."
            if is_single or has_history
            else "This vector's members take no seeds of their own, so it resumes exactly only by "
            f"replaying the whole run, which is done up to {MOST_REPLAYED_STEPS:,} steps."
        )
        if is_single:
            self._replay_episodes(history, episodes, saved["lengths"])
        else:
            for actions in history:
                self.step(actions)
        aids = [tensor_file.section(saved, f"reward_aids/{i}") for i in range(self.num_envs + 1)]
        reward_aids.restore(self._env.vector, aids[0])
        self._env.ask(reward_aids.restore, [(own,) for own in aids[1:]])
        differs = self._differs_from(saved)
        if differs.any() and is_single:
            self._episode[differs] = episodes[differs] + 1
            self._reset(differs)
        elif differs.any():
            return self._start(seed, episodes + 1), np.ones(self.num_envs, bool)
        return self._observation, differs

    def _start(self, seed: Sequence[int], episodes: NDArray[np.int64]) -> Tree:
        self._begin(seed, episodes.copy())
        self._first_episodes, self._remembers = episodes.copy(), True
        self._awaits_reset, self._is_idle = np.zeros((2, self.num_envs), bool)
        self._numbers = LatestNumbers(self.num_envs, self._unread)
        own: Any = self._seeds(np.ones(self.num_envs, bool))
        if not self._env.seeds_singly:
            # Members may count on from the vector's seed, in 32 bits.
            own = episode_seed([*seed, *episodes.tolist()], 0) >> 1
        self._observation = self._read(*conversions.read_reset(self._env.vector.reset(seed=own)))
        return self._observation

    def _seeds(self, members: Flags) -> list[int | None] | None:
        if not self._env.seeds_singly:
            return None
        return [
            episode_seed([*self._seed, env], int(self._episode[env])) if is_reset else None
            for env, is_reset in enumerate(members.tolist())
        ]

    def _reset(self, members: Flags) -> None:
        seeds: Any = self._seeds(members)
        result = self._env.vector.reset(seed=seeds, options={"reset_mask": members.copy()})
        first = self._read(*conversions.read_reset(result))
        self._observation = _where(members, first, self._observation)
        self._clear(members)

    def _clear(self, members: Flags) -> None:
        self._return[members], self._length[members] = 0.0, 0
        self._numbers.forget(members)
        for sums in self._info_sums.values():
            sums[members] = 0.0

    def _take_in_info(
        self, info: Info, final_info: Info, has_ended: Flags, is_reset: Flags
    ) -> Tree:
        """Returns the entries to store, and adds them up. Those of a reset are neither."""
        if not self._info_reader:
            return NO_INFO
        is_apart = has_ended & (final_info is not info)
        stored = read_members(self._info_reader, info, ~is_reset & ~is_apart)
        if is_apart.any():
            stored = _where(is_apart, read_members(self._info_reader, final_info, is_apart), stored)
        for key, rows in stored.items():
            self._info_sums[key] += rows.reshape(self.num_envs, -1).sum(1)
        return stored

    def _begin_episodes(self, ended: Flags, is_cut: Flags) -> None:
        """Where one member cannot be reset, a cut makes each idle once its episode is over.

        When all are idle, they start again together. So no episode is dropped for being long.
        """
        self._episode += ended
        if self._env.resets_singly:
            self._reset(ended)
            return
        self._clear(ended)
        if (is_cut | self._is_idle).any():
            self._is_idle |= ended

    def _remember(self, actions: Tree) -> None:
        if not self._remembers:
            return
        kept = self._actions
        kept.append(actions)
        if self._env.seeds_singly:
            for _ in range(len(kept) - self._length.max()):
                kept.popleft()
        elif len(kept) * self.num_envs > MOST_REPLAYED_STEPS:
            self._remembers = False
            kept.clear()

    def _replay_episodes(
        self, history: Sequence[Tree], episodes: NDArray[np.int64], lengths: NDArray[np.int64]
    ) -> None:
        """Members step together, so each plays at random until its own episode is due to start."""
        for left in range(len(history), -1, -1):
            if (starts := lengths == left).any():
                self._episode[starts] = episodes[starts]
                self._reset(starts)
            if left:
                self.step(_where(lengths < left, self.legal_actions(), history[-left]))

    def legal_actions(self) -> Tree:
        return random_actions(self._space, self._action_space, self._observation)

    def _finished(self, env: int, info: Info) -> Episode:
        own = self._numbers.of(env)
        if info:
            own |= info_of({k: v for k, v in info.items() if k not in self._unread}, env)
        totals = float(self._return[env]), int(self._length[env])
        sums = named_sums({key: float(rows[env]) for key, rows in self._info_sums.items()})
        return Episode(0, env, *totals, (own and logged_numbers(own)) | sums)

    def _present_action_spaces(self) -> list[Any]:
        own = self._env.vector.single_action_space
        return [own, *self._env.ask(wrappers.action_space_of)]

    def _finals(self, shown: Tree, info: Info, has_ended: Flags) -> tuple[Tree, Info]:
        """Returns the true successors and their info, where the step has also reset."""
        if FINAL_OBSERVATION not in info:
            raise InputError(
                "A vector environment in the mode SAME_STEP must give each ended episode's last "
                f"observation in info['{FINAL_OBSERVATION}']. If it resets on the next step, say "
                "so in its metadata['autoreset_mode']."
            )
        finals, space = info[FINAL_OBSERVATION], self._own_space
        if not isinstance(finals, Mapping | tuple):
            rows = enumerate(has_ended)
            finals = stack([finals[i] if ended else row(space, shown, i) for i, ended in rows])
        final_info = info.get(FINAL_INFO, info)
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
            observations = masks.with_mask(self._own_space, observations, flags)
            observations[spaces.MASK] = flags
        elif self._ignores_masks and spaces.MASK in info:
            masks.refuse_late_mask(*np.ravel(info[spaces.MASK]))
        return self._read_observations(observations)

    def _masks(self, info: Info, asks: bool) -> Flags:
        """A member that gives no mask allows every action."""
        given = {key: info[key] for key in (spaces.MASK, f"_{spaces.MASK}") if key in info}
        found = self._env.masks_of_method() if asks and not given else None
        if found is None:
            found = [info_of(given, env).get(spaces.MASK) for env in range(self.num_envs)]
        legal = self._all_legal
        return np.array([legal if own is None else masks.sized(own, legal.size) for own in found])


def _true_rewards(rewards: Any, info: Info) -> Any:
    """A member's aids lie beneath the vector's. In the mode SAME_STEP its last info is apart."""
    rewards = info.get(TRUE_REWARDS, rewards)
    for own in (info, info.get(FINAL_INFO, ())):
        if TRUE_REWARD in own:
            rewards = np.where(own[f"_{TRUE_REWARD}"], own[TRUE_REWARD], rewards)
    return rewards


def _is_same(space: Space[Any], other: Space[Any]) -> bool:
    """It is quick, since a vector may have thousands of members."""
    if isinstance(space, Box) and isinstance(other, Box):
        return (space.low.data, space.high.data) == (other.low.data, other.high.data)
    return isinstance(space, Discrete) and space == other


def _where(members: Flags, chosen: Tree, others: Tree) -> Tree:
    def of_leaf(own: Any, other: Any) -> Any:
        rows = np.expand_dims(members, tuple(range(1, other.ndim)))
        return np.where(rows, own, other).astype(other.dtype)

    return jax.tree.map(of_leaf, chosen, others)
