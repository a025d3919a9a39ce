"""Craftax (Matthews et al. 2024)."""

import dataclasses
import functools
import importlib
from collections.abc import Callable
from typing import Any

import jax

from replay_memory.records import Tree
from runners.environments.compiled.adapter import NO_TIME_LIMIT
from runners.environments.compiled.protocol import JaxEnvironment, StepResult, as_gymnasium
from runners.environments.suites.arguments import check_name, check_options
from runners.support import extras

_NAMES = [
    f"Craftax-{game}{view}-v1" for game in ("", "Classic-") for view in ("Symbolic", "Pixels")
]
_PIXELS_OF_A_BLOCK = 16


class Craftax(JaxEnvironment):
    """The game runs with no time limit of its own, so its one `done` flag is a termination."""

    # Making a world costs about twenty steps.
    reset_pool_period = 128

    def __init__(self, name: str, **options: Any) -> None:
        suite = extras.require("craftax.craftax_env", "craftax", "Craftax")
        check_name("Craftax", name, _NAMES)
        self.name, self.env = name, suite.make_craftax_env_from_name(name, auto_reset=False)
        defaults = self.env.default_params
        check_options(name, options, [field.name for field in dataclasses.fields(defaults)])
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
        observation, state = self.env.reset(key, self.params)
        return observation, state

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
