import itertools

import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Text

from agents import InputError
from runners.check_env import check_env
from runners.environments import checks
from tests.runners.environments.toys import Toy

LIMIT = 100


def check(env, max_steps=None):
    return checks.check(lambda: env, max_steps)


@pytest.mark.parametrize(
    "env",
    [
        Toy(Box(-np.inf, np.inf, (20,))),
        Toy(Box(-1, 1, (20,)), Box(-1, 1, (20,))),
        Toy(Box(0, 255, (2, 40, 40), np.uint8), Box(-2, 2, (1,))),
        Toy(Box(0, 0.1, (1,), np.float64), observe=lambda toy: np.array([0.1])),
    ],
)
def test_a_sound_environment_gets_no_warning(env, capsys, recwarn):
    assert check(env).warnings == []
    assert (capsys.readouterr().err, recwarn.list) == ("", [])


def drifting():
    count = itertools.count()
    return Toy(reward=lambda toy: next(count))


def masked(mask):
    return Toy(info=lambda toy: {"action_mask": mask(toy)})


@pytest.mark.parametrize(
    ("env", "warning"),
    [
        (Toy(Box(0, 1, (40, 40, 3))), "The observation is a float image"),
        (Toy(Box(0, 255, (3, 20, 20), np.uint8)), "tiny image, (3, 20, 20)"),
        (Toy(Box(0, 255, (4, 4, 3), np.uint8)), "so it is flattened"),
        (Toy(action_space=Box(0, np.inf, (1,))), "is unbounded"),
        (
            Toy(action_space=Dict(gas=Box(0, 10, (1,)))),
            "action/gas Box(0.0, 10.0, (1,), float32) is lop",
        ),
        (Toy(Dict(name=Text(5))), "has no fixed size"),
        (drifting(), "The seed is ignored"),
        (Toy(reward=lambda toy: np.nan if toy.time == 3 else 0.0), "reward is sometimes NaN"),
        (Toy(observe=lambda t: np.float32([np.inf if t.time == 3 else 0] * 4)), "sometimes NaN"),
        (Toy(Box(0, 3, (1,)), observe=lambda toy: np.float32([toy.time])), "leaves its space"),
        (Toy(Discrete(3), observe=lambda toy: toy.time), "leaves its space"),
        (masked(lambda toy: [1, 1, 1]), "needs 2 flags"),
        (masked(lambda toy: [toy.time < 3, 0]), "all false while the episode goes on"),
        (Toy(reward=lambda toy: np.ones(1)), "Gymnasium's checker: The reward returned by"),
    ],
)
def test_each_flaw_gets_its_own_warning_and_no_other(env, warning):
    (found,) = check(env, LIMIT).warnings
    assert warning in found


class Wearing(Toy):
    """Pays less once it has played 50 episodes."""

    def __init__(self):
        super().__init__(reward=lambda toy: float(toy.episodes < 50), length=20)
        self.episodes = 0

    def reset(self, **kwargs):
        self.episodes += 1
        return super().reset(**kwargs)


def test_an_environment_in_which_earlier_episodes_matter_is_told_from_a_random_one():
    (warning,) = checks.check(Wearing, LIMIT).warnings
    assert warning.startswith("Earlier episodes matter")


def test_a_physics_world_that_outlives_reset_is_found():
    walker = pytest.importorskip("gymnasium.envs.box2d").BipedalWalker

    class OwnWalker(walker):
        def __init__(self):
            super().__init__()

    assert "Earlier episodes matter" in str(checks.check(OwnWalker, LIMIT))
    assert "Earlier episodes matter" not in str(checks.check(walker, LIMIT))


def test_a_reset_that_drops_its_seed_is_found_by_both_checks():
    class Careless(Toy):
        def reset(self, *, seed=None, options=None):
            return super().reset()

    found = check(Careless(observe=lambda toy: toy.np_random.random(4, np.float32))).warnings

    assert [warning.split(":")[0] for warning in found] == [
        "The seed is ignored",
        "Gymnasium's checker",
    ]


class Truncating(Toy):
    def step(self, action):
        observation, reward, _, _, info = super().step(action)
        return observation, reward, False, self.time == 1000, info


def test_a_time_limit_may_be_registered_bound_or_the_environments_own():
    unlimited = "create_gym_environment.max_episode_steps = -1"

    (warning,) = check_env("CartPole-v1", [unlimited]).warnings

    assert warning.startswith("There is no time limit")
    assert "ended 0 episodes in 5,000 steps" in check(Toy(length=None)).warnings[0]
    assert check_env("CartPole-v1", [unlimited, "Runner.max_steps_per_episode = 9"]).warnings == []
    assert check(Truncating()).warnings == []


def test_only_legal_actions_are_tried():
    legal = {"action_mask": np.int8([0, 1, 1, 0, 1])}
    toy = Toy(
        Dict(action_mask=MultiBinary(5), x=Discrete(2)),
        MultiDiscrete([2, 3], start=[0, 5]),
        observe=lambda toy: {**legal, "x": 0},
    )

    assert check(toy).warnings == []
    assert {tuple(action) for action in toy.actions} == {(1, 5), (1, 7)}


@pytest.mark.parametrize(
    ("name", "bindings", "fit", "misfit"),
    [
        ("CartPole-v1", [], {"dqn", "rainbow", "ppo"}, {"td3"}),
        ("Pendulum-v1", [], {"ppo", "sac", "td3"}, {"dqn"}),
        ("CartPole-v1", ["create_gym_environment.backend = 'gymnax'"], {"dqn"}, {"td3"}),
        (None, ["create_atari_environment.game_name = 'Pong'"], {"dqn"}, {"td3"}),
    ],
)
def test_real_environments_pass_and_list_their_agents(name, bindings, fit, misfit):
    report = check_env(name, bindings)
    assert report.warnings == []
    assert fit <= set(report.agents) and not misfit & set(report.agents)


def test_an_unsupported_space_fits_no_agent():
    assert str(check(Toy(Text(5)))).endswith("\nAgents that fit: none.")


@pytest.mark.parametrize(
    ("name", "message"), [(None, "Give --environment_name"), ("Cartpole-v1", "'CartPole-v1'")]
)
def test_a_missing_or_wrong_name_is_refused(name, message):
    with pytest.raises(InputError, match=message):
        check_env(name)
