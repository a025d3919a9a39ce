"""Looks through the wrappers around a Gymnasium environment, and has one for its `reset`."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import gymnasium
from gymnasium.spaces import Box
from gymnasium.vector import VectorWrapper
from gymnasium.wrappers import OrderEnforcing, PassiveEnvChecker, TimeLimit

from agents import spaces
from agents.errors import InputError


class ResetWith(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Gives each `reset` these `options`, and a seed in `range(*seed_range)`."""

    def __init__(
        self,
        env: gymnasium.Env[Any, Any],
        options: Mapping[str, Any] | None = None,
        seed_range: Sequence[int] | None = None,
    ) -> None:
        if not isinstance(options, Mapping | None):
            raise InputError(f"reset_options must be a dict, as in {{'low': 0}}, not {options!r}.")
        if seed_range is not None and not (len(seed_range) == 2 and seed_range[0] < seed_range[1]):
            raise InputError(
                "seed_range must be (low, high) with low below high, as in (0, 200) for 200 "
                f"levels, not {seed_range!r}."
            )
        super().__init__(env)
        self._options, self._seed_range = options, seed_range

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        if seed is not None and self._seed_range is not None:
            low, high = self._seed_range
            seed = low + seed % (high - low)
        if self._options is not None:
            # An environment may take entries out.
            options = {**copy.deepcopy(dict(self._options)), **(options or {})}
        return self.env.reset(seed=seed, options=options)


ADDED_BY_MAKE = (OrderEnforcing, PassiveEnvChecker, TimeLimit, ResetWith)
_SIMULATORS = tuple(
    f"gymnasium.envs.{name}." for name in ("classic_control", "toy_text", "box2d", "mujoco")
)
_WRAPPERS = (gymnasium.Wrapper, VectorWrapper)


def layers(env: Any) -> list[Any]:
    """Returns the wrappers from the outside in, and then the environment itself."""
    return [env, *layers(env.env)] if isinstance(env, _WRAPPERS) else [env]


def is_gymnasiums(env: Any) -> bool:
    """Returns whether it is one of Gymnasium's own simulators, unchanged and drawing nothing."""
    *outer, core = layers(env)
    step = getattr(core.step, "__func__", None)
    is_known = all(getattr(own, "__module__", "").startswith(_SIMULATORS) for own in (core, step))
    is_plain = all(type(own) in ADDED_BY_MAKE and "step" not in vars(own) for own in outer)
    return is_known and is_plain and core.render_mode is None


def attribute(env: Any, name: str) -> Any:
    return next((getattr(layer, name) for layer in layers(env) if hasattr(layer, name)), None)


def time_limit(env: Any) -> int | None:
    limits = (getattr(layer, "_max_episode_steps", None) for layer in layers(env))
    return min(filter(None, limits), default=None)


def known_limit(env: Any) -> int | None:
    return time_limit(env) or attribute(env, "max_episode_steps")


def action_space_of(env: Any) -> Any:
    return env.action_space


def with_snapshot(env: Any) -> Any:
    """Returns the layer that can save itself, unless a wrapper around it may have state too."""
    for layer in layers(env):
        if hasattr(layer, "snapshot") and hasattr(layer, "restore"):
            return layer
        if not isinstance(layer, ADDED_BY_MAKE):
            break
    return None


def hiding_bounds(env: Any) -> str | None:
    """Names the wrapper, such as ClipAction, that shows bounded actions as unbounded."""

    def is_bounded(layer: Any) -> bool:
        space = getattr(layer, "action_space", None)
        return isinstance(space, Box) and bool(spaces.has_bounds(space).all())

    if is_bounded(env) or not isinstance(env.action_space, Box):
        return None
    return next((type(own).__name__ for own in layers(env)[:-1] if is_bounded(own.env)), None)


def renew_physics(core: Any) -> None:
    """Gives BipedalWalker or CarRacing a new Box2D world, as LunarLander's own reset does.

    A world orders its contacts by the bodies that it has held, so earlier episodes would matter.
    """
    # A subclass with a constructor of its own may have added bodies, which would be lost.
    if type(core).__init__.__qualname__ in ("BipedalWalker.__init__", "CarRacing.__init__"):
        core._destroy()
        core.world = type(core.world)(gravity=tuple(core.world.gravity))
