"""Plays one environment with random legal actions, through the adapter that training uses."""

import functools
from typing import Any

import jax
import numpy as np

from agents import spaces
from agents.components.actions import ActionLayout
from replay_memory.records import Tree
from runners.core.time_step import TimeStep
from runners.environments.compiled.adapter import JaxEnvironment
from runners.environments.host.adapter import HostEnvironment
from runners.environments.spec import EnvironmentSpec

_MOST_STEPS = 5_000
_STEPS_OF_OTHER_EPISODES = 5

Played = list[tuple[TimeStep, int]]


class Trial:
    def __init__(self, env: Any, spec: EnvironmentSpec) -> None:
        self._env = _OnHost(env) if isinstance(env, JaxEnvironment) else HostEnvironment(env, None)
        self._spec, self._branches = spec, ActionLayout(spec.action_space).branches
        self.got_stuck = False

    def play(self, steps: int, until_truncated: bool = False, seed: int = 0) -> Played:
        """Returns each step, with the length of the episode that it ended or 0.

        Play stops early where no action is legal.
        """
        played: Played = []
        observation = self._start(seed)
        while len(played) < (_MOST_STEPS if until_truncated else steps):
            if (action := self._action(observation)) is None:
                break
            timestep, episode = self._env.step(action)
            played.append((timestep, int(episode.length) if episode else 0))
            observation = timestep.observation
            until_truncated = until_truncated and not timestep.truncated
        return played

    def play_other_episodes(self, count: int) -> None:
        """Gives the environment a past, by starting episodes of other seeds."""
        for seed in range(1, count + 1):
            self.play(_STEPS_OF_OTHER_EPISODES, seed=seed)

    def first_action(self) -> Any:
        """Resets the environment, and returns an action that it allows."""
        return self._action(self._start(0))

    def _start(self, seed: int) -> Tree:
        self._spec.action_space.seed(seed)
        return self._env.start([seed])

    def _action(self, observation: Tree) -> Any:
        space = self._spec.action_space
        if not spaces.has_mask(self._spec.observation_space):
            return space.sample()
        legal = np.split(np.ravel(observation[spaces.MASK]), np.cumsum(self._branches)[:-1])
        if not all(map(np.any, legal)):
            self.got_stuck = True
            return None
        choices = (space.np_random.choice(np.flatnonzero(branch)) for branch in legal)

        def draw(leaf: Any) -> Any:
            if not (count := len(ActionLayout(leaf).branches)):
                return leaf.sample()
            chosen = np.reshape([next(choices) for _ in range(count)], leaf.shape)
            return chosen + getattr(leaf, "start", 0)

        return spaces.as_sample(space, spaces.map_leaves(draw, space))


class _OnHost:
    """Steps a JAX environment as a `HostEnvironment` is stepped."""

    def __init__(self, env: JaxEnvironment) -> None:
        self._reset = jax.jit(env.reset)
        self._step = jax.jit(functools.partial(env.step, max_steps=None))

    def start(self, seed: list[int]) -> Tree:
        self._key, key = jax.random.split(jax.random.key(*seed))
        self._state, observation = self._reset(key)
        return jax.device_get(observation)

    def step(self, action: Tree) -> tuple[TimeStep, Any]:
        self._key, key = jax.random.split(self._key)
        self._state, *results = self._step(key, self._state, action)
        timestep, ending = jax.device_get(results)
        return timestep, ending if ending.ended else None
