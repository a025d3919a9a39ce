"""Plays one environment with random legal actions, through the adapter that training uses."""

import functools
from typing import Any

import jax

from replay_memory.records import Tree
from runners.core.time_step import TimeStep
from runners.environments.compiled.adapter import CompiledEnvironment
from runners.environments.host import masks
from runners.environments.host.adapter import HostEnvironment
from runners.environments.host.vector import Vector, VectorEnvironments
from runners.environments.spec import EnvironmentSpec

_MOST_STEPS = 5_000
_STEPS_OF_OTHER_EPISODES = 5

Played = list[tuple[TimeStep, int]]


class Trial:
    def __init__(self, env: Any, spec: EnvironmentSpec) -> None:
        self._env: _OnHost | _FirstMember | HostEnvironment
        if isinstance(env, CompiledEnvironment):
            self._env = _OnHost(env)
        else:
            self._env = _FirstMember(env) if isinstance(env, Vector) else HostEnvironment(env, None)
        self._spec = spec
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
        action = masks.random_action(*self._spec[:2], observation)
        self.got_stuck |= action is None
        return action


class _FirstMember:
    """Steps a vector's first member as a `HostEnvironment` is stepped. The rest play at random."""

    def __init__(self, env: Vector) -> None:
        self._members = VectorEnvironments(env, None)

    def start(self, seed: list[int]) -> Tree:
        return _first(self._members.start(seed))

    def step(self, action: Tree) -> tuple[TimeStep, Any]:
        members = self._members
        actions = members.legal_actions()
        for rows, own in zip(jax.tree.leaves(actions), jax.tree.leaves(action), strict=True):
            rows[0] = own
        timestep, episodes = members.step(actions)
        if members.took_step is not None and not members.took_step[0]:
            timestep = timestep._replace(truncated=timestep.terminated)
        return _first(timestep), next((own for own in episodes if own.env == 0), None)


def _first(batch: Tree) -> Tree:
    return jax.tree.map(lambda rows: rows[0], batch)


class _OnHost:
    """Steps a JAX environment as a `HostEnvironment` is stepped."""

    def __init__(self, env: CompiledEnvironment) -> None:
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
