"""Numbers that change with the count of environment steps."""

import abc

import jax
import jax.numpy as jnp

from agents.errors import InputError
from agents.settings import Count, Natural, NonNegative, Settings, configurable


class Schedule(Settings, abc.ABC):
    @abc.abstractmethod
    def __call__(self, step: jax.Array) -> jax.Array: ...


@configurable
class LinearSchedule(Schedule):
    """Holds `start` for `delay` steps, moves to `end` over `steps` more, and stays there."""

    start: NonNegative
    end: NonNegative = 0.0
    steps: Count
    delay: Natural = 0

    def __call__(self, step: jax.Array) -> jax.Array:
        return self.end + (self.start - self.end) * remaining(step, self.delay, self.steps)


@configurable
class ExponentialSchedule(Schedule):
    """Holds `start` for `delay` steps. Then its distance from `end` shrinks by e every `steps`."""

    start: NonNegative
    end: NonNegative = 0.0
    steps: Count
    delay: Natural = 0

    def __call__(self, step: jax.Array) -> jax.Array:
        elapsed = jnp.maximum(step - float(self.delay), 0.0)
        return self.end + (self.start - self.end) * jnp.exp(-elapsed / float(self.steps))


@configurable
class StepSchedule(Schedule):
    """Starts at the first of `values`, and moves on to the next at each of `boundaries`."""

    values: tuple[NonNegative, ...]
    boundaries: tuple[Natural, ...]

    def __post_init__(self) -> None:
        super().__post_init__()
        if len(self.values) != len(self.boundaries) + 1:
            raise InputError("StepSchedule.values needs one more entry than its boundaries.")

    def __call__(self, step: jax.Array) -> jax.Array:
        return jnp.array(self.values)[(step >= jnp.array(self.boundaries, jnp.float32)).sum()]


def remaining(step: jax.Array, delay: int, steps: int) -> jax.Array:
    """Falls linearly from 1 at `delay` to 0 at `delay + steps`."""
    return jnp.clip((float(delay + steps) - step) / float(max(steps, 1)), 0.0, 1.0)


def value_at(setting: float | Schedule, step: jax.Array) -> jax.Array | float:
    return setting(step) if isinstance(setting, Schedule) else setting
