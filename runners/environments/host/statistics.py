"""Finds the wrappers that learn from what passes through them, and saves what they have learnt.

A wrapper is tried as a copy, around a stand-in for its environment. So no name decides, and the
real environment takes no step.
"""

import collections
import copy
import io
import numbers
import pickle
from collections.abc import Iterator
from typing import Any

import cloudpickle
import gymnasium
import jax
import numpy as np
from gymnasium import vector, wrappers

from agents.policy.tensor_file import Arrays
from runners.environments.host.wrappers import layers

_SPACES = ("observation_space", "action_space", "single_observation_space", "single_action_space")
_TRANSFORMS = (
    gymnasium.ObservationWrapper,
    gymnasium.RewardWrapper,
    vector.VectorObservationWrapper,
    vector.VectorRewardWrapper,
)
_NOT_STATE = (gymnasium.Env, vector.VectorEnv, gymnasium.Space, gymnasium.envs.registration.EnvSpec)
_SETTINGS = ("_saved_kwargs", "_metadata")
_OF_REWARDS = (wrappers.NormalizeReward, wrappers.vector.NormalizeReward)
_DEEPEST = 3
_STEPS_OF_THE_PAST, _STEPS_COMPARED = 16, 2
_OBSERVATIONS, _REWARDS = 0, 1
# Such values also move a running maximum.
_FAR_OUT = 1e6


def of_observations(env: Any) -> list[str]:
    """Names the layers whose observations depend on those of earlier episodes."""
    found = [own for own in layers(env)[:-1] if _learns(own, _OBSERVATIONS)]
    return [type(own).__name__ for own in found] + declared(env)


def declared(env: Any) -> list[str]:
    """Names the normalisers of Gymnasium and Stable-Baselines3, also one that an adapter holds."""

    def within(holder: Any, depth: int) -> Iterator[str]:
        own = getattr(holder, "__dict__", {})
        if "obs_rms" in own and own.get("_update_running_mean", own.get("training", True)):
            yield type(holder).__name__
        for part in own.values() if depth else ():
            if hasattr(type(part), "step"):
                yield from within(part, depth - 1)

    return [name for layer in layers(env) for name in within(layer, _DEEPEST)]


def has_running_mean(layer: Any) -> bool:
    names = {path.rpartition(".")[2].partition(":")[0].strip("_") for path in snapshot(layer)}
    return "mean" in names and not names.isdisjoint(("count", "n"))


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


def _parts(holder: Any) -> dict[Any, Any]:
    own = holder if isinstance(holder, dict) else getattr(holder, "__dict__", {})
    is_module = type(holder) is type(np)
    return own if isinstance(own, dict) and not is_module else {}


def _learns(layer: Any, what: int) -> bool:
    """Both pasts end in the same episode, so remembering the latest step does not count."""
    is_gymnasiums = type(layer).__module__.startswith("gymnasium.")
    if is_gymnasiums and not type(layer).__name__.startswith("Transform"):
        return False
    # One that only counts or logs is left alone, since even a copy may write to its files.
    has_floats = any(own.dtype.kind == "f" for own in snapshot(layer).values())
    if not (has_floats or isinstance(layer, _TRANSFORMS)):
        return False

    def after(varied: int | None) -> list[bytes]:
        trial = _Trial(layer)
        trial.play(varied, _STEPS_OF_THE_PAST)
        trial.play()
        return trial.play()[what]

    try:
        # One that differs even after the same past draws random numbers.
        return after(what) != (usual := after(None)) and after(None) == usual
    except Exception:
        # It cannot be copied, or needs more of its environment than a stand-in has.
        is_of_rewards = isinstance(layer, gymnasium.RewardWrapper | vector.VectorRewardWrapper)
        is_known = isinstance(layer, _TRANSFORMS) and is_of_rewards == (what == _REWARDS)
        return is_known and has_running_mean(layer)


class _Trial:
    """Stands for the environment inside `wrapper`, which is a copy of a layer."""

    spec = None

    def __init__(self, layer: Any) -> None:
        inner = layer.env
        for name in (*_SPACES, "num_envs", "metadata"):
            setattr(self, name, copy.deepcopy(getattr(inner, name, None)))
        self.unwrapped, self.np_random = self, np.random.default_rng(0)
        self._shape = (inner.num_envs,) if isinstance(inner, vector.VectorEnv) else ()
        self._actions = copy.deepcopy(layer.action_space)
        self._observations = copy.deepcopy(inner.observation_space)
        self.wrapper = _copy_around(layer, self)

    def play(
        self, varied: int | None = None, steps: int = _STEPS_COMPARED
    ) -> tuple[list[bytes], list[bytes]]:
        """Returns an episode's observations and rewards. Episodes differ only in what is varied."""
        self._varied, self._left = varied, steps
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
        return self._observe(), {}

    def step(self, action: Any) -> tuple[Any, ...]:
        self._left -= 1
        reward = (-_FAR_OUT) ** (self._left % 2) if self._varied == _REWARDS else 0.5
        flags = np.full(self._shape, self._left <= 0)[()], np.full(self._shape, False)[()]
        return self._observe(), np.full(self._shape, reward)[()], *flags, {}

    def _observe(self) -> Any:
        if self._varied != _OBSERVATIONS:
            return copy.deepcopy(self._first)
        scale = _FAR_OUT if self._left % 2 else 1

        def scaled(leaf: Any) -> Any:
            return leaf * scale if np.asarray(leaf).dtype in ("float32", "float64") else leaf

        return jax.tree.map(scaled, self._observations.sample())


def _as_bytes(tree: Any) -> list[bytes]:
    return [np.asarray(leaf).tobytes() for leaf in jax.tree.leaves(tree)]


def _copy_around(layer: Any, stand_in: _Trial) -> Any:
    """Unlike `copy.deepcopy`, it also copies the variables that a lambda refers to."""
    shared: list[Any] = []

    class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
        def persistent_id(self, part: Any) -> int | None:
            is_inner = isinstance(part, gymnasium.Env | vector.VectorEnv) and part is not layer
            if not (is_inner or isinstance(part, type)):
                return None
            shared.append(stand_in if is_inner else part)
            return len(shared) - 1

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, index: int) -> Any:
            return shared[index]

    Pickler(memory := io.BytesIO()).dump(layer)
    return Unpickler(io.BytesIO(memory.getvalue())).load()
