"""Pgx's games for one player (Koyamada et al. 2023): MinAtar and 2048."""

from typing import Any

import jax
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary

from agents.errors import InputError
from agents.spaces import MASK
from replay_memory.records import Tree
from runners.environments.compiled.protocol import JaxEnvironment, StepResult
from runners.environments.suites.arguments import check_name, check_options, parameters_of
from runners.support import extras


class Pgx(JaxEnvironment):
    def __init__(self, name: str, **options: Any) -> None:
        pgx = extras.require("pgx", "pgx", "Pgx")
        check_name("Pgx", name, pgx.available_envs())
        env = pgx.make(name)
        if env.num_players > 1:
            raise InputError(
                f"Pgx's {name} is a game of {env.num_players} players, and only its games for one "
                "are supported: 2048 and MinAtar. For a board game, bind "
                "create_pettingzoo_environment.environment_name."
            )
        check_options(name, options, parameters_of(type(env)))
        self.name, self.env = name, type(env)(**options)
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
