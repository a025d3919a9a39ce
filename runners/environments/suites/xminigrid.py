"""XLand-MiniGrid (Nikulin et al. 2023)."""

import dataclasses
from typing import Any

import jax
import numpy as np
from gymnasium.spaces import Discrete, MultiDiscrete

from agents.errors import notice
from replay_memory.records import Tree
from runners.environments.compiled.adapter import NO_TIME_LIMIT
from runners.environments.compiled.protocol import JaxEnvironment, StepResult
from runners.environments.suites.arguments import check_name, check_options
from runners.support import extras


class XMiniGrid(JaxEnvironment):
    """A cell is a tile's code and a colour's. As choices, they reach the network one-hot."""

    reset_pool_period = 8

    def __init__(self, name: str, **options: Any) -> None:
        suite = extras.require("xminigrid", "xminigrid", "XLand-MiniGrid")
        check_name("XLand-MiniGrid", name, suite.registered_environments())
        self.name, (self.env, params) = name, suite.make(name)
        check_options(name, options, [field.name for field in dataclasses.fields(params)])
        if name.startswith("XLand") and "ruleset" not in options:
            notice(f"{name} has no goal, and so no reward, until it is given a `ruleset`.")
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
