"""Steps a vector environment, in any of its auto-reset modes, as separate ones are stepped.

If its members take seeds of their own, each episode gets the seed that a separate environment
would, and resumes by replaying that and its actions. Any other vector replays all its steps so far.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import gymnasium
import jax
import numpy as np
from gymnasium.spaces import Space
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv
from gymnasium.vector.utils import batch_space
from numpy.typing import NDArray

from agents import spaces
from agents.errors import InputError
from agents.policy.tensor_file import Arrays
from replay_memory.records import Tree
from runners.core.time_step import TimeStep
from runners.environments import conversions
from runners.environments.curricula import Values
from runners.environments.host import goals, masks
from runners.environments.host.protocol import (
    LIFE_LOST,
    Bookkeeping,
    Flags,
    HostEnvironments,
    episode_seed,
    stack,
)
from runners.environments.spec import Episode, Spaces

Info = Mapping[str, Any]
_FORWARDED = (masks.METHOD, goals.REWARD, goals.TERMINATED)
# Every checkpoint holds the actions of that many steps, and a resume takes them again.
MOST_REPLAYED_STEPS = 1_000_000
_FINAL_OBSERVATION, _FINAL_INFO = "final_obs", "final_info"


class Vector(gymnasium.Env[Any, Any]):
    """Shows a vector's first member, to inspect and to draw. `VectorEnvironments` steps it.

    Attributes:
        resets_singly: Whether one member can be reset while the others go on.
        seeds_singly: Whether such a reset takes a seed.
    """

    def __init__(self, vector: VectorEnv[Any, Any, Any]) -> None:
        for name in ("num_envs", "single_observation_space", "single_action_space"):
            if getattr(vector, name, None) is None:
                raise InputError(f"The vector environment {type(vector).__name__} needs `{name}`.")
        core: Any = vector.unwrapped
        self.vector, self._core = vector, core
        self.observation_space = vector.single_observation_space
        self.action_space = vector.single_action_space
        self.metadata, self.render_mode = dict(vector.metadata), vector.render_mode
        # Gymnasium's own write their mode into a dict that all of one class share.
        declared = self.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP)
        self.mode = AutoresetMode(getattr(core, "autoreset_mode", declared))
        self._is_of_members = isinstance(core, SyncVectorEnv | AsyncVectorEnv)
        # A wrapper around a vector expects the resets of its mode, and no others.
        self.resets_singly = self.mode is AutoresetMode.DISABLED or (
            self._is_of_members and vector is core
        )
        self.seeds_singly = self.resets_singly and self._is_of_members
        self.spec = core.call("spec")[0] if self._is_of_members else vector.spec
        self.max_episode_steps = getattr(core, "max_episode_steps", None) or getattr(
            self.spec, "max_episode_steps", None
        )
        askable = _FORWARDED if self._is_of_members else ()
        self._methods = [name for name in askable if all(core.call("has_wrapper_attr", name))]

    @property
    def num_envs(self) -> int:
        return self.vector.num_envs

    def fit(self, wanted: int) -> int:
        """Takes this size if it has none of its own, and returns the size that it has."""
        if getattr(self._core, "is_resizable", False):
            self._core.resize(wanted)
        return self.num_envs

    def __getattr__(self, name: str) -> Any:
        if name not in vars(self).get("_methods", ()):
            raise AttributeError(name)
        return lambda *arguments: self._core.call(name, *arguments)[0]

    def masks_of_method(self) -> Any:
        return self._core.call(masks.METHOD) if masks.METHOD in self._methods else None

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        observations, info = self.vector.reset(seed=seed)
        return row(self.observation_space, observations, 0), info_of(info, 0)

    def render(self) -> Any:
        frames: Any = self.vector.render()
        return frames[0]

    def close(self) -> None:
        self.vector.close()


def row(space: Space[Any], batch: Tree, env: int) -> Tree:
    return spaces.map_leaves(lambda _, rows: rows[env], space, batch)


def info_of(info: Info, env: int) -> dict[str, Any]:
    """A vector's `info` has an array for each key, and under `_key` the members that gave it."""
    own = {}
    for name, value in info.items():
        given: Flags | None = info.get(f"_{name}")
        if str(name).startswith("_") or (given is not None and not given[env]):
            continue
        if isinstance(value, Mapping):
            own[name] = info_of(value, env)
        else:
            own[name] = value[env] if isinstance(value, list) or np.ndim(value) else value
    return own


class VectorEnvironments(Bookkeeping, HostEnvironments):
    _STORED_AS = "episodes", "lengths", "returns"
    _awaits_reset: Flags

    def __init__(self, env: Vector, max_steps: int | None, wanted: Spaces | None = None) -> None:
        super().__init__(env, max_steps, wanted)
        self._env, self.num_envs = env, env.num_envs
        self._action_batch = batch_space(env.action_space, self.num_envs)
        has_reset_steps = env.mode is AutoresetMode.NEXT_STEP and not env.resets_singly
        self.took_step = np.ones(self.num_envs, bool) if has_reset_steps else None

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
        has_ended = terminated | truncated
        is_cut = self._count(np.where(is_reset, 0.0, rewards), ~is_reset) & ~has_ended
        successor = self._observation = self._read(shown, info)
        final_info, ended = info, has_ended | is_cut
        if env.mode is AutoresetMode.SAME_STEP and has_ended.any():
            successor, final_info = self._finals(shown, info, has_ended)
        episodes = [
            self._finished(index, final_info if has_ended[index] else info)
            for index in np.flatnonzero(ended).tolist()
        ]
        if episodes:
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
        return self._snapshot(first_episodes=self._first_episodes)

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
        self._awaits_reset = np.zeros(self.num_envs, bool)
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
        self._return[members], self._length[members] = 0.0, 0

    def _begin_episodes(self, ended: Flags, is_cut: Flags) -> None:
        self._episode += ended
        self._return[ended], self._length[ended] = 0.0, 0
        if self._env.resets_singly:
            self._reset(ended)
        elif is_cut.any():
            raise InputError(
                f"An episode must end after {self._max_steps:,} steps, but this vector cannot "
                "reset one member. Give the environment itself a time limit, or use "
                "AutoresetMode.DISABLED."
            )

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
        """Returns a random action for each member, which its mask allows."""
        rows = (row(self._space, self._observation, env) for env in range(self.num_envs))
        space = self._action_space
        drawn = [masks.random_action(self._space, space, own) for own in rows]
        return stack([space.sample() if own is None else own for own in drawn])

    def _finished(self, env: int, info: Info) -> Episode:
        own = info_of({k: v for k, v in info.items() if not str(k).startswith("final_")}, env)
        totals = float(self._return[env]), int(self._length[env])
        return Episode(0, env, *totals, conversions.info_numbers(own))

    def _finals(self, shown: Tree, info: Info, has_ended: Flags) -> tuple[Tree, Info]:
        """Returns the true successors and their info, where the step has also reset."""
        if _FINAL_OBSERVATION not in info:
            raise InputError(
                "A vector environment in the mode SAME_STEP must give each ended episode's last "
                f"observation in info['{_FINAL_OBSERVATION}']. If it resets on the next step, say "
                "so in its metadata['autoreset_mode']."
            )
        finals, space = info[_FINAL_OBSERVATION], self._own_space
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
            observations = masks.with_mask(self._own_space, observations, flags)
            observations[spaces.MASK] = flags
        return conversions.read_observations(self._space, self.num_envs, observations)

    def _masks(self, info: Info, asks: bool) -> Flags:
        """A member that gives no mask allows every action."""
        given = {key: info[key] for key in (spaces.MASK, f"_{spaces.MASK}") if key in info}
        found = self._env.masks_of_method() if asks and not given else None
        if found is None:
            found = [info_of(given, env).get(spaces.MASK) for env in range(self.num_envs)]
        return np.array([self._all_legal if mask is None else masks.flags(mask) for mask in found])


def _where(members: Flags, chosen: Tree, others: Tree) -> Tree:
    def of_leaf(own: Any, other: Any) -> Any:
        rows = np.expand_dims(members, tuple(range(1, other.ndim)))
        return np.where(rows, own, other).astype(other.dtype)

    return jax.tree.map(of_leaf, chosen, others)
