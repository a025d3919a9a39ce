"""The suites of games on a grid: Pgx, Craftax and XLand-MiniGrid."""

import functools
import importlib
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete

from agents.errors import InputError
from agents.spaces import MASK
from replay_memory.records import Tree
from runners.environments.compiled.adapter import NO_TIME_LIMIT
from runners.environments.compiled.protocol import JaxEnvironment, StepResult, as_gymnasium
from runners.environments.suites.arguments import (
    check_name,
    check_options,
    fields_of,
    parameters_of,
)
from runners.environments.suites.games import PgxGame
from runners.support import extras

_CRAFTAX_NAMES = [
    f"Craftax-{game}{view}-v1" for game in ("", "Classic-") for view in ("Symbolic", "Pixels")
]
_PIXELS_OF_A_BLOCK = 16


class Pgx(JaxEnvironment):
    """Pgx's games for one player (Koyamada et al. 2023): MinAtar and 2048."""

    def __init__(self, name: str, env: Any) -> None:
        self.name, self.env = name, env
        first = jax.eval_shape(self.env.init, jax.random.key(0))
        (num_actions,), shape = first.legal_action_mask.shape, first.observation.shape
        self.action_space = Discrete(num_actions)
        # In MinAtar every action is always legal.
        self._has_mask = not name.startswith("minatar")
        if self._has_mask:
            parts: Any = {"observation": MultiBinary(shape), MASK: MultiBinary(num_actions)}
            self.observation_space = Dict(parts)
        else:
            self.observation_space = Box(0, 1, shape, np.uint8)

    def reset(self, key: jax.Array) -> tuple[Tree, Any]:
        state = self.env.init(key)
        return self._observe(state), state

    def step(self, key: jax.Array, state: Any, action: Tree) -> StepResult:
        state = self.env.step(state, action, key)
        return self._observe(state), state, state.rewards[0], state.terminated, state.truncated, {}

    def _observe(self, state: Any) -> Tree:
        if self._has_mask:
            return {"observation": state.observation, MASK: state.legal_action_mask}
        return state.observation


def make_pgx(name: str, **options: Any) -> Pgx | PgxGame:
    pgx = extras.require("pgx", "pgx", "Pgx")
    check_name("Pgx", name, pgx.available_envs())
    env = pgx.make(name)
    of_game = ["with_seat"] if env.num_players > 1 else []
    check_options(name, options, [*parameters_of(type(env)), *of_game])
    ours = {key: options.pop(key) for key in of_game if key in options}
    if name.startswith("go_"):
        options = {"size": int(name.rpartition("x")[2]), **options}
    env = type(env)(**options)
    return PgxGame(name, env, **ours) if of_game else Pgx(name, env)


class Craftax(JaxEnvironment):
    """Matthews et al. 2024. It runs with no time limit, so its one `done` is a termination."""

    # Making a world costs about twenty steps.
    reset_pool_period = 128

    def __init__(self, name: str, **options: Any) -> None:
        suite = extras.require("craftax.craftax_env", "craftax", "Craftax")
        check_name("Craftax", name, _CRAFTAX_NAMES)
        self.name, self.env = name, suite.make_craftax_env_from_name(name, auto_reset=False)
        defaults = self.env.default_params
        check_options(name, options, fields_of(defaults))
        params = defaults.replace(**options)
        self.max_episode_steps = params.max_timesteps
        self.params = params.replace(max_timesteps=NO_TIME_LIMIT)
        self.observation_space = as_gymnasium(self.env.observation_space(params))
        self.action_space = as_gymnasium(self.env.action_space(params))
        self._package = "craftax.craftax_classic" if "Classic" in name else "craftax.craftax"
        common = importlib.import_module(f"{self._package}.envs.common")
        self._scores = (
            common.compute_score if "Classic" in name else common.log_achievements_to_info
        )

    def reset(self, key: jax.Array) -> tuple[Tree, Any]:
        return self.env.reset(key, self.params)

    def step(self, key: jax.Array, state: Any, action: Tree) -> StepResult:
        observation, state, reward, done, _ = self.env.step(key, state, action, self.params)
        # The game's own info has achievements only when it is done, so not at a time limit.
        return observation, state, reward, done, False, self._scores(state, True)

    def render(self, state: Any) -> Any:
        return self._renderer(state)

    @functools.cached_property
    def _renderer(self) -> Callable[[Any], jax.Array]:
        renderer = importlib.import_module(f"{self._package}.renderer")
        return jax.jit(renderer.make_craftax_pixel_renderer(_PIXELS_OF_A_BLOCK))


class XMiniGrid(JaxEnvironment):
    """Nikulin et al. 2023. A cell is a tile's code and a colour's. Networks get them one-hot."""

    reset_pool_period = 8

    def __init__(self, name: str, **options: Any) -> None:
        suite = extras.require("xminigrid", "xminigrid", "XLand-MiniGrid")
        check_name("XLand-MiniGrid", name, suite.registered_environments())
        self.name, (self.env, params) = name, suite.make(name)
        check_options(name, options, fields_of(params))
        if name.startswith("XLand") and "ruleset" not in options:
            raise InputError(f"{name} has no goal, and so no reward. Give it a `ruleset`.")
        self._params = params.replace(**options)
        self.max_episode_steps = self._params.max_steps
        codes = suite.core.constants.NUM_TILES, suite.core.constants.NUM_COLORS
        counts = np.broadcast_to(codes, self.env.observation_shape(self._params))
        self.observation_space = MultiDiscrete(counts, np.uint8)
        self.action_space = Discrete(self.env.num_actions(self._params))

    @property
    def params(self) -> Any:
        """The reward for reaching the goal depends on the time limit."""
        return self._params.replace(max_steps=self.max_episode_steps or NO_TIME_LIMIT)

    def reset(self, key: jax.Array) -> tuple[Tree, Any]:
        timestep = self.env.reset(self.params, key)
        return timestep.observation, timestep

    def step(self, key: jax.Array, state: Any, action: Tree) -> StepResult:
        new = self.env.step(self.params, state, action)
        terminated = new.discount == 0
        return new.observation, new, new.reward, terminated, new.last() & ~terminated, {}

    def render(self, state: Any) -> Any:
        return self.env.render(self.params, state)
