"""Draws each episode's environment parameters, and moves curricula on. All of it is pure."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from agents.errors import InputError, suggest
from runners.core.clock import StepCounter, Stream, key_at, step_at
from runners.environments.curricula.samplers import Curriculum, Sampler

Values = dict[str, Any]


class CurriculaState(NamedTuple):
    """`returns` are the latest of the `episodes` that ended since a lesson last changed."""

    lessons: Values
    smoothed: Values
    returns: jax.Array
    episodes: jax.Array
    must_reset: jax.Array


class Curricula:
    def __init__(self, parameters: dict[str, float | Sampler | Curriculum]) -> None:
        self.names = sorted(parameters)
        self._parameters = parameters
        self._curricula = {
            name: own
            for name, own in parameters.items()
            if isinstance(own, Curriculum) and own.thresholds
        }

    def init(self) -> CurriculaState:
        window = max([1, *(n for own in self._curricula.values() for n in own.min_lesson_length)])
        return CurriculaState(
            lessons={name: jnp.zeros((), jnp.int32) for name in self._curricula},
            smoothed={name: jnp.zeros(()) for name in self._curricula},
            returns=jnp.zeros(window),
            episodes=jnp.zeros((), jnp.int32),
            must_reset=jnp.zeros((), bool),
        )

    def lessons(self, state: CurriculaState) -> dict[str, int]:
        return {name: int(lesson) for name, lesson in state.lessons.items()}

    def draw(
        self, state: CurriculaState, keys: jax.Array, counter: StepCounter, num_envs: int
    ) -> Values:
        """Returns the values of each environment's episode, should one start now."""
        # The environments' own keys take the indices below this one.
        key, values = key_at(keys, Stream.ENVIRONMENT, counter, num_envs), {}
        for name, own_key in zip(self.names, jax.random.split(key, len(self.names)), strict=True):
            own = self._parameters[name]
            drawn = [
                lesson(own_key, num_envs)
                if isinstance(lesson, Sampler)
                else jnp.full(num_envs, lesson, jnp.float32)
                for lesson in (own.lessons if isinstance(own, Curriculum) else [own])
            ]
            values[name] = jnp.stack(drawn)[state.lessons.get(name, 0)]
        return values

    def advance(
        self, state: CurriculaState, ended: jax.Array, returns: jax.Array, counter: StepCounter
    ) -> CurriculaState:
        """Takes in one vector step's endings, and checks each curriculum once."""
        window = len(state.returns)
        # An episode that a new lesson cut short says nothing about that lesson.
        ended &= ~state.must_reset
        number, count = state.episodes + jnp.cumsum(ended) - 1, state.episodes + ended.sum()
        place = jnp.where(ended & (number >= count - window), number % window, window)
        latest = state.returns.at[place].set(returns, mode="drop")
        held = jnp.minimum(count, window)
        mean = latest.sum() / jnp.maximum(held, 1)
        lessons, smoothed = {}, {}
        moved = must_reset = jnp.zeros((), bool)
        for name, own in self._curricula.items():
            passed, smoothed[name] = _check(own, state, name, mean, held, step_at(counter))
            lessons[name], moved = state.lessons[name] + passed, moved | passed
            must_reset |= passed & own.criterion("require_reset", state.lessons[name])
        latest, count = jnp.where(moved, 0.0, latest), jnp.where(moved, 0, count)
        return CurriculaState(lessons, smoothed, latest, count, must_reset)


def _check(
    own: Curriculum,
    state: CurriculaState,
    name: str,
    mean: jax.Array,
    held: jax.Array,
    step: jax.Array,
) -> tuple[jax.Array, jax.Array]:
    """Returns whether the lesson is passed, and the smoothed reward to keep."""
    lesson, before = state.lessons[name], state.smoothed[name]
    by_reward = jnp.array([measure == "reward" for measure in (*own.measure, "reward")])[lesson]
    least = jnp.maximum(own.criterion("min_lesson_length", lesson), by_reward)
    is_checked = (lesson < len(own.thresholds)) & (held >= least)
    smooths = is_checked & by_reward & own.criterion("signal_smoothing", lesson)
    reward = jnp.where(smooths, 0.25 * before + 0.75 * mean, mean)
    measure = jnp.where(by_reward, reward, step / float(own.steps or 1))
    passed = is_checked & (measure > own.criterion("thresholds", lesson))
    return passed, jnp.where(smooths, reward, before)


def as_info(parameters: Values) -> Values:
    """An episode's parameters are logged like the numbers in its last `info`."""
    return {f"parameter/{name}": value for name, value in parameters.items()}


def check_parameter_names(names: Sequence[str], known: Iterable[str]) -> None:
    if unknown := sorted(set(names) - set(known := list(known))):
        cure = suggest(unknown[0], known) if known else "Give it a number as an attribute."
        raise InputError(
            f"environment_parameters.{unknown[0]} is bound, but the environment has no number of "
            f"that name that can change. {cure}"
        )
