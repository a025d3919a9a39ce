"""Numbers that change with the count of environment steps."""

import abc

import jax
import jax.numpy as jnp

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


def remaining(step: jax.Array, delay: int, steps: int) -> jax.Array:
    """Falls linearly from 1 at `delay` to 0 at `delay + steps`."""
    return jnp.clip((float(delay + steps) - step) / float(max(steps, 1)), 0.0, 1.0)


def value_at(setting: float | Schedule, step: jax.Array) -> jax.Array | float:
    return setting(step) if isinstance(setting, Schedule) else setting
