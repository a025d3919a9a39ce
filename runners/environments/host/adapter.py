"""Gymnasium environments, stepped from Python.

Each episode is reset with its own seed. So an environment can be brought back to the middle of an
episode by replaying the seed and the actions, unless it has `snapshot` and `restore` of its own.
"""

import copy
import numbers
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import gymnasium
import jax
import numpy as np
from gymnasium.spaces import Space

from agents import spaces
from agents.errors import InputError
from agents.policy import tensor_file
from agents.policy.tensor_file import Arrays
from replay_memory.records import NO_INFO, Tree
from runners.core.time_step import PLAYER_REWARDS, TimeStep
from runners.environments import conversions, derived
from runners.environments.curricula import Upcoming, Values, as_info, check_parameter_names
from runners.environments.host import conventions, inspection, masks, reward_aids, wrappers
from runners.environments.host.protocol import (
    LIFE_LOST,
    Bookkeeping,
    Flags,
    HostEnvironments,
    episode_seed,
    logged_numbers,
    stack,
    unstack,
)
from runners.environments.host.reward_aids import TRUE_REWARD
from runners.environments.host.vector_view import Vector
from runners.environments.spec import Episode, Spaces, check_bounds_kept
from runners.environments.step_info import InfoReader, named_sums

Env = gymnasium.Env[Any, Any]

_ROLES = ("observation_space", "action_space")


class Opened:
    """The environments that a factory has returned in this process."""

    def __init__(self) -> None:
        self._cores: dict[int, Any] = {}

    def __len__(self) -> int:
        return len(self._cores)

    def add(self, env: Any) -> None:
        core = env.vector if isinstance(env, Vector) else env
        core = getattr(core, "unwrapped", core)
        if id(core) in self._cores:
            raise InputError(
                "Runner.create_environment_fn returned the same environment twice, so episodes "
                "would disturb each other. Make it build a new one at each call, or use "
                "TrainRunner with Runner.num_envs = 1."
            )
        self._cores[id(core)] = core


def close(env: Any) -> None:
    if hasattr(env, "close"):
        env.close()


class HostEnvironment(Bookkeeping):
    """One environment that resets itself."""

    _STORED_AS = "episode", "length", "return"

    def __init__(
        self,
        env: Env,
        max_steps: int | None,
        wanted: Spaces | None = None,
        info_reader: InfoReader | None = None,
    ) -> None:
        super().__init__(env, max_steps, wanted, info_reader)
        self.env = env
        self._forms = _form(self._own_space), _form(self._action_space)
        self._action_bounds = _bounds(self._action_space)
        self._first_action_space = copy.deepcopy(self._action_space)
        self._to_sample = spaces.to_samples(self._action_space)
        self._read_observation = conversions.observation_reader(self._space)
        reward_aids.report_true_rewards(env)
        self._saver = wrappers.with_snapshot(env)
        # A TimeLimit wrapper's count is not in the snapshot, so its limit is applied here as well.
        if self._saver and (wrapped := wrappers.time_limit(env)):
            self._max_steps = min(self._max_steps, wrapped)
        self._parameters: dict[str, Any] = {}

    def check_parameters(self, names: Sequence[str]) -> None:
        known = [
            name
            for layer in wrappers.layers(self.env)
            for name in dir(layer)
            if not name.startswith("_")
            and (name in names or name in getattr(layer, "__dict__", ()))
            and isinstance(getattr(layer, name), numbers.Real)
        ]
        check_parameter_names(names, known)
        derived.check(names, derived.of_constructor(getattr(self.env, "unwrapped", self.env)))

    def start(
        self, seed: Sequence[int], episode: int = 0, parameters: Values | None = None
    ) -> Tree:
        """Without `parameters`, the episode keeps those of the last."""
        self._begin(seed, episode)
        self._info: dict[str, Any] = {}
        for name, value in (parameters or {}).items():
            layer = next(layer for layer in wrappers.layers(self.env) if hasattr(layer, name))
            is_whole = isinstance(getattr(layer, name), numbers.Integral) and value.is_integer()
            self._parameters[name] = int(value) if is_whole else value
            setattr(layer, name, self._parameters[name])
        observation, info = inspection.reset(self.env, episode_seed(seed, episode))
        self._check_spaces()
        self._observation = self._read(observation, info)
        return self._observation

    def step(
        self, action: Tree, upcoming: Upcoming = None, cut: bool = False, row: int = 0
    ) -> tuple[TimeStep, Episode | None]:
        """The next episode takes this `row` of `upcoming`, and `cut` truncates this one."""
        sample = self._to_sample(action)
        try:
            result = self.env.step(sample)
        except Exception as error:
            self._check_spaces()
            conventions.explain(error)
            raise
        observation, reward, terminated, truncated, info = conversions.read_step(result)
        paid, episode, is_life_lost, stored = reward, None, False, NO_INFO
        if info:
            paid, reward = info.get(TRUE_REWARD, reward), info.get(PLAYER_REWARDS, reward)
            # The next reset may write to the same dict.
            is_life_lost = bool(info.get(LIFE_LOST))
            self._info.update(info)
        if self._info_reader:
            stored = self._info_reader.read(info)
            for key, value in stored.items():
                self._info_sums[key] += float(value.sum())
        truncated = self._count(paid, 1) or truncated or cut
        if self._saver is None:
            self._actions.append(action)
        self._observation = successor = self._read(observation, info, terminated)
        if terminated or truncated:
            self._check_spaces()
            shown = logged_numbers({**self._info, **as_info(self._parameters)})
            shown |= named_sums(self._info_sums)
            episode = Episode(0, 0, self._return, self._length, shown)
            self.start(self._seed, self._episode + 1, upcoming()[row] if upcoming else None)
        terminated |= is_life_lost
        step = TimeStep(reward, terminated, truncated, successor, self._observation, stored)
        return step, episode

    def snapshot(self) -> Arrays:
        parts: dict[str, Any] = {"reward_aids": reward_aids.snapshot(self.env)}
        if self._saver is not None:
            own = np.frombuffer(self._own_snapshot(), np.uint8)
            parts |= {"own": own, "info": logged_numbers(self._info), "info_sums": self._info_sums}
        return self._snapshot(parameters=self._parameters, **parts)

    def restore(self, seed: Sequence[int], saved: Arrays) -> tuple[Tree, bool]:
        """Returns the observation, and whether it had to start a new episode instead."""
        episode, length = int(saved["episode"]), int(saved["length"])
        parameters = {k: float(v) for k, v in tensor_file.section(saved, "parameters").items()}
        self.start(seed, episode, parameters)
        if self._saver is not None and "own" in saved:
            self._saver.restore(saved["own"].tobytes())
            self._observation = self._saved_observation(saved)
            self._length, self._return = length, float(saved["return"])
            self._info = tensor_file.section(saved, "info")
            self._info_sums = {key: float(saved[f"info_sums/{key}"]) for key in self._info_sums}
        elif length and "own" not in saved:
            for action in self._saved_actions(saved):
                if self.step(action)[1] is not None:
                    break
        reward_aids.restore(self.env, tensor_file.section(saved, "reward_aids"))
        if self._differs_from(saved):
            return self.start(seed, episode + 1), True
        return self._saved_observation(saved), False

    def _own_snapshot(self) -> bytes | bytearray:
        snapshot = self._saver.snapshot()
        if not isinstance(snapshot, bytes | bytearray):
            raise InputError(
                f"The environment's snapshot() must return bytes, not {type(snapshot).__name__}. "
                "If it is not meant for checkpoints, give it another name."
            )
        return snapshot

    def _check_spaces(self) -> None:
        """An environment may assign its spaces again, as long as they stay the same."""
        now = self.env.observation_space, self.env.action_space
        before = self._own_space, self._action_space
        for role, space, old, form in zip(_ROLES, now, before, self._forms, strict=True):
            if _form(space) != form:
                change = f"to {space}" if space is old else f"from {old} to {space}"
                raise InputError(
                    f"The environment's {role} changed {change}, but a network's shape is fixed. "
                    "Keep one space: pad the observations, and mask the actions that do not exist."
                )
        if self._action_bounds and _bounds(self.env.action_space) != self._action_bounds:
            check_bounds_kept(self._first_action_space, self.env.action_space)

    def _read(self, observation: Any, info: Mapping[str, Any], is_terminal: bool = False) -> Tree:
        if self._adds_masks:
            mask = info.get(spaces.MASK)
            # Nothing follows a termination, so `action_masks` need not work there.
            if mask is None and not is_terminal:
                mask = masks.of_method(self.env)
            if mask is None:
                mask = self._all_legal
            observation = masks.with_mask(self._own_space, observation, mask)
        elif self._ignores_masks and spaces.MASK in info:
            masks.refuse_late_mask(info[spaces.MASK])
        try:
            return self._read_observation(observation)
        except InputError:
            self._check_spaces()
            raise


def _form(space: Space[Any]) -> Tree:
    return spaces.form(space) if spaces.is_supported(space) else None


def _bounds(space: Space[Any]) -> list[bytes]:
    boxes = [leaf for leaf in spaces.leaves(space) if isinstance(leaf, gymnasium.spaces.Box)]
    return [bound.tobytes() for box in boxes for bound in (box.low, box.high)]


class _Rows:
    """Assigns to a row of a tree of arrays."""

    def __init__(self, tree: Tree) -> None:
        self._leaves = jax.tree.leaves(tree)

    def __setitem__(self, row: int, values: Tree) -> None:
        for leaf, value in zip(self._leaves, jax.tree.leaves(values), strict=True):
            leaf[row] = value


class SeparateEnvironments(HostEnvironments):
    """Several environments in this process, stepped in turn."""

    why_not_repeated = (
        "Something else decides an episode: randomness that is not self.np_random's, state that "
        "earlier episodes left in the environment or a wrapper, or a change to its code. `python "
        "-m runners.check_env` tells the first two apart, and snapshot() and restore() methods "
        "cure both."
    )

    def __init__(self, members: Sequence[HostEnvironment]) -> None:
        self._members = members
        self.num_envs = len(members)
        self.is_gymnasiums = all(wrappers.is_gymnasiums(own.env) for own in members)

    def call(self, method: str, arguments: Sequence[tuple[Any, ...]]) -> Sequence[Any]:
        """Calls a method of each `HostEnvironment`, with that one's own arguments."""
        pairs = zip(self._members, arguments, strict=True)
        return [getattr(member, method)(*own) for member, own in pairs]

    def check_parameters(self, names: Sequence[str]) -> None:
        self.call("check_parameters", [(names,)] * self.num_envs)

    def start(self, seed: Sequence[int], parameters: Sequence[Values] = ()) -> Tree:
        each = parameters or [{}] * self.num_envs
        return stack(self.call("start", [([*seed, e], 0, own) for e, own in enumerate(each)]))

    def step_into(
        self, result: TimeStep, actions: Tree, upcoming: Upcoming = None, cut: bool = False
    ) -> list[Episode]:
        rewards, terminated, truncated, successors, observations, info = result
        if not isinstance(observations, np.ndarray):
            successors, observations = _Rows(successors), _Rows(observations)
        episodes, members = [], self._members
        for env, action in enumerate(unstack(actions)):
            step, episode = members[env].step(action, upcoming, cut, env)
            (
                rewards[env],
                terminated[env],
                truncated[env],
                successors[env],
                observations[env],
                own,
            ) = step
            if info:
                for key, rows in info.items():
                    rows[env] = own[key]
            if episode:
                episodes.append(episode._replace(env=env))
        return episodes

    def snapshot(self) -> Arrays:
        snapshots = self.call("snapshot", [()] * self.num_envs)
        return tensor_file.flatten(list(snapshots))

    def restore(self, seed: Sequence[int], saved: Arrays) -> tuple[Tree, Flags]:
        sections: dict[str, Arrays] = defaultdict(dict)
        for path, array in saved.items():
            env, _, rest = path.partition("/")
            sections[env][rest] = array
        arguments = [([*seed, env], sections[str(env)]) for env in range(self.num_envs)]
        observations, restarted = zip(*self.call("restore", arguments), strict=True)
        return stack(observations), np.array(restarted)
