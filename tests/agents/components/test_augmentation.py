import itertools

import jax
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete

from agents.components.augmentation import augment, augment_batch
from agents.errors import InputError
from agents.networks import MLP
from agents.replay import ReplayBuffer
from agents.value.dqn import DQNAgent
from replay_memory import Step, Transitions
from replay_memory.records import History
from tests.agents.value import parts

SIDE = 16
PICTURE = np.random.default_rng(0).integers(1, 256, (SIDE, SIDE), np.uint8)
SPACE = Box(0, 255, PICTURE.shape, np.uint8)
PADDED = np.pad(PICTURE, 4, mode="edge")
CROPS = {
    (y, x): PADDED[y : y + SIDE, x : x + SIDE] for y, x in itertools.product(range(9), repeat=2)
}


def crop_and_gain(picture):
    """Returns the one crop of the padded picture that this is a multiple of, and the multiple."""
    ((offset, gain),) = [
        (offset, ratio.mean())
        for offset, crop in CROPS.items()
        if np.ptp(ratio := picture / crop) < 1e-5
    ]
    return offset, gain


def copies(count, array=PICTURE):
    return np.broadcast_to(array, (count, *array.shape))


def test_each_example_is_a_crop_of_the_padded_image_times_a_gain():
    result = np.array(jax.jit(lambda x: augment(SPACE, x, jax.random.key(0)))(copies(1000)))
    offsets, gains = zip(*map(crop_and_gain, result), strict=True)
    assert set(offsets) == set(itertools.product(range(8), repeat=2))
    assert (min(gains), max(gains)) == pytest.approx((0.9, 1.1), abs=1e-5)
    # A normal that is clipped at 2 has a standard deviation of 0.96.
    assert np.std(gains) == pytest.approx(0.048, abs=0.005)


def test_frames_and_channels_share_a_draw_and_vectors_and_masks_are_left_alone():
    parts = {
        "channels_first": np.stack([PICTURE] * 3),
        "channels_last": np.stack([PICTURE] * 3, -1),
        "vector": PICTURE[0],
        "action_mask": PICTURE % 2,
    }
    space = Dict({name: Box(0, 255, part.shape, np.uint8) for name, part in parts.items()})
    stacked = {name: copies(4, np.stack([part] * 2, -1)) for name, part in parts.items()}
    result = jax.device_get(jax.jit(lambda x: augment(space, x, jax.random.key(0)))(stacked))
    for name in ("vector", "action_mask"):
        np.testing.assert_array_equal(result[name], stacked[name], strict=True)
    np.testing.assert_array_equal(
        np.moveaxis(result["channels_first"], 1, 3), result["channels_last"]
    )
    for example in result["channels_last"]:
        planes = np.moveaxis(example.reshape(SIDE, SIDE, -1), -1, 0)
        assert len(set(map(crop_and_gain, planes))) == 1


def test_the_steps_of_a_sequence_share_a_draw():
    history = History(copies(2, copies(3)), *[None] * 4)
    batch = Transitions(copies(4), None, None, None, copies(4), None, history=history)
    result = jax.jit(lambda batch: augment_batch(SPACE, batch, jax.random.key(0)))(batch)
    first, second = (
        set(map(crop_and_gain, steps)) for steps in np.array(result.history.observation)
    )
    assert len(first) == len(second) == 1 and first != second


@pytest.mark.parametrize("is_on", [False, True])
def test_the_switch_gives_an_observation_and_its_successor_separate_draws(is_on):
    agent = DQNAgent(
        observation_space=SPACE,
        action_space=Discrete(2),
        network=MLP(),
        replay=ReplayBuffer(replay_capacity=2, batch_size=4),
        data_augmentation=is_on,
    )

    class Echo(parts.StandIn):
        gamma, observation_space = 1.0, SPACE

        def update(self, state, batch, key, step):
            return batch, None, {}

    @jax.jit
    def replay(step):
        ring = agent.memory.buffer(1, 1)
        state = ring.add(ring.init(step), step)
        return agent.memory.learn(Echo(), None, ring, state, jax.random.key(0), 0.0).state

    no = np.array([False])
    batch = replay(Step(copies(1), np.int32([0]), np.float32([0]), no, no, copies(1)))
    pictures = np.concatenate([batch.observation, batch.next_observation])
    draws = set(map(crop_and_gain, pictures))
    assert len(draws) == 8 if is_on else draws == {((4, 4), 1.0)}


def test_it_is_refused_without_images():
    with pytest.raises(InputError, match="data_augmentation changes images"):
        DQNAgent(
            observation_space=Box(0, 1, (3,)), action_space=Discrete(2), data_augmentation=True
        )
