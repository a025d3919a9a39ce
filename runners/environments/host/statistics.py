"""Finds the wrappers that learn from what passes through them, and saves what they have learnt.

A wrapper is tried as a sealed copy, around a stand-in for its environment. So no name decides,
and the real environment takes no step.
"""

import collections
import copy
import numbers
from collections.abc import Iterator
from typing import Any

import gymnasium
import jax
import numpy as np
from gymnasium import vector, wrappers

from agents.policy.tensor_file import Arrays
from runners.environments.host import sealing
from runners.environments.host.wrappers import ADDED_BY_MAKE, layers

_SPACES = ("observation_space", "action_space", "single_observation_space", "single_action_space")
_OBSERVATIONS, _REWARDS = 0, 1
_TRANSFORMS: dict[int, tuple[Any, ...]] = {
    _OBSERVATIONS: (gymnasium.ObservationWrapper, vector.VectorObservationWrapper),
    _REWARDS: (gymnasium.RewardWrapper, vector.VectorRewardWrapper),
}
_NOT_STATE = (gymnasium.Env, vector.VectorEnv, gymnasium.Space, gymnasium.envs.registration.EnvSpec)
_SETTINGS = ("_saved_kwargs", "_metadata")
_OF_REWARDS = (wrappers.NormalizeReward, wrappers.vector.NormalizeReward)
_DEEPEST = 3
_STEPS_OF_THE_PAST, _STEPS_COMPARED, _MOST_CALLS = 16, 2, 2_000
_MOST_READ_VALUES = 10_000
_COUNTS = ("count", "n")
# Such values also move a running maximum.
_FAR_OUT = 1e6


def of_observations(env: Any) -> list[str]:
    """Names the layers whose observations depend on those of earlier episodes."""
    found = [own for own in layers(env)[:-1] if _learns(own, _OBSERVATIONS)]
    return [type(own).__name__ for own in found] + declared(env)


def declared(env: Any) -> list[str]:
    """Names the normalisers of Gymnasium and Stable-Baselines3, also one that an adapter holds."""
    return [
        type(own).__name__
        for own in _held(env)
        if "obs_rms" in vars(own)
        and vars(own).get("_update_running_mean", vars(own).get("training", True))
    ]


def out_of_reach(env: Any) -> list[str]:
    """Names the normalisers of rewards that an adapter holds, which are none of its layers."""
    reached = list(map(id, layers(env)[:-1]))
    return [
        type(own).__name__
        for own in _held(env)
        if id(own) not in reached
        and not vars(own).keys().isdisjoint(("return_rms", "ret_rms"))
        and vars(own).get("norm_reward", True)
    ]


def has_running_mean(layer: Any) -> bool:
    names = set(map(_name, snapshot(layer)))
    return "mean" in names and not names.isdisjoint(_COUNTS)


def scales_rewards(layer: Any) -> bool:
    """Returns whether a wrapper's rewards depend on those of earlier episodes."""
    return isinstance(layer, _OF_REWARDS) or _learns(layer, _REWARDS)


def can_be_saved(layer: Any) -> bool:
    """Returns whether a new copy, given the snapshot of a used one, pays as that does."""
    try:
        used, new = _Trial(layer), _Trial(layer)
        used.play(_REWARDS)
        restore(new.wrapper, snapshot(used.wrapper))
        return used.play()[_REWARDS] == new.play()[_REWARDS]
    except Exception:
        return True


def snapshot(holder: Any, depth: int = _DEEPEST) -> Arrays:
    """Returns the numbers that an object holds. Each path ends in how it holds them."""
    found = {}
    for name, value in _parts(holder).items():
        if not (isinstance(name, str) and name.isidentifier()) or name in _SETTINGS:
            continue
        if isinstance(value, np.ndarray | np.generic):
            found[f"{name}:numpy"] = np.array(value)
        elif isinstance(value, numbers.Real):
            found[f"{name}:python"] = np.array(value)
        elif isinstance(value, list | collections.deque):
            if all(isinstance(item, numbers.Real) for item in value):
                found[f"{name}:list"] = np.array(value)
        elif depth and not isinstance(value, _NOT_STATE):
            found |= {f"{name}.{path}": own for path, own in snapshot(value, depth - 1).items()}
    return {path: array for path, array in found.items() if array.dtype.kind in "biuf"}


def restore(holder: Any, saved: Arrays) -> None:
    for path, array in saved.items():
        *owners, name, kind = path.replace(":", ".").split(".")
        parts = _parts(holder)
        for owner in owners:
            parts = _parts(parts.get(owner))
        if kind != "list":
            parts[name] = array.item() if kind == "python" else array.copy()[()]
        elif isinstance(items := parts.setdefault(name, []), list | collections.deque):
            items.clear()
            items.extend(array.tolist())


def _held(env: Any) -> Iterator[Any]:
    """Yields the layers, and whatever they hold that steps."""

    def within(holder: Any, depth: int) -> Iterator[Any]:
        if hasattr(holder, "__dict__"):
            yield holder
            for part in vars(holder).values() if depth else ():
                if hasattr(type(part), "step"):
                    yield from within(part, depth - 1)

    for layer in layers(env):
        yield from within(layer, _DEEPEST)


def _name(path: str) -> str:
    return path.rpartition(".")[2].partition(":")[0].strip("_")


def _parts(holder: Any) -> dict[Any, Any]:
    own = holder if isinstance(holder, dict) else getattr(holder, "__dict__", {})
    is_module = type(holder) is type(np)
    return own if isinstance(own, dict) and not is_module else {}


def _learns(layer: Any, what: int) -> bool:
    """Both pasts end in the same episode, so remembering the latest steps does not count."""
    if not _may_change(layer, what):
        return False

    def after(varied: int | None) -> list[bytes]:
        trial = _Trial(layer)
        trial.play(varied, _STEPS_OF_THE_PAST)
        trial.end_warm_up()
        trial.play(None, _STEPS_OF_THE_PAST)
        return trial.play()[what]

    try:
        # One that differs even after the same past reads a clock, say.
        return after(what) != (usual := after(None)) and after(None) == usual
    except Exception:
        # It cannot be copied, or needs more of its environment than a stand-in has.
        return isinstance(layer, _TRANSFORMS[what]) and has_running_mean(layer)


def _may_change(layer: Any, what: int) -> bool:
    cls = type(layer)
    if cls in ADDED_BY_MAKE or (_is_gymnasiums(cls) and not cls.__name__.startswith("Transform")):
        return False
    return isinstance(layer, _TRANSFORMS[what]) or not _is_gymnasiums(cls.step)


def _is_gymnasiums(code: Any) -> bool:
    return str(code.__module__).startswith("gymnasium.")


class _Trial:
    """Stands for the environment inside `wrapper`, which is a copy of a layer."""

    spec = None

    def __init__(self, layer: Any) -> None:
        inner = layer.env
        # A wrapper may read its environment's numbers, which then stay as they are now.
        for name, value in vars(inner.unwrapped).items():
            is_number = isinstance(value, numbers.Real | np.ndarray)
            if is_number and np.size(value) <= _MOST_READ_VALUES and not hasattr(_Trial, name):
                setattr(self, name, copy.copy(value))
        for name in (*_SPACES, "num_envs", "metadata"):
            setattr(self, name, copy.deepcopy(getattr(inner, name, None)))
        self._generators, self._calls = sealing.Generators(), 0
        self.unwrapped, self.np_random = self, self._generators.modern
        self._shape = (inner.num_envs,) if isinstance(inner, vector.VectorEnv) else ()
        self._actions = copy.deepcopy(layer.action_space)
        self._observations = copy.deepcopy(inner.observation_space)
        self.wrapper = sealing.copy_around(layer, self, self._generators)

    def end_warm_up(self) -> None:
        """A running mean may only come into use once it has counted enough."""
        if has_running_mean(self.wrapper):
            counts = {k: v for k, v in snapshot(self.wrapper).items() if _name(k) in _COUNTS}
            restore(self.wrapper, {path: np.array(own * 1_000) for path, own in counts.items()})

    def play(
        self, varied: int | None = None, steps: int = _STEPS_COMPARED
    ) -> tuple[list[bytes], list[bytes]]:
        """Returns an episode's observations and rewards. Episodes differ only in what is varied."""
        self._varied, self._left = varied, steps
        self._generators.rewind()
        self._actions.seed(0)
        self._observations.seed(int(varied == _OBSERVATIONS))
        self._first = self._observations.sample()
        observations, rewards = [self.wrapper.reset(seed=0)[0]], []
        while self._left > 0:
            observation, reward, *_ = self.wrapper.step(self._actions.sample())
            observations.append(copy.deepcopy(observation))
            rewards.append(np.array(reward, float))
            # A wrapper may also take no step of its environment.
            self._left = min(self._left, steps - len(rewards))
        return _as_bytes(observations), _as_bytes(rewards)

    def reset(self, **_: Any) -> tuple[Any, dict[str, Any]]:
        return self._observe(), collections.defaultdict(float)

    def step(self, action: Any) -> tuple[Any, ...]:
        self._left -= 1
        reward = (-_FAR_OUT) ** (self._left % 2) if self._varied == _REWARDS else 0.5
        flags = np.full(self._shape, self._left <= 0)[()], np.full(self._shape, False)[()]
        info = collections.defaultdict[str, float](float)
        return self._observe(), np.full(self._shape, reward)[()], *flags, info

    def _observe(self) -> Any:
        self._calls += 1
        if self._calls > _MOST_CALLS:
            raise RuntimeError("The wrapper waits for something that a stand-in never shows.")
        if self._varied != _OBSERVATIONS:
            return copy.deepcopy(self._first)
        scale = _FAR_OUT if self._left % 2 else 1

        def scaled(leaf: Any) -> Any:
            return leaf * scale if np.asarray(leaf).dtype in ("float32", "float64") else leaf

        return jax.tree.map(scaled, self._observations.sample())


def _as_bytes(tree: Any) -> list[bytes]:
    return [np.asarray(leaf, float).tobytes() for leaf in jax.tree.leaves(tree)]
