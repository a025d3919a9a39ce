"""Finds what in an environment will hurt learning: from its spaces, and from random play."""

import contextlib
import functools
import re
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

import gymnasium
import jax
import numpy as np
from gymnasium.spaces import Box, MultiBinary, Space
from gymnasium.utils import env_checker, passive_env_checker

from agents import spaces
from agents.agent import agents_that_fit
from agents.components.actions import ActionLayout
from agents.errors import InputError
from replay_memory.records import Tree
from runners.core.time_step import TimeStep
from runners.environments import cautions, factories
from runners.environments.compiled.adapter import CompiledEnvironment
from runners.environments.host import adapter, masks
from runners.environments.host.adapter import HostEnvironment
from runners.environments.host.vector import VectorEnvironments
from runners.environments.host.vector_view import Vector
from runners.environments.spec import EnvironmentSpec

_NATURE_CNN_PIXELS = 36
_STEPS, _OTHER_EPISODES = 200, 100
_MOST_STEPS = 5_000
_STEPS_OF_OTHER_EPISODES = 5

Played = list[tuple[TimeStep, int]]


class Findings(NamedTuple):
    warnings: list[str]
    agents: list[str]

    def __str__(self) -> str:
        found = [f"Warning: {warning}" for warning in self.warnings] or ["No problems found."]
        return "\n".join([*found, f"Agents that fit: {', '.join(self.agents) or 'none'}."])


class RandomPlayer:
    """Plays random legal actions, through the adapter that training uses."""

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


def check(factory: factories.Factory, max_steps: int | None = None) -> Findings:
    """Raises the `InputError` that training would, unless it is about a space.

    It holds one environment open at a time.
    """
    with _opened(factory) as env:
        try:
            spaces.check_supported(env.observation_space, "observation")
            spaces.check_supported(env.action_space, "action")
        except InputError as error:
            return Findings([error.message], [])
        spec = factories.read_spec(env)
        if misfit := _mask_misfit(spec):
            return Findings([misfit], [])
        player = RandomPlayer(env, spec)
        has_limit = bool(max_steps or spec.time_limit)
        # Without a known limit, play goes on until the environment shows one of its own.
        steps = player.play(_STEPS, until_truncated=not has_limit)
        found = [
            *(text[0].upper() + text[1:] for text in cautions.of_spec(factories.read_spec(env))),
            *_images(spec.observation_space),
            *_actions(spec.action_space),
            *_play(steps, player, spec, has_limit),
        ]
        # Episodes of other seeds give the environment a past.
        for seed in range(1, _OTHER_EPISODES + 1):
            player.play(_STEPS_OF_OTHER_EPISODES, seed=seed)
        again = player.play(min(len(steps), _STEPS))
        if (inspected := factories.inspect(env)).refusals:
            raise InputError(inspected.refusals[0])
        is_checkable = isinstance(env, gymnasium.Env) and not (
            player.got_stuck or isinstance(env, Vector)
        )
        of_gymnasium = list(_gymnasium_findings(env, player)) if is_checkable else []
    if not _agree(steps, again, with_rewards=not inspected.reward_scalers):
        found.append(_why_not_repeated(factory, steps))
    return Findings(list(dict.fromkeys(found + of_gymnasium)), agents_that_fit(spec.action_space))


@contextlib.contextmanager
def _opened(factory: factories.Factory) -> Iterator[Any]:
    env = factories.build(factory)
    try:
        yield env
    finally:
        adapter.close(env)


def _agree(first: Played, second: Played, with_rewards: bool) -> bool:
    """Statistics that scale the rewards make those differ, and resume exactly all the same."""
    if not with_rewards:
        first, second = ([(s._replace(reward=0), n) for s, n in own] for own in (first, second))
    pairs = zip(jax.tree.leaves(first), jax.tree.leaves(second), strict=False)
    return all(np.array_equal(one, other, equal_nan=True) for one, other in pairs)


def _why_not_repeated(factory: factories.Factory, steps: Played) -> str:
    """A new instance has the same past as the first had, so only randomness can set it apart."""
    with _opened(factory) as env:
        again = RandomPlayer(env, factories.read_spec(env)).play(min(len(steps), _STEPS))
    if _agree(steps, again, with_rewards=True):
        return (
            "Earlier episodes matter: the same seed and actions gave the same episode in a new "
            "instance, but another in one that had been used. So a resumed run differs from an "
            "undisturbed one. Let reset clear all state, such as a physics world or a counter, or "
            "give the environment snapshot() and restore() methods."
        )
    return (
        "The seed is ignored: the same seed and actions gave two different episodes, so a run "
        "cannot be repeated or resumed exactly. Call super().reset(seed=seed), and draw from "
        "self.np_random."
    )


def _mask_misfit(spec: EnvironmentSpec) -> str | None:
    if not spaces.has_mask(spec.observation_space):
        return None
    mask = spec.observation_space[spaces.MASK]  # type: ignore[index]
    wanted = ActionLayout(spec.action_space).num_logits
    if mask.shape is not None and np.prod(mask.shape) == wanted:
        return None
    return f"The action_mask is {mask}, but {spec.action_space} needs {wanted} flags."


def _images(space: Space[Any]) -> Iterator[str]:
    for name, leaf in spaces.named_leaves("observation", space).items():
        side = spaces.image_size(leaf)
        if side and leaf.dtype.kind == "f" and not cautions.is_unscaled_picture(leaf):
            yield (
                f"The {name} is a float image, which reaches the network unscaled and takes four "
                "times the memory in replay. Return uint8 in 0..255."
            )
        if side and side < _NATURE_CNN_PIXELS:
            yield (
                f"The {name} is a tiny image, {leaf.shape}. Below {_NATURE_CNN_PIXELS} pixels a "
                "side it gets SmallCNN, since NatureCNN does not fit. That suits a grid; render a "
                "picture larger."
            )


def _actions(space: Space[Any]) -> Iterator[str]:
    for name, leaf in spaces.named_leaves("action", space).items():
        is_bounded = isinstance(leaf, Box) and spaces.has_bounds(leaf).all()
        if is_bounded and not np.allclose(leaf.low, -leaf.high.astype(float)):
            yield (
                f"The {name} {leaf} is lopsided: an untrained agent acts around the middle of the "
                "bounds, not around 0. If 0 means doing nothing, make them symmetric."
            )


def _play(
    steps: Played, player: RandomPlayer, spec: EnvironmentSpec, has_limit: bool
) -> Iterator[str]:
    leaves = spaces.named_leaves("observation", spec.observation_space)
    for timestep, _ in steps:
        if not np.isfinite(timestep.reward):
            yield "The reward is sometimes NaN or infinite, which stops a run."
        for frame in (timestep.next_observation, timestep.observation):
            for (name, leaf), value in zip(leaves.items(), jax.tree.leaves(frame), strict=True):
                if not np.isfinite(value).all():
                    yield f"The {name} is sometimes NaN or infinite, which stops a run."
                elif not _contains(leaf, value):
                    harm = "" if isinstance(leaf, Box | MultiBinary) else ", which stops a run"
                    yield f"The {name} leaves its space, {leaf}{harm}. Widen the space or clip it."
    if player.got_stuck:
        yield "The action_mask is sometimes all false while the episode goes on, which stops a run."
    lengths = [length for _, length in steps if length]
    has_own_limit = any(step.truncated for step, _ in steps) or (
        len(lengths) > 1 and len(set(lengths)) == 1
    )
    if not (has_limit or has_own_limit or player.got_stuck):
        yield (
            f"There is no time limit: random play ended {len(lengths)} episodes in "
            f"{len(steps):,} steps, and nothing cuts off a policy that never ends one. Register "
            "the environment with max_episode_steps, or bind Runner.max_steps_per_episode."
        )


def _contains(leaf: Any, value: Any) -> bool:
    if isinstance(leaf, Box):
        # Rounding to float32 may carry a value just past a float64 bound.
        slack = 1e-6 * np.abs(value)
        return bool(((leaf.low <= value + slack) & (value - slack <= leaf.high)).all())
    return bool(leaf.contains(value.astype(leaf.dtype)))


def _gymnasium_findings(env: Any, player: RandomPlayer) -> Iterator[str]:
    """Runs the parts of Gymnasium's checker one by one, because each stops at its first finding.

    Those left out warn of harmless bounds, play illegal actions, or open a second instance.
    """
    for part in (
        lambda: env_checker.check_reset_return_type(env.unwrapped),
        lambda: env_checker.check_reset_seed_determinism(env.unwrapped),
        lambda: env_checker.check_reset_options(env.unwrapped),
        lambda: passive_env_checker.env_step_passive_checker(env, player.first_action()),
    ):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            try:
                part()
            except (AssertionError, TypeError, ValueError, gymnasium.error.Error) as error:
                warnings.warn(str(error), stacklevel=1)
        for warning in caught:
            yield "Gymnasium's checker: " + re.sub(r"\x1b\[\d+m|WARN: ", "", str(warning.message))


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
