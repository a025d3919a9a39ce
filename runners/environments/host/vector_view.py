"""Shows a vector as one environment, and looks inside its members."""

from collections.abc import Callable, Sequence
from typing import Any

import gymnasium
from gymnasium.spaces import Space
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv

from agents import spaces
from agents.errors import InputError
from replay_memory.records import Tree
from runners.environments.host import goals, masks, wrappers
from runners.environments.host.infos import info_of

# The attribute by which a member in another process answers `Vector.ask`.
ASK = "levodopa_ask"
# The attribute in which a vector of such members has the first one's spec.
SPEC = "levodopa_spec"


class Vector(gymnasium.Env[Any, Any]):
    """Shows a vector's first member, to inspect and to draw. `VectorEnvironments` steps it.

    Attributes:
        resets_singly: Whether one member can be reset while the others go on.
        seeds_singly: Whether such a reset takes a seed.
        is_opaque: Whether it has members that `ask` cannot reach.
        time_limit: The steps within which every member's episodes end, if that is known.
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
        if hasattr(core, SPEC):
            self.spec = getattr(core, SPEC)
        else:
            self.spec = core.call("spec")[0] if self._is_of_members else vector.spec
        self.max_episode_steps = getattr(core, "max_episode_steps", None) or getattr(
            self.spec, "max_episode_steps", None
        )
        is_remote = isinstance(core, AsyncVectorEnv)
        self.is_opaque = is_remote and not all(core.call("has_wrapper_attr", ASK))
        limits = self.ask(wrappers.known_limit) or [self.max_episode_steps]
        self.time_limit: int | None = None if None in limits else max(limits)
        askable = (goals.REWARD, goals.TERMINATED) if self._is_of_members else ()
        self._methods = [name for name in askable if all(core.call("has_wrapper_attr", name))]
        self._members_mask = self._is_of_members and any(
            core.call("has_wrapper_attr", masks.METHOD)
        )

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

    def ask(
        self, function: Callable[..., Any], arguments: Sequence[tuple[Any, ...]] = ()
    ) -> list[Any]:
        """Calls `function(member, *own_arguments)` for each member, if the vector has members."""
        each = arguments or [()] * self.num_envs
        if self.is_opaque or not self._is_of_members:
            return []
        if isinstance(self._core, AsyncVectorEnv):
            return list(self._core.call(ASK, function, each))
        return [function(env, *own) for env, own in zip(self._core.envs, each, strict=True)]

    def masks_of_method(self) -> Any:
        """Returns a mask or None for each member, or None if there is no such method."""
        return self.ask(masks.of_method) if self._members_mask else masks.of_method(self.vector)

    def action_masks(self) -> Any:
        found = self.masks_of_method()
        return None if found is None else next((own for own in found if own is not None), None)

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
