"""JAX environments that owe nothing to gymnax."""

import jax
import jax.numpy as jnp
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary

from agents import InputError
from tests import support
from tests.runners.environments import toys


class Relay:
    """Never ends. One of the actions -1, 0 and 1 is legal in turn, and only that one pays."""

    def observation_space(self, params):
        return Dict(time=Box(0, 99, (1,)), action_mask=MultiBinary(3))

    def action_space(self, params):
        return Discrete(3, start=-1)

    def observe(self, time):
        return {"time": time, "action_mask": jnp.arange(3) == time % 3}

    def reset(self, key, params):
        return self.observe(0), 0

    def step(self, key, time, action, params):
        observation, reward = self.observe(time + 1), (action == time % 3 - 1) * params["prize"]
        info = {"final_observation": observation, "time": time + 1}
        return observation, time + 1, reward, False, False, info


def test_a_users_jax_environment_trains_compiled_with_its_mask_start_and_info(tmp_path):
    limit = "Runner.max_steps_per_episode = 6"

    toys.train(tmp_path, lambda: (Relay(), {"prize": 0.5}), limit, evaluates=False)

    for line in support.read_log(tmp_path):
        assert (line["train_return"], line["train_episodes"], line["train_time"]) == (3.0, 8, 6.0)


class MaskInInfo(Relay):
    def observation_space(self, params):
        return Box(0, 99, (1,))

    def observe(self, time):
        return time

    def step(self, *arguments):
        *result, info = super().step(*arguments)
        return *result, {**info, "action_mask": jnp.ones(3)}


class OneFlag(Relay):
    def step(self, *arguments):
        observation, state, reward, done, _, _ = super().step(*arguments)
        return observation, state, reward, done, {}


class WrongShape(Relay):
    def observe(self, time):
        return jax.tree.map(lambda leaf: jnp.tile(leaf, 2), super().observe(time))


class MissingKey(Relay):
    def observe(self, time):
        return {"time": time}


@pytest.mark.parametrize(
    ("cls", "message"),
    [
        (MaskInInfo, "cannot give its action_mask in info.*Make the observation a Dict"),
        (OneFlag, r"terminated, truncated, info\) with info\['final_observation'\]"),
        (WrongShape, r"has shape \(6,\), but its observation_space says \(3,\)"),
        (MissingKey, r"KeyError\('action_mask'\)"),
    ],
)
def test_a_wrong_jax_environment_is_refused_when_the_run_is_built(tmp_path, cls, message):
    with pytest.raises(InputError, match=message):
        toys.build(tmp_path, lambda: (cls(), {"prize": 1.0}))
