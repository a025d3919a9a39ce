"""Gymnasium environments, stepped from Python.

Each episode is reset with its own seed. So an environment can be brought back to the middle of an
episode by replaying the seed and the actions, unless it has `snapshot` and `restore` of its own.
"""

import inspect
import math
import numbers
from collections.abc import Sequence
from typing import Any

import gymnasium
import jax
import numpy as np
from gymnasium.wrappers import OrderEnforcing, PassiveEnvChecker, TimeLimit
from numpy.typing import NDArray

from agents import spaces, tensor_file
from agents.errors import InputError
from agents.tensor_file import Arrays
from replay_memory.records import Tree
from runners.environments import conversions, masks
from runners.environments.course import Values, as_info, check_parameter_names
from runners.environments.records import Episode, TimeStep, Traits

Env = gymnasium.Env[Any, Any]

# An environment sets this in `info` to end the learner's episode while its own goes on.
LIFE_LOST = "life_lost"
_ADDED_BY_MAKE = (OrderEnforcing, PassiveEnvChecker, TimeLimit)


def is_environment(env: Any) -> bool:
    names = ("observation_space", "action_space", "reset", "step", "close")
    return not isinstance(env, type) and all(hasattr(env, name) for name in names)


def check_new(env: Any, opened: Sequence[Any]) -> None:
    core = getattr(env, "unwrapped", env)
    if any(core is getattr(other, "unwrapped", other) for other in opened):
        raise InputError(
            "Runner.create_environment_fn returned the same environment twice, so episodes "
            "would disturb each other. Make it build a new one at each call, or use "
            "TrainRunner with Runner.num_envs = 1."
        )


def traits(env: Env) -> Traits:
    """Resets `env`, to check its first observation and to find a mask in its `info`."""
    space = env.observation_space
    spaces.check_supported(space, "observation")
    spaces.check_supported(env.action_space, "action")
    own = next(layer for layer in _layers(env) if not isinstance(layer, _ADDED_BY_MAKE))
    try:
        inspect.signature(own.reset).bind(seed=0, **({} if own is env else {"options": None}))
    except TypeError:
        raise InputError(
            "The environment's reset must take seed and options, as in Gymnasium. Write "
            "`def reset(self, *, seed=None, options=None)`, and call `super().reset(seed=seed)`."
        ) from None
    result = env.reset(seed=0)
    if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)):
        raise InputError(
            "The environment's reset must return (observation, info), as in Gymnasium."
        )
    observation, info = result
    conversions.read_observation(space, spaces.map_leaves(spaces.dtype_of, space), observation)
    if spaces.MASK in info and not spaces.has_mask(space):
        space = masks.space_with_mask(space, info[spaces.MASK])
    limit = _time_limit(env) or _attribute(env, "max_episode_steps") or _ale_limit(env)
    stack_size, takes_turns = _attribute(env, "default_stack_size"), _attribute(env, "takes_turns")
    return Traits(space, env.action_space, stack_size or 1, limit, bool(takes_turns))


def _layers(env: Env) -> list[Any]:
    """Returns the wrappers from the outside in, and then the environment itself."""
    return [env, *_layers(env.env)] if isinstance(env, gymnasium.Wrapper) else [env]


def _attribute(env: Env, name: str) -> Any:
    return next((getattr(layer, name) for layer in _layers(env) if hasattr(layer, name)), None)


def _time_limit(env: Env) -> int | None:
    limits = (getattr(layer, "_max_episode_steps", None) for layer in _layers(env))
    return min(filter(None, limits), default=None)


def _ale_limit(env: Env) -> int | None:
    """ALE's own environments count frames, of which a step takes one or more."""
    return getattr(getattr(env, "spec", None), "kwargs", {}).get("max_num_frames_per_episode")


def _with_snapshot(env: Env) -> Any:
    """Returns the layer that can save itself, unless a wrapper around it may have state too."""
    for layer in _layers(env):
        if hasattr(layer, "snapshot") and hasattr(layer, "restore"):
            return layer
        if not isinstance(layer, _ADDED_BY_MAKE):
            break
    return None


class HostEnvironment:
    """One environment that resets itself and keeps its episode's totals."""

    def __init__(self, env: Env, max_steps: int | None) -> None:
        self.env = env
        self.observation_space = traits(env).observation_space
        self._own_space, self._action_space = env.observation_space, env.action_space
        self._dtypes = spaces.map_leaves(spaces.dtype_of, self.observation_space)
        self._ignores_masks = not spaces.has_mask(self.observation_space)
        self._saver = _with_snapshot(env)
        # A TimeLimit wrapper's count is not in the snapshot, so its limit is applied here as well.
        wrapped = _time_limit(env) if self._saver else None
        self._max_steps = min(max_steps or math.inf, wrapped or math.inf)
        self._parameters: dict[str, Any] = {}

    def check_parameters(self, names: Sequence[str]) -> None:
        known = [
            name
            for layer in _layers(self.env)
            for name in dir(layer)
            if not name.startswith("_")
            and (name in names or name in getattr(layer, "__dict__", ()))
            and isinstance(getattr(layer, name), numbers.Real)
        ]
        check_parameter_names(names, known)

    def start(
        self, seed: Sequence[int], episode: int = 0, parameters: Values | None = None
    ) -> Tree:
        """Without `parameters`, the episode keeps those of the last."""
        self._seed, self._episode = list(seed), episode
        for name, value in (parameters or {}).items():
            layer = next(layer for layer in _layers(self.env) if hasattr(layer, name))
            is_whole = isinstance(getattr(layer, name), numbers.Integral) and value.is_integer()
            self._parameters[name] = int(value) if is_whole else value
            setattr(layer, name, self._parameters[name])
        self._return, self._length = 0.0, 0
        self._actions: list[Tree] = []
        episode_seed = np.random.SeedSequence([*seed, episode]).generate_state(1)[0] >> 1
        self._observation = self._read(*self.env.reset(seed=int(episode_seed)))
        return self._observation

    def step(
        self, action: Tree, upcoming: Values | None = None, cut: bool = False
    ) -> tuple[TimeStep, Episode | None]:
        """`upcoming` are the parameters of the next episode, and `cut` truncates this one."""
        result = self.env.step(spaces.as_sample(self._action_space, action))
        observation, reward, terminated, truncated, info = conversions.read_step(result)
        self._return += reward
        self._length += 1
        if self._saver is None:
            self._actions.append(action)
        self._observation = successor = self._read(observation, info)
        truncated = truncated or cut or self._length >= self._max_steps
        episode = None
        if terminated or truncated:
            shown = conversions.info_numbers({**info, **as_info(self._parameters)})
            episode = Episode(0, 0, self._return, self._length, shown)
            self.start(self._seed, self._episode + 1, upcoming)
        terminated |= bool(info.get(LIFE_LOST))
        return TimeStep(
            np.float32(reward), terminated, truncated, successor, self._observation
        ), episode

    def snapshot(self) -> Arrays:
        state: dict[str, Any] = {
            "episode": self._episode,
            "length": self._length,
            "return": self._return,
            "observation": self._observation,
            "parameters": self._parameters,
        }
        if self._saver is not None:
            state["own"] = np.frombuffer(self._saver.snapshot(), np.uint8)
        elif self._actions:
            state["actions"] = _stack(self._actions)
        return {path: np.asarray(leaf) for path, leaf in tensor_file.flatten(state).items()}

    def restore(self, seed: Sequence[int], saved: Arrays) -> tuple[Tree, bool]:
        """Returns the observation, and whether it had to start a new episode instead."""
        episode, length = int(saved["episode"]), int(saved["length"])
        parameters = {k: float(v) for k, v in tensor_file.section(saved, "parameters").items()}
        template = {"observation": self.start(seed, episode, parameters)}
        observation = tensor_file.unflatten(template, saved)["observation"]
        if self._saver is not None:
            self._saver.restore(saved["own"].tobytes())
            self._observation, self._length = observation, length
            self._return = float(saved["return"])
        elif length:
            template = {"actions": spaces.map_leaves(lambda _: 0, self._action_space)}
            for action in _unstack(tensor_file.unflatten(template, saved)["actions"]):
                if self.step(action)[1] is not None:
                    break
        same = jax.tree.all(jax.tree.map(np.array_equal, self._observation, observation))
        if same and (self._length, self._return) == (length, float(saved["return"])):
            return observation, False
        return self.start(seed, episode + 1), True

    def _read(self, observation: Any, info: dict[str, Any]) -> Tree:
        if self.observation_space is not self._own_space:
            mask_shape = self.observation_space[spaces.MASK].shape  # type: ignore[index]
            mask = info[spaces.MASK] if spaces.MASK in info else np.ones(mask_shape)
            observation = masks.with_mask(self._own_space, observation, mask)
        elif self._ignores_masks and spaces.MASK in info:
            raise InputError(
                "The environment gives an action_mask in a step's info, but not in reset's. Give "
                "it in both, so that the first action is legal too."
            )
        return conversions.read_observation(self.observation_space, self._dtypes, observation)


class HostEnvironments:
    """Several environments in this process, stepped in turn."""

    def __init__(self, members: Sequence[HostEnvironment]) -> None:
        self._members = members
        self.num_envs = len(members)

    def call(self, method: str, arguments: Sequence[tuple[Any, ...]]) -> Sequence[Any]:
        """Calls a method of each `HostEnvironment`, with that one's own arguments."""
        pairs = zip(self._members, arguments, strict=True)
        return [getattr(member, method)(*own) for member, own in pairs]

    def start(self, seed: Sequence[int], parameters: Sequence[Values] = ()) -> Tree:
        each = parameters or [{}] * self.num_envs
        return _stack(self.call("start", [([*seed, e], 0, own) for e, own in enumerate(each)]))

    def step(
        self, actions: Tree, upcoming: Sequence[Values] = (), cut: bool = False
    ) -> tuple[TimeStep, list[Episode]]:
        each = zip(_unstack(actions), upcoming or [{}] * self.num_envs, strict=True)
        timesteps, endings = zip(*self.call("step", [(*own, cut) for own in each]), strict=True)
        episodes = [episode._replace(env=env) for env, episode in enumerate(endings) if episode]
        return TimeStep(*map(_stack, zip(*timesteps, strict=True))), episodes

    def snapshot(self) -> Arrays:
        snapshots = self.call("snapshot", [()] * self.num_envs)
        return tensor_file.flatten(list(snapshots))

    def restore(self, seed: Sequence[int], saved: Arrays) -> tuple[Tree, NDArray[np.bool_]]:
        """Returns the observations, and which environments had to start a new episode."""
        arguments = [([*seed, e], tensor_file.section(saved, str(e))) for e in range(self.num_envs)]
        observations, restarted = zip(*self.call("restore", arguments), strict=True)
        return _stack(observations), np.array(restarted)


def _stack(trees: Sequence[Tree]) -> Tree:
    if isinstance(trees[0], dict | tuple):
        return jax.tree.map(lambda *leaves: np.array(leaves), *trees)
    return np.array(trees)


def _unstack(tree: Tree) -> Sequence[Tree]:
    if not isinstance(tree, dict | tuple):
        return list(np.array(tree))
    leaves, structure = jax.tree.flatten(tree)
    return [jax.tree.unflatten(structure, row) for row in zip(*map(np.array, leaves), strict=True)]
