"""Reads a Gymnasium vector environment, and shows its first member as an ordinary environment."""

from collections.abc import Mapping
from typing import Any

import gymnasium
import numpy as np
from gymnasium.spaces import Space
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv
from numpy.typing import NDArray

from agents import spaces
from agents.errors import InputError
from replay_memory.records import Tree
from runners.environments.host import goals, masks

Info = Mapping[str, Any]
_FORWARDED = (masks.METHOD, goals.REWARD, goals.TERMINATED)


class Vector(gymnasium.Env[Any, Any]):
    """As an environment it serves to inspect the spaces and to draw. `VectorEnvironments` steps it.

    Attributes:
        resets_singly: Whether one member can be reset while the others go on.
        seeds_singly: Whether such a reset takes a seed.
    """

    def __init__(self, vector: VectorEnv[Any, Any, Any]) -> None:
        for name in ("num_envs", "single_observation_space", "single_action_space"):
            if getattr(vector, name, None) is None:
                raise InputError(f"The vector environment {type(vector).__name__} needs `{name}`.")
        self.vector, core = vector, vector.unwrapped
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
        self.spec = self._of_members("spec")[0] if self._is_of_members else vector.spec
        self.max_episode_steps = getattr(core, "max_episode_steps", None) or getattr(
            self.spec, "max_episode_steps", None
        )
        self._methods = [name for name in _FORWARDED if self._is_of_members and self._has(name)]

    @property
    def num_envs(self) -> int:
        return self.vector.num_envs

    def fit(self, wanted: int) -> int:
        """Takes this size if it has none of its own, and returns the size that it has."""
        core: Any = self.vector.unwrapped
        if getattr(core, "is_resizable", False):
            core.resize(wanted)
        return self.num_envs

    def __getattr__(self, name: str) -> Any:
        if name not in vars(self).get("_methods", ()):
            raise AttributeError(name)
        return lambda *arguments: self._of_members(name, *arguments)[0]

    def masks_of_method(self) -> Any:
        return self._of_members(masks.METHOD) if masks.METHOD in self._methods else None

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        observations, info = self.vector.reset(seed=seed)
        return row(self.observation_space, observations, 0), info_of(info, 0)

    def render(self) -> Any:
        frames: Any = self.vector.render()
        return frames[0]

    def close(self) -> None:
        self.vector.close()

    def _has(self, name: str) -> bool:
        return all(self._of_members("has_wrapper_attr", name))

    def _of_members(self, name: str, *arguments: Any) -> Any:
        core: Any = self.vector.unwrapped
        return core.call(name, *arguments)


def row(space: Space[Any], batch: Tree, env: int) -> Tree:
    return spaces.map_leaves(lambda _, rows: rows[env], space, batch)


def info_of(info: Info, env: int) -> dict[str, Any]:
    """A vector's `info` has an array for each key, and under `_key` the members that gave it."""
    own = {}
    for name, value in info.items():
        given: NDArray[np.bool_] | None = info.get(f"_{name}")
        if str(name).startswith("_") or (given is not None and not given[env]):
            continue
        if isinstance(value, Mapping):
            own[name] = info_of(value, env)
        else:
            own[name] = value[env] if isinstance(value, list) or np.ndim(value) else value
    return own
