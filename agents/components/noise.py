"""Exploration noise for continuous actions, in the agent's units of [-1, 1]."""

import abc

import jax

from agents.components.schedules import Schedule, value_at
from agents.settings import Fraction, NonNegative, Settings, Traced, configurable


class Noise(Settings, abc.ABC):
    @abc.abstractmethod
    def __call__(self, last: jax.Array, key: jax.Array, step: jax.Array) -> jax.Array:
        """Returns the noise that follows `last`, which is zero when an episode starts."""


@configurable
class GaussianNoise(Noise):
    sigma: Traced[NonNegative | Schedule] = 0.1

    def __call__(self, last: jax.Array, key: jax.Array, step: jax.Array) -> jax.Array:
        return value_at(self.sigma, step) * jax.random.normal(key, last.shape)


@configurable
class OrnsteinUhlenbeckNoise(Noise):
    """A random walk that loses the share `theta` of its distance from zero at each step."""

    sigma: Traced[NonNegative | Schedule] = 0.2
    theta: Traced[Fraction] = 0.15

    def __call__(self, last: jax.Array, key: jax.Array, step: jax.Array) -> jax.Array:
        kick = value_at(self.sigma, step) * jax.random.normal(key, last.shape)
        return (1 - self.theta) * last + kick
