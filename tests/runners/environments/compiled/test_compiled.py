"""JAX environments that owe nothing to gymnax."""

import dataclasses
from types import SimpleNamespace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, Tuple

from agents import InputError
from replay_memory.ring import CONTINUED, TERMINATED, TRUNCATED
from runners.environments import factories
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


@jax.tree_util.register_dataclass
@dataclasses.dataclass(eq=False)
class Clock:
    time: jax.Array


class ClockedRelay(Relay):
    def reset(self, key, params):
        return self.observe(0), Clock(0)

    def step(self, key, clock, action, params):
        observation, time, *rest = super().step(key, clock.time, action, params)
        return observation, Clock(time), *rest


def test_a_state_is_any_pytree_however_it_compares(tmp_path):
    limit = "Runner.max_steps_per_episode = 6"

    toys.train(tmp_path, lambda: (ClockedRelay(), {"prize": 0.5}), limit, evaluates=False)

    assert support.read_log(tmp_path)[-1]["train_return"] == 3.0


class MaskInInfo(Relay):
    def observation_space(self, params):
        return Box(0, 99, (1,))

    def observe(self, time):
        return time

    def step(self, *arguments):
        *result, info = super().step(*arguments)
        return *result, {**info, "action_mask": jnp.ones(3)}


class NoFinalObservation(Relay):
    def step(self, *arguments):
        return *super().step(*arguments)[:-1], {}


class StateFirst(Relay):
    def step(self, *arguments):
        observation, state, *rest = super().step(*arguments)
        return state, observation, *rest


class NoParameters(Relay):
    def reset(self, key):
        return self.observe(0), 0


class NoState(Relay):
    def reset(self, key, params):
        return self.observe(0)


class TwoRewards(Relay):
    def step(self, *arguments):
        observation, state, reward, *rest = super().step(*arguments)
        return observation, state, jnp.full(2, reward), *rest


class OddSpace(Relay):
    def action_space(self, params):
        return 3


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
        (StateFirst, "second result of its step"),
        (NoParameters, r"needs the method reset\(key, params\)"),
        (NoState, r"must return \(observation, state\)"),
        (TwoRewards, "reward must be one number"),
        (OddSpace, "space 3 has none of gymnax's fields"),
        (NoFinalObservation, r"terminated, truncated, info\) with info\['final_observation'\]"),
        (WrongShape, r"has shape \(6,\), but its observation_space says \(3,\)"),
        (MissingKey, r"KeyError\('action_mask'\)"),
    ],
)
def test_a_wrong_jax_environment_is_refused_when_the_run_is_built(tmp_path, cls, message):
    with pytest.raises(InputError, match=message):
        toys.build(tmp_path, lambda: (cls(), {"prize": 1.0}))


class Limit(NamedTuple):
    max_steps_in_episode: int


class OneFlag:
    """Counts its steps, in gymnax's older form. It terminates at `goal`, and has its own spaces."""

    def __init__(self, goal=99, resets=True):
        self.goal, self.resets = goal, resets

    def observation_space(self, params):
        return SimpleNamespace(low=0, high=jnp.array([99.0]), shape=(4,), dtype=jnp.float32)

    def action_space(self, params):
        return SimpleNamespace(n=2)

    def reset(self, key, params):
        return jnp.zeros(4), 0

    def step(self, key, time, action, params):
        time += 1
        done = (time == self.goal) | (time == getattr(params, "max_steps_in_episode", -1))
        time = jnp.where(done & self.resets, 0, time)
        return jnp.full(4, time), time, 1.0, done, {}


class EndingInInfo(OneFlag):
    def step(self, key, time, action, params):
        *result, _ = super().step(key, time, action, params)
        return *result, {"truncated": result[-1], "final_observation": jnp.full(4, time + 1)}


@pytest.mark.parametrize(
    ("env", "params", "outcome"),
    [
        (OneFlag(), Limit(3), TRUNCATED),
        (OneFlag(resets=False), SimpleNamespace(max_steps_in_episode=3), TRUNCATED),
        (OneFlag(goal=3), Limit(3), TERMINATED),
        (OneFlag(goal=3), None, TERMINATED),
        (EndingInInfo(goal=3), None, TRUNCATED),
    ],
)
def test_one_done_flag_trains_and_tells_time_limits_apart(tmp_path, capsys, env, params, outcome):
    runner = toys.train(
        tmp_path, lambda: (env, params), "Runner.num_iterations = 1", evaluates=False
    )

    ring, told = runner.driver.state.buffer_state, capsys.readouterr().err
    assert np.array(ring.steps.data.outcome)[:6, 0].tolist() == [CONTINUED, CONTINUED, outcome] * 2
    seen = np.array(ring.observations.data)[:6, 0, 0].tolist()
    assert seen[:3] + seen[4:] == [0, 1, 2, 0, 1] and (seen[3] == 3 or outcome == TERMINATED)
    assert not told
    assert support.read_log(tmp_path)[0]["train_return"] == 3


class UnnamedLimit(OneFlag):
    """Walks on by 1 or 2, and ends after three steps or at 5. Only the position is observed."""

    def reset(self, key, params):
        return jnp.zeros(4), self.pack(0.0, 0, key)

    def step(self, key, state, action, params):
        position, time = self.unpack(state)
        position, time = position + 1 + action, time + 1
        done = (position >= 5) | (time == 3)
        position, time = position * ~done, time * ~done
        return jnp.full(4, position), self.pack(position, time, key), 1.0, done, {}

    def pack(self, position, time, key):
        return {"position": position, "time": time, "left": 3 - time, "key": key}

    def unpack(self, state):
        return state["position"], state["time"]


class CountdownInAnArray(UnnamedLimit):
    def pack(self, position, time, key):
        return jnp.array([position, 1.5 - time / 2])

    def unpack(self, state):
        return state[0], 3 - 2 * state[1]


@pytest.mark.parametrize(("cls", "devices"), [(UnnamedLimit, 1), (CountdownInAnArray, 2)])
def test_a_time_limit_that_no_parameter_names_is_a_truncation(tmp_path, cls, devices):
    own = "Runner.num_iterations = 1", "Runner.num_envs = 2", f"Runner.num_devices = {devices}"
    runner = toys.train(tmp_path, cls, *own, evaluates=False)

    ring = jax.device_get(runner.driver.state.buffer_state)
    steps = jax.tree.map(lambda leaf: leaf[: ring.size[0]], ring.steps.data)
    before, after = (
        np.take_along_axis(ring.observations.data[..., 0], steps.slot + later, 0)
        for later in (0, 1)
    )
    reached = before + 1 + steps.action
    is_cut = steps.outcome == TRUNCATED
    np.testing.assert_array_equal(steps.outcome == TERMINATED, reached >= 5)
    assert is_cut.any() and (after[is_cut] == reached[is_cut]).all()


def test_spaces_of_any_class_with_gymnaxs_fields_are_read():
    parts = {"a": SimpleNamespace(n=3), "b": SimpleNamespace(low=-1, high=1, shape=2)}
    env = OneFlag()
    env.observation_space = lambda _: SimpleNamespace(spaces=[SimpleNamespace(spaces=parts)])
    expected = Tuple([Dict(a=Discrete(3), b=Box(-1, 1, (2,)))])
    assert factories.adapt(env).observation_space == expected


X64 = """
import sys
from tests import support
from tests.agents.test_contract import bindings_for
from tests.release.store import RUNS

minatar = "create_gym_environment.environment_name = 'Breakout-MinAtar'"
for index, bindings in enumerate(
    [
        bindings_for("rainbow", "compiled"),
        [*bindings_for("pqn", "compiled"), minatar],
        bindings_for("td3", "compiled"),
        [*RUNS["team"], "player_0/create_agent.agent_name = 'pr2'"],
    ]
):
    support.train(f"{sys.argv[1]}/{index}", *bindings, "Runner.num_iterations = 1")
    support.train(f"{sys.argv[1]}/{index}", *bindings, "Runner.num_iterations = 2")
"""


def test_the_compiled_loop_trains_and_resumes_with_64_bit_numbers(tmp_path):
    result = support.run_python("-c", X64, tmp_path, JAX_ENABLE_X64="1")

    assert result.returncode == 0 and "Warning" not in result.stderr, result.stderr
    for run in tmp_path.iterdir():
        first, second = support.read_log(run)
        assert 0 < first["updates"] < second["updates"]
