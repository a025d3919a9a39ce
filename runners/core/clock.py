"""The run's clock as compiled code sees it, and the random keys that follow from it.

A vector step is one step in each environment. The host counts steps in 64 bits, and gives each
vector step a counter of three 32-bit words: the high and the low half of the step count at its end,
and the number of learner steps that it makes due.
"""

import enum
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

# One array, since a compiled call costs time for each that it is passed.
StepCounter = jax.Array
HIGH, LOW, LEARNER_STEPS = range(3)
_INDEX_SHIFT = 12
# Beyond this many, environments would share their keys.
MOST_ENVIRONMENTS = 2 ** (32 - _INDEX_SHIFT)


class Stream(enum.IntEnum):
    PARAMETERS = 0
    ACTING = 1
    LEARNING = 2
    ENVIRONMENT = 3


def step_counters(steps: NDArray[np.int64], learner_steps: NDArray[np.int64]) -> NDArray[np.uint32]:
    return np.stack([steps >> 32, steps, learner_steps], -1).astype(np.uint32)


def at_start() -> StepCounter:
    return jnp.zeros(3, jnp.uint32)


def step_at(counter: StepCounter) -> jax.Array:
    """Returns the step count as a float, for schedules."""
    return counter[HIGH].astype(jnp.float32) * 2.0**32 + counter[LOW].astype(jnp.float32)


def stream_keys(seed: Sequence[int]) -> NDArray[np.uint32]:
    """Returns two random words for each stream."""
    words = np.random.SeedSequence(seed).generate_state(2 * len(Stream))
    return words.astype(np.uint32).reshape(-1, 2)


def key_at(
    keys: jax.Array, stream: Stream, counter: StepCounter, index: jax.Array | int = 0
) -> jax.Array:
    """Returns the key of one step, and of one learner step or environment within it.

    A key is that of a block cipher, so keys need only differ. That saves hashing them.
    """
    words = jnp.stack([counter[HIGH] ^ (jnp.uint32(index) << _INDEX_SHIFT), counter[LOW]])
    return jax.random.wrap_key_data(keys[stream] ^ words)
