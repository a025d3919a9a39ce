"""The adapter around one Gymnasium environment. Nothing here compiles."""

import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete, Sequence, Text, Tuple
from gymnasium.wrappers import TimeAwareObservation, TimeLimit

from agents import InputError
from runners.environments import factories
from runners.environments.host.adapter import HostEnvironment
from tests.runners.environments.toys import Toy


def started(env, max_steps=None):
    adapter = HostEnvironment(env, max_steps)
    return adapter, adapter.start([0])


def returning(*result):
    toy = Toy()
    toy.step = lambda action: result
    return toy


@pytest.mark.parametrize(
    "form", [lambda x: x, np.float32, np.int8, np.array, lambda x: np.array([[x]]), lambda x: [x]]
)
def test_a_reward_or_flag_may_take_any_form_of_one_number(form):
    adapter, _ = started(returning(np.zeros(4), form(3), form(True), form(False), {}))

    timestep, episode = adapter.step(0)

    assert timestep[:3] == (3.0, True, False)
    assert episode.total_reward == 3.0


@pytest.mark.parametrize(
    ("result", "message"),
    [
        ((np.zeros(4), 1.0, False, {}), r"returned \(ndarray, float, bool, dict\)"),
        ((np.zeros(4), 1.0, False, False, None), "with a dict as info"),
        ((np.zeros(4), np.ones(2), False, False, {}), "reward must be one number"),
        ((np.zeros(4), None, False, False, {}), "reward must be one number, not None"),
        ((np.zeros(4), 1.0, np.ones(2, bool), False, {}), "terminated flag must be one number"),
        ((np.zeros(5), 1.0, False, False, {}), r"shape \(5,\) is not \(4,\)"),
        ((np.zeros(4), 1.0, False, False, {"action_mask": [1, 0]}), "but not in reset's"),
    ],
)
def test_a_wrong_step_is_refused_by_name(result, message):
    adapter, _ = started(returning(*result))
    with pytest.raises(InputError, match=message):
        adapter.step(0)


class Unseeded(Toy):
    def reset(self):
        return np.zeros(4)


class WithoutInfo(Toy):
    def reset(self, *, seed=None, options=None):
        return np.zeros(4)


@pytest.mark.parametrize(
    ("env", "message"),
    [
        (Unseeded(), "reset must take seed"),
        (TimeLimit(Unseeded(), 5), "reset must take seed"),
        (WithoutInfo(), r"must return \(observation, info\)"),
        (Toy(Dict(a=Discrete(2)), observe=lambda toy: {"b": 0}), r"KeyError\('a'\)"),
        (Toy(Box(0, 255, (2,), np.uint8), observe=lambda t: [0, 0.5]), "0.5 is no value of uint8"),
        (Toy(Box(0, 2**40, (), np.int64), observe=lambda toy: 2**32), "no value of int32"),
        (Toy(Dict(name=Text(5))), "observation space holds Text.*no fixed size"),
        (Toy(action_space=Tuple([Sequence(Discrete(2))])), "action space holds Sequence"),
        (Toy({"a": Discrete(2)}), "not from gymnasium.spaces"),
        (Toy(None), "not from gymnasium.spaces"),
        (Toy(Dict()), "is empty"),
        (Toy(Dict({0: Discrete(2)})), "keys that are not text"),
        (Toy, "is not an environment"),
        (None, "None is not an environment"),
    ],
)
def test_a_wrong_environment_is_refused_before_its_first_step(env, message):
    with pytest.raises(InputError, match=message):
        factories.read_spec(factories.adapt(env))


def test_no_array_is_shared_with_the_environment():
    buffer = np.zeros(4, np.float32)

    def overwrite(toy):
        buffer[:] = toy.time
        return buffer

    toy = Toy(action_space=Box(-1, 1, (1,)), length=2, observe=overwrite)
    adapter, first = started(toy)
    action = np.float32([0.5])

    second = adapter.step(action)[0].observation
    toy.actions[0][:] = 9
    last = adapter.step(action)[0]

    seen = [first, second, last.next_observation, last.observation]
    assert [observation[0] for observation in seen] == [0, 1, 2, 0]
    assert action == 0.5


def test_an_action_rounded_to_float32_stays_within_float64_bounds():
    toy = Toy(action_space=Box(-0.1, 0.1, (2,), np.float64))
    started(toy)[0].step(np.float32([-0.1, 0.1]))
    assert toy.actions[0].tolist() == [-0.1, 0.1]


def test_an_episode_reports_the_numbers_in_its_last_info():
    def info(toy):
        return {"won": np.bool_(True), "time": np.array([toy.time]), "name": "a", "map": np.ones(2)}

    adapter, _ = started(Toy(info=info), max_steps=2)

    assert adapter.step(0)[1] is None
    timestep, episode = adapter.step(0)

    assert (timestep.terminated, timestep.truncated) == (False, True)
    assert (episode.length, episode.info) == (2, {"won": 1.0, "time": 2.0})


def test_a_mask_in_info_joins_the_observation():
    masks = {0: {"action_mask": ([True, False], np.int8([0, 1, 1]))}}
    toy = Toy(action_space=MultiDiscrete([2, 3]), info=lambda toy: masks.get(toy.time, {}))

    adapter, first = started(toy)
    second = adapter.step(np.array([0, 1]))[0].observation

    assert first["action_mask"].tolist() == [1, 0, 0, 1, 1]
    assert second["action_mask"].tolist() == [1, 1, 1, 1, 1]
    assert second["observation"].shape == (4,)


class Saving(Toy):
    def __init__(self):
        super().__init__(length=99, observe=lambda toy: np.full(4, toy.time))

    def snapshot(self):
        return bytes([self.time])

    def restore(self, snapshot):
        self.time = snapshot[0]


@pytest.mark.parametrize(
    ("wrap", "replayed"),
    [(lambda env: TimeLimit(env, 4), 0), (lambda env: TimeAwareObservation(TimeLimit(env, 4)), 3)],
)
def test_a_snapshot_is_used_through_a_time_limit_but_not_through_other_wrappers(wrap, replayed):
    original, _ = started(wrap(Saving()))
    for _ in range(3):
        original.step(0)
    copy = HostEnvironment(wrap(toy := Saving()), None)

    observation, restarted = copy.restore([0], original.snapshot())

    assert (observation[0], restarted, len(toy.actions)) == (3, False, replayed)
    assert copy.step(0)[1].length == 4
