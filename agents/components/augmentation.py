"""Random shifts and brightness changes of replayed images (Kostrikov et al. 2021)."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from gymnasium.spaces import Space

from agents import spaces
from replay_memory.records import Transitions, Tree

_SHIFT = 4
_INTENSITY = 0.05


def augment_batch(space: Space[Any], batch: Transitions, key: jax.Array) -> Transitions:
    keys = jax.random.split(key)
    batch = batch._replace(
        observation=augment(space, batch.observation, keys[0]),
        next_observation=augment(space, batch.next_observation, keys[1]),
    )
    if batch.future is not None:
        later = batch.future.observation
        own_keys = jax.random.split(keys[1], batch.future.valid.shape[1])
        later = jax.vmap(functools.partial(augment, space), (1, 0), 1)(later, own_keys)
        batch = batch._replace(future=batch.future._replace(observation=later))
    if batch.history is None:
        return batch
    # The steps of a sequence share one draw.
    seen = jax.vmap(lambda step: augment(space, step, keys[0]), 1, 1)(batch.history.observation)
    return batch._replace(history=batch.history._replace(observation=seen))


def augment(space: Space[Any], observation: Tree, key: jax.Array) -> Tree:
    """Each example gets its own draw, which its images, channels and stacked frames share."""
    shift_key, intensity_key = jax.random.split(key)
    size = spaces.batch_size(observation)
    shifts = jax.random.randint(shift_key, (size, 2), -_SHIFT, _SHIFT)
    gains = 1 + _INTENSITY * jnp.clip(jax.random.normal(intensity_key, (size,)), -2, 2)

    def convert(leaf: Any, images: jax.Array) -> jax.Array:
        def one(image: jax.Array, shift: jax.Array, gain: jax.Array) -> jax.Array:
            for axis, offset in enumerate(shift, start=spaces.is_channels_first(leaf)):
                image = image.take(jnp.arange(image.shape[axis]) + offset, axis, mode="clip")
            return image * gain

        return images if spaces.image_size(leaf) is None else jax.vmap(one)(images, shifts, gains)

    result = spaces.map_leaves(convert, space, observation)
    # A board game's action mask can have the shape of an image.
    return {**result, spaces.MASK: observation[spaces.MASK]} if spaces.has_mask(space) else result
