"""Finds what in an environment will hurt learning: from its spaces, and from random play."""

import contextlib
import re
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

import gymnasium
import jax
import numpy as np
from gymnasium.spaces import Box, Space
from gymnasium.utils import env_checker, passive_env_checker

from agents import spaces
from agents.agent import agents_that_fit
from agents.components.actions import ActionLayout
from agents.errors import InputError
from runners.environments import factories
from runners.environments.checker import cautions
from runners.environments.checker.trials import Played, Trial
from runners.environments.host import adapter, conventions
from runners.environments.host.vector import Vector
from runners.environments.spec import EnvironmentSpec

_NATURE_CNN_PIXELS = 36
_STEPS, _OTHER_EPISODES = 200, 100


class Report(NamedTuple):
    warnings: list[str]
    agents: list[str]

    def __str__(self) -> str:
        found = [f"Warning: {warning}" for warning in self.warnings] or ["No problems found."]
        return "\n".join([*found, f"Agents that fit: {', '.join(self.agents) or 'none'}."])


def check(factory: factories.Factory, max_steps: int | None = None) -> Report:
    """Raises the `InputError` that training would, unless it is about a space.

    It holds one environment open at a time.
    """
    with _opened(factory) as env:
        try:
            spaces.check_supported(env.observation_space, "observation")
            spaces.check_supported(env.action_space, "action")
        except InputError as error:
            return Report([error.message], [])
        spec = factories.read_spec(env)
        if misfit := _mask_misfit(spec):
            return Report([misfit], [])
        trial = Trial(env, spec)
        has_limit = bool(max_steps or spec.time_limit)
        # Without a known limit, play goes on until the environment shows one of its own.
        steps = trial.play(_STEPS, until_truncated=not has_limit)
        found = [
            *(text[0].upper() + text[1:] for text in cautions.of_spec(factories.read_spec(env))),
            *_images(spec.observation_space),
            *_actions(spec.action_space),
            *_play(steps, trial, spec, has_limit),
        ]
        trial.play_other_episodes(_OTHER_EPISODES)
        repeats = _agree(steps, trial.play(min(len(steps), _STEPS)))
        is_checkable = isinstance(env, gymnasium.Env) and not (
            trial.got_stuck or isinstance(env, Vector)
        )
        of_gymnasium = list(_gymnasium_findings(env, trial)) if is_checkable else []
    if not (repeats or spec.wrappers_with_statistics):
        found.append(_why_not_repeated(factory, steps))
    return Report(list(dict.fromkeys(found + of_gymnasium)), agents_that_fit(spec.action_space))


@contextlib.contextmanager
def _opened(factory: factories.Factory) -> Iterator[Any]:
    env = factories.adapt(conventions.build(factory))
    try:
        yield env
    finally:
        adapter.close(env)


def _agree(first: Played, second: Played) -> bool:
    pairs = zip(jax.tree.leaves(first), jax.tree.leaves(second), strict=False)
    return all(np.array_equal(one, other, equal_nan=True) for one, other in pairs)


def _why_not_repeated(factory: factories.Factory, steps: Played) -> str:
    """A new instance has the same past as the first had, so only randomness can set it apart."""
    with _opened(factory) as env:
        again = Trial(env, factories.read_spec(env)).play(min(len(steps), _STEPS))
    if _agree(steps, again):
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


def _play(steps: Played, trial: Trial, spec: EnvironmentSpec, has_limit: bool) -> Iterator[str]:
    leaves = spaces.named_leaves("observation", spec.observation_space)
    for timestep, _ in steps:
        if not np.isfinite(timestep.reward):
            yield "The reward is sometimes NaN or infinite, which stops a run."
        for frame in (timestep.next_observation, timestep.observation):
            for (name, leaf), value in zip(leaves.items(), jax.tree.leaves(frame), strict=True):
                if not np.isfinite(value).all():
                    yield f"The {name} is sometimes NaN or infinite, which stops a run."
                elif not _contains(leaf, value):
                    yield f"The {name} leaves its space, {leaf}. Widen the space or clip it."
    if trial.got_stuck:
        yield "The action_mask is sometimes all false while the episode goes on, which stops a run."
    lengths = [length for _, length in steps if length]
    has_own_limit = any(step.truncated for step, _ in steps) or (
        len(lengths) > 1 and len(set(lengths)) == 1
    )
    if not (has_limit or has_own_limit or trial.got_stuck):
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


def _gymnasium_findings(env: Any, trial: Trial) -> Iterator[str]:
    """Runs the parts of Gymnasium's checker one by one, because each stops at its first finding.

    Those left out warn of harmless bounds, play illegal actions, or open a second instance.
    """
    for part in (
        lambda: env_checker.check_reset_return_type(env.unwrapped),
        lambda: env_checker.check_reset_seed_determinism(env.unwrapped),
        lambda: env_checker.check_reset_options(env.unwrapped),
        lambda: passive_env_checker.env_step_passive_checker(env, trial.first_action()),
    ):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            try:
                part()
            except (AssertionError, TypeError, ValueError, gymnasium.error.Error) as error:
                warnings.warn(str(error), stacklevel=1)
        for warning in caught:
            yield "Gymnasium's checker: " + re.sub(r"\x1b\[\d+m|WARN: ", "", str(warning.message))
