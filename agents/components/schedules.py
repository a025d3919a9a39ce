"""Numbers that change with the count of environment steps."""

import abc
import dataclasses

import jax
import jax.numpy as jnp

from agents.errors import InputError
from agents.settings import Count, Natural, NonNegative, Settings, Traced, configurable


class Schedule(Settings, abc.ABC):
    @abc.abstractmethod
    def __call__(self, step: jax.Array) -> jax.Array: ...

    @property
    def extremes(self) -> tuple[float, float] | None:
        """The smallest and the largest value, if they are known."""
        return None


@dataclasses.dataclass(frozen=True, kw_only=True)
class Ramp(Schedule):
    """Without `steps`, a run gives it those that are left after `delay`."""

    start: Traced[NonNegative]
    end: Traced[NonNegative] = 0.0
    steps: Count | None = None
    delay: Natural = 0

    @property
    def length(self) -> int:
        if self.steps is None:
            raise InputError(f"Give {type(self).__name__} its `steps`, since it is in no run.")
        return self.steps

    @property
    def extremes(self) -> tuple[float, float]:
        return min(self.start, self.end), max(self.start, self.end)


@configurable
class LinearSchedule(Ramp):
    """Holds `start` for `delay` steps, moves to `end` over `steps` more, and stays there."""

    def __call__(self, step: jax.Array) -> jax.Array:
        return self.end + (self.start - self.end) * remaining(step, self.delay, self.length)


@configurable
class ExponentialSchedule(Ramp):
    """Holds `start` for `delay` steps. Then its distance from `end` shrinks by e every `steps`."""

    def __call__(self, step: jax.Array) -> jax.Array:
        return self.end + (self.start - self.end) * undecayed(step, self.delay, self.length)


@configurable
class CosineSchedule(Ramp):
    """Holds `start` for `delay` steps, and moves to `end` along half a cosine over `steps` more."""

    def __call__(self, step: jax.Array) -> jax.Array:
        share = jnp.sin(jnp.pi / 2 * remaining(step, self.delay, self.length)) ** 2
        return self.end + (self.start - self.end) * share


@configurable
class StepSchedule(Schedule):
    """Starts at the first of `values`, and moves on to the next at each of `boundaries`."""

    values: tuple[NonNegative, ...]
    boundaries: tuple[Natural, ...]

    def __post_init__(self) -> None:
        super().__post_init__()
        if len(self.values) != len(self.boundaries) + 1:
            raise InputError("StepSchedule.values needs one more entry than its boundaries.")

    @property
    def extremes(self) -> tuple[float, float]:
        return min(self.values), max(self.values)

    def __call__(self, step: jax.Array) -> jax.Array:
        return jnp.array(self.values)[(step >= jnp.array(self.boundaries, jnp.float32)).sum()]


def remaining(step: jax.Array, delay: int, steps: int) -> jax.Array:
    """Falls linearly from 1 at `delay` to 0 at `delay + steps`."""
    return jnp.clip((float(delay + steps) - step) / float(max(steps, 1)), 0.0, 1.0)


def undecayed(step: jax.Array, delay: int, steps: int) -> jax.Array:
    """Is 1 until `delay`, and then shrinks by e every `steps`."""
    return jnp.exp(-jnp.maximum(step - float(delay), 0.0) / float(max(steps, 1)))


def value_at(setting: float | Schedule, step: jax.Array) -> jax.Array | float:
    return setting(step) if isinstance(setting, Schedule) else setting


def final_value(setting: float | Schedule) -> jax.Array | float:
    return setting(jnp.float32(2.0**63)) if isinstance(setting, Schedule) else setting


def check_range(name: str, setting: float | Schedule, low: float, high: float) -> None:
    """Refuses a schedule that is known to leave a setting's range."""
    extremes = setting.extremes if isinstance(setting, Schedule) else None
    if extremes and not low <= extremes[0] <= extremes[1] <= high:
        raise InputError(
            f"{name} must stay from {low:,} to {high:,}, but its {type(setting).__name__} takes "
            f"values from {extremes[0]:g} to {extremes[1]:g}. Bind both of its ends in that range."
        )
