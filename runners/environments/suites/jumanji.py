"""Jumanji (Bonnet et al. 2024)."""

import copy
import math
import os
import warnings
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Space

from agents import spaces
from agents.errors import InputError, notice
from replay_memory.records import Tree
from runners.environments.compiled.adapter import NO_TIME_LIMIT
from runners.environments.compiled.protocol import JaxEnvironment, StepResult
from runners.environments.suites.arguments import check_name, check_options, parameters_of
from runners.support import extras

_STEP_COUNT = "step_count"
# An integer with more values than this is read as a quantity, and any other as a code.
_MOST_CODES = 64


class Jumanji(JaxEnvironment):
    """Most tasks report their time limit as a termination, so they run here without one."""

    reset_pool_period = 8

    def __init__(self, name: str, **options: Any) -> None:
        self.name, env = name, _make(name, options)
        if env.reward_spec.shape:
            raise InputError(
                f"Jumanji's {name} rewards each of several agents, and only tasks with one reward "
                "are supported. For such a game, bind create_pettingzoo_environment."
                "environment_name."
            )
        self.max_episode_steps = self._own_limit = getattr(env, "time_limit", None)
        self.env = copy.copy(env)
        self.env.time_limit = NO_TIME_LIMIT
        parts: Any = _observation_space(env.observation_spec)
        if _STEP_COUNT in parts.spaces:
            parts[_STEP_COUNT] = Box(0.0, np.inf, ())
        self._action_spec, self._joint_shape = env.action_spec, ()
        counts = np.ravel(getattr(env.action_spec, "num_values", ()))
        if spaces.has_mask(parts):
            mask_shape = parts[spaces.MASK].shape
            parts[spaces.MASK] = MultiBinary(math.prod(mask_shape))
            if len(counts) > 1 and mask_shape == tuple(counts):
                # A flag for each combination of the branches makes each combination one action.
                self._joint_shape, counts = mask_shape, np.array([math.prod(mask_shape)])
            else:
                counts = np.full(math.prod(mask_shape[:-1]), mask_shape[-1])
        self.observation_space = parts
        self.action_space = Discrete(counts[0]) if len(counts) == 1 else MultiDiscrete(counts)

    def reset(self, key: jax.Array) -> tuple[Tree, Any]:
        state, timestep = self.env.reset(key)
        return self._observe(timestep), state

    def step(self, key: jax.Array, state: Any, action: Tree) -> StepResult:
        if self._joint_shape:
            action = jnp.stack(jnp.unravel_index(action, self._joint_shape))
        state, timestep = self.env.step(state, jnp.asarray(action, self._action_spec.dtype))
        terminated = timestep.last() & (timestep.discount == 0)
        truncated = timestep.last() & ~terminated
        info = timestep.extras or {}
        return self._observe(timestep), state, timestep.reward, terminated, truncated, info

    def render(self, state: Any) -> Any:
        """Each task draws on Matplotlib's current figure, and tries to show it."""
        from matplotlib import pyplot

        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", message=".*non-interactive")
            self.env.render(state)
        return (pyplot.gcf(),)

    def _observe(self, timestep: Any) -> Tree:
        observation = _as_dicts(self.observation_space, timestep.observation)
        if _STEP_COUNT in observation:
            observation[_STEP_COUNT] /= self._own_limit or _MOST_CODES
        if self.name.startswith("TSP"):
            # Before the first move it is -1, which its spec lacks. The trajectory shows that too.
            observation["position"] = jnp.maximum(observation["position"], 0)
        if spaces.MASK in observation:
            # A trapped snake has no legal move, and the task waits for it to lose by making one.
            legal = observation[spaces.MASK].reshape(math.prod(self.action_space.shape or ()), -1)
            observation[spaces.MASK] = (legal | ~legal.any(-1, keepdims=True)).ravel()
        return observation


def _make(name: str, options: dict[str, Any]) -> Any:
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    registration = extras.require("jumanji.registration", "jumanji", "Jumanji")
    check_name("Jumanji", name, registration.registered_environments())
    cls = registration.load(registration._REGISTRY[name].entry_point)
    check_options(name, options, parameters_of(cls))
    if name.startswith("Sokoban") and "generator" not in options:
        notice(f"{name} downloads its levels from huggingface.co, unless they are cached.")
    return registration.make(name, **options)


def _observation_space(spec: Any) -> Space[Any]:
    if not hasattr(spec, "dtype"):
        return Dict({name: _observation_space(part) for name, part in spec._specs.items()})
    if spec.dtype == bool:
        return MultiBinary(spec.shape) if spec.shape else Discrete(2)
    low, high = (
        np.broadcast_to(np.asarray(getattr(spec, name, default), np.float32), spec.shape)
        for name, default in (("minimum", -np.inf), ("maximum", np.inf))
    )
    if not jnp.issubdtype(spec.dtype, jnp.integer) or (high - low).max() >= _MOST_CODES:
        return Box(low, high, spec.shape)
    if not spec.shape:
        return Discrete(int(high - low) + 1, start=int(low))
    if (low == 0).all() and (high == 1).all():
        return MultiBinary(spec.shape)
    return MultiDiscrete(high - low + 1, np.int32, start=low.astype(np.int32))


def _as_dicts(space: Any, value: Any) -> Tree:
    if not isinstance(space, Dict):
        return value
    return {name: _as_dicts(part, getattr(value, name)) for name, part in space.items()}
