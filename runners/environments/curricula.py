"""Varies an environment's numbers from episode to episode, by samplers and curricula."""

import abc
from collections.abc import Callable, Iterable, Sequence
from typing import Annotated, Any, Literal, NamedTuple

import gin
import jax
import jax.numpy as jnp
import numpy as np

from agents.errors import InputError, suggest
from agents.settings import (
    Count,
    Limit,
    Natural,
    NonNegative,
    Real,
    Settings,
    configurable,
    normalise,
)
from runners.core.clock import StepCounter, Stream, key_at, step_at

Values = dict[str, Any]
PARAMETER = "parameter/"


class Sampler(Settings, abc.ABC):
    @abc.abstractmethod
    def __call__(self, key: jax.Array, count: int) -> jax.Array: ...


@configurable
class Uniform(Sampler):
    """Draws evenly between two bounds."""

    low: Real
    high: Real

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.low > self.high:
            raise InputError(f"Uniform.low = {self.low} is above its high, {self.high}. Swap them.")

    def __call__(self, key: jax.Array, count: int) -> jax.Array:
        return jax.random.uniform(key, (count,), minval=self.low, maxval=self.high)


@configurable
class Gaussian(Sampler):
    """Draws from a normal distribution, with no bounds."""

    mean: Real
    std: NonNegative

    def __call__(self, key: jax.Array, count: int) -> jax.Array:
        return self.mean + self.std * jax.random.normal(key, (count,))


@configurable
class MultiRange(Sampler):
    """Uniform over several (low, high) `intervals`, each drawn in proportion to its length."""

    intervals: tuple[tuple[Real, ...], ...]

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.intervals or any(len(i) != 2 or i[0] >= i[1] for i in self.intervals):
            raise InputError(
                f"MultiRange.intervals = {self.intervals} must be pairs with the low end first, "
                "such as [(1, 2), (5, 7)]."
            )

    def __call__(self, key: jax.Array, count: int) -> jax.Array:
        low, high = np.array(self.intervals, np.float32).T
        ends = np.cumsum(high - low)
        along = jax.random.uniform(key, (count,), maxval=ends[-1])
        index = (along[:, None] >= ends[:-1]).sum(-1)
        return along + jnp.asarray(high - ends)[index]


_CRITERIA = ("measure", "min_lesson_length", "signal_smoothing", "require_reset")


@configurable
class Curriculum(Settings):
    """Lessons that follow one another. A criterion is one value for all, or one for each threshold.

    Attributes:
        lessons: Each a number or a sampler. Evaluation plays the last.
        thresholds: What the measure must pass to leave each lesson but the last.
        measure: The mean 'reward' of the latest episodes, or 'progress': the share of `steps` done.
        min_lesson_length: Episodes to finish in a lesson. The mean is over the largest such number.
        signal_smoothing: Whether the mean reward is mixed, three to one, with the last check's.
        require_reset: Whether moving on truncates the running episodes.
    """

    lessons: Annotated[tuple[Real | Sampler, ...], Limit(1_000)]
    thresholds: tuple[Real, ...]
    measure: tuple[Literal["reward", "progress"], ...] = ("reward",)
    min_lesson_length: tuple[Annotated[Natural, Limit(1_000_000)], ...] = (0,)
    signal_smoothing: tuple[bool, ...] = (True,)
    require_reset: tuple[bool, ...] = (False,)
    steps: Count | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        count = len(self.thresholds)
        if len(self.lessons) != count + 1:
            raise InputError(
                f"Curriculum.lessons has {len(self.lessons)} entries and thresholds has {count}. "
                "Give a threshold for each lesson but the last."
            )
        for name in _CRITERIA:
            if len(given := getattr(self, name)) not in (1, count):
                raise InputError(f"Curriculum.{name} needs one value, or one for each threshold.")
            self.set_field(name, given * count if len(given) == 1 else given)
        shares = [t for t, m in zip(self.thresholds, self.measure, strict=True) if m == "progress"]
        if shares and (self.steps is None or not all(0 <= share <= 1 for share in shares)):
            raise InputError(
                "A curriculum's progress is the share of Curriculum.steps that is done. Bind that "
                "number of steps, and thresholds from 0 to 1."
            )

    def criterion(self, name: str, lesson: jax.Array) -> Any:
        return jnp.asarray(getattr(self, name))[jnp.minimum(lesson, len(self.thresholds) - 1)]


# Gives each environment's values for its next episode. It is called only when one starts.
Upcoming = Callable[[], Sequence[Values]] | None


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

    @property
    def cuts_episodes(self) -> bool:
        return any(any(own.require_reset) for own in self._curricula.values())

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
            drawn = self.of_each_lesson(name, own_key, num_envs)
            values[name] = jnp.stack(drawn)[state.lessons.get(name, 0)]
        return values

    def of_each_lesson(self, name: str, key: jax.Array, count: int) -> list[jax.Array]:
        own = self._parameters[name]
        return [
            lesson(key, count)
            if isinstance(lesson, Sampler)
            else jnp.full(count, lesson, "float32")
            for lesson in (own.lessons if isinstance(own, Curriculum) else [own])
        ]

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
    return {PARAMETER + name: value for name, value in parameters.items()}


def check_parameter_names(names: Sequence[str], known: Iterable[str]) -> None:
    if unknown := sorted(set(names) - set(known := list(known))):
        cure = suggest(unknown[0], known) if known else "Give it a number as an attribute."
        raise InputError(
            f"environment_parameters.{unknown[0]} is bound, but the environment has no number of "
            f"that name that can change. {cure}"
        )


@gin.configurable
def environment_parameters(**parameters: Any) -> dict[str, float | Sampler | Curriculum]:
    """Bind a number, a sampler or a `Curriculum` to the name of each number that is to be set.

    That is an attribute of a Gymnasium environment, or a field of a gymnax one's parameters. It is
    drawn and set before each reset.
    """
    kinds = float | Sampler | Curriculum
    return {n: normalise(f"environment_parameters.{n}", kinds, v) for n, v in parameters.items()}


def read_curricula(is_evaluation: bool = False) -> Curricula | None:
    """Evaluation plays each curriculum's last lesson, so that its scores compare."""
    if not gin.get_bindings(environment_parameters, resolve_references=False):
        return None
    return Curricula(
        {
            name: own.lessons[-1] if is_evaluation and isinstance(own, Curriculum) else own
            for name, own in environment_parameters().items()
        }
    )
