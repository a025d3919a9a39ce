"""The distributions that an environment's parameter can follow, and curricula of them."""

import abc
from typing import Annotated, Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

from agents.errors import InputError
from agents.settings import Count, Limit, Natural, NonNegative, Real, Settings, configurable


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
            self._resolve(name, given * count if len(given) == 1 else given)
        shares = [t for t, m in zip(self.thresholds, self.measure, strict=True) if m == "progress"]
        if shares and (self.steps is None or not all(0 <= share <= 1 for share in shares)):
            raise InputError(
                "A curriculum's progress is the share of Curriculum.steps that is done. Bind that "
                "number of steps, and thresholds from 0 to 1."
            )

    def criterion(self, name: str, lesson: jax.Array) -> Any:
        return jnp.asarray(getattr(self, name))[jnp.minimum(lesson, len(self.thresholds) - 1)]
