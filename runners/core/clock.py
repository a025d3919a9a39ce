"""The run's clock as compiled code sees it, and the random keys that follow from it.

The host counts steps in 64 bits. A tick is three 32-bit words: the high and the low half of the
step count at the end of a round, and the number of lessons that the round makes due.
"""

import enum
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

Tick = jax.Array
_INDEX_SHIFT = 12
# Beyond this many, environments would share their keys.
MOST_ENVIRONMENTS = 2 ** (32 - _INDEX_SHIFT)


class Stream(enum.IntEnum):
    PARAMETERS = 0
    ACTING = 1
    LEARNING = 2
    ENVIRONMENT = 3


def ticks(steps: NDArray[np.int64], lessons: NDArray[np.int64]) -> NDArray[np.uint32]:
    return np.stack([steps >> 32, steps, lessons], -1).astype(np.uint32)


def step_at(tick: Tick) -> jax.Array:
    """Returns the step count as a float, for schedules."""
    return tick[0].astype(jnp.float32) * 2.0**32 + tick[1].astype(jnp.float32)


def stream_keys(seed: Sequence[int]) -> NDArray[np.uint32]:
    """Returns two random words for each stream."""
    words = np.random.SeedSequence(seed).generate_state(2 * len(Stream))
    return words.astype(np.uint32).reshape(-1, 2)


def key_at(keys: jax.Array, stream: Stream, tick: Tick, index: jax.Array | int = 0) -> jax.Array:
    """Returns the key of one step, and of one lesson or environment within it.

    A key is that of a block cipher, so keys need only differ. That saves hashing them.
    """
    words = jnp.stack([tick[0] ^ (jnp.uint32(index) << _INDEX_SHIFT), tick[1]])
    return jax.random.wrap_key_data(keys[stream] ^ words)
