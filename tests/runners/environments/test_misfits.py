"""Masks, observed choices and bounds of actions that do not fit are refused."""

import itertools

import jax
import jax.numpy as jnp
import pytest
from gymnasium.spaces import Box, Discrete
from gymnasium.vector import SyncVectorEnv

from agents import InputError, load_policy
from runners import run_experiment
from runners.train import load_run
from tests import support
from tests.runners.environments import toys
from tests.runners.environments.test_training import TINY_PPO
from tests.runners.environments.toys import Toy


def with_method(mask):
    toy = Toy()
    toy.action_masks = lambda: mask(toy)
    return toy


def sync(*members):
    return lambda: SyncVectorEnv(members)


def three_flags():
    return with_method(lambda toy: [1, 0, 1])


@pytest.mark.parametrize(
    ("factory", "message"),
    [
        (three_flags, r"gives 3 flags, but Discrete\(2\) has 2 choices"),
        (sync(Toy, three_flags), r"gives 3 flags, but Discrete\(2\) has 2 choices"),
        (lambda: Toy(Discrete(3, start=1)), "value 0, which is outside its space"),
    ],
)
def test_what_the_first_reset_shows_is_refused_before_anything_is_written(
    tmp_path, factory, message
):
    with pytest.raises(InputError, match=message):
        toys.train(tmp_path / "run", factory)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("member", "message"),
    [
        (lambda: with_method(lambda toy: [1] * (2 + (toy.time > 2))), "has 3 flags, but the first"),
        (
            lambda: Toy(info=lambda toy: {"action_mask": [1, 0]} if toy.time else {}),
            "not in reset's",
        ),
    ],
)
def test_a_members_mask_that_goes_wrong_later_stops_the_run(tmp_path, member, message):
    with pytest.raises(InputError, match=message):
        toys.train(tmp_path, sync(member, member))


def test_a_mask_that_only_one_member_has_is_obeyed(tmp_path):
    made = []
    masked = toys.keeping(made, lambda: with_method(lambda toy: [0, 1]))
    toys.train(tmp_path, sync(Toy, masked), evaluates=False)
    assert set(made[0].actions) == {1}


def counting(length):
    return Toy(Discrete(3), length=length, observe=lambda toy: toy.time)


class JaxCounting(run_experiment.JaxEnvironment):
    observation_space, action_space = Discrete(3), toys.TWO_ACTIONS

    def __init__(self, length):
        self.length = length

    def reset(self, key):
        return jnp.zeros((), int), jnp.zeros((), int)

    def step(self, key, time, action):
        return time + 1, time + 1, 1.0, time + 1 == self.length, False, {}


@pytest.mark.parametrize("make", [counting, JaxCounting])
@pytest.mark.parametrize(
    ("lengths", "cut"), [((4, 3), None), ((3, 4), None), ((4, 3), 3)], ids=["train", "eval", "cut"]
)
def test_an_unknown_choice_stops_the_run(tmp_path, make, lengths, cut):
    in_turn = iter(lengths)
    with pytest.raises(InputError, match=r"value 3, which is outside its space, Discrete\(3\)"):
        toys.train(tmp_path, lambda: make(next(in_turn)), f"Runner.max_steps_per_episode = {cut}")
    assert not (tmp_path / "policy.safetensors").exists()


def test_a_termination_may_show_an_unknown_choice_but_a_policy_refuses_one(tmp_path):
    toys.train(tmp_path, lambda: counting(3))

    policy = load_policy(tmp_path)
    assert policy.q_values([0, 1, 2]).shape == (3, 2)
    for value, method in itertools.product((3, -1), (policy.act, policy.q_values)):
        with pytest.raises(InputError, match=f"value {value}, which is outside"):
            method(value)


def test_jumanjis_salesman_starts_within_its_space():
    pytest.importorskip("jumanji")
    env = run_experiment.create_gym_environment("TSP-v1", backend="jumanji")
    observation, _ = jax.jit(env.reset)(jax.random.key(0))
    assert int(observation["position"]) in env.observation_space["position"]


def within(limit):
    return Toy(action_space=Box(-limit, limit, (1,)))


class Lessons(Toy):
    """Its bounds follow `limit`, which grows by itself if it `grows`."""

    def __init__(self, grows=False):
        super().__init__(action_space=Box(-1, 1, (1,)))
        self.limit, self.grows = 1.0, grows

    def reset(self, **keywords):
        self.limit += self.grows and len(self.actions) > 10
        self.action_space = Box(-self.limit, self.limit, (1,))
        return super().reset(**keywords)


def in_turn(*limits):
    left = iter(limits)
    return lambda: within(next(left))


PENDULUM = "create_gym_environment.environment_name = 'Pendulum-v1'", support.COMPILED


def curriculum(name, first):
    return (
        f"environment_parameters.{name} = @Curriculum()",
        f"Curriculum.lessons = [{first}, 3.0]",
        "Curriculum.thresholds = [0]",
    )


@pytest.mark.parametrize(
    ("factory", "bindings", "is_early"),
    [
        (in_turn(1, 2), ["Runner.num_envs = 2"], True),
        (in_turn(1, 2), [], True),
        (None, [*PENDULUM, "eval/create_gym_environment.max_torque = 1.0"], True),
        (None, [*PENDULUM, *curriculum("max_torque", 2.0)], True),
        (Lessons, curriculum("limit", 1.0), False),
        (sync(Lessons, lambda: Lessons(grows=True)), [], False),
    ],
    ids=["members", "evaluation", "compiled", "compiled lessons", "lessons", "a vector's member"],
)
def test_other_bounds_within_a_run_are_refused(tmp_path, factory, bindings, is_early):
    with pytest.raises(InputError, match=r"(scales its actions|are scaled) to"):
        toys.train(tmp_path / "run", factory, *TINY_PPO, *bindings)
    assert (tmp_path / "run").exists() != is_early


def test_other_bounds_for_trained_weights_are_refused(tmp_path):
    run = tmp_path / "run"
    toys.train(run, in_turn(1), *TINY_PPO, evaluates=False)
    start = f"Runner.initial_policy = {str(run)!r}"

    with pytest.raises(InputError, match="cannot resume with a change of"):
        toys.train(run, in_turn(2), *TINY_PPO, "Runner.num_iterations = 9", evaluates=False)
    with pytest.raises(InputError, match="Give the environment the policy's bounds"):
        toys.train(tmp_path / "next", in_turn(2), *TINY_PPO, start, evaluates=False)
    with pytest.raises(InputError, match="scales its actions to"):
        load_run(run, environment=in_turn(2)).evaluate(1)
    assert not (tmp_path / "next").exists()
