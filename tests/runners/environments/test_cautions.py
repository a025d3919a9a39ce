"""What would make training wrong is put right, or said once."""

import gymnasium
import numpy as np
import pytest
from gymnasium import wrappers
from gymnasium.spaces import Box, Dict

from agents import InputError, load_policy, spaces
from runners.environments import checks
from runners.environments.host.adapter import HostEnvironment
from tests import support
from tests.runners.environments import toys
from tests.runners.environments.test_training import TINY_PPO
from tests.runners.environments.toys import Toy


def noisy():
    return Toy(observe=lambda toy: 1000 + toy.np_random.random(4, np.float32))


UNSEEDED = "two different first observations"


def unseeded():
    return Toy(observe=lambda toy: np.random.default_rng().random(4, np.float32))


@pytest.mark.parametrize(
    ("factory", "said"),
    [
        (lambda: Toy(Box(0, 255, (8, 8, 1))), "float image with values up to 255"),
        (lambda: Toy(Box(0, 255, (8, 8, 1), np.int64)), "int64 image"),
        (lambda: Toy(Box(0, 255, (2, 8, 8, 3), np.uint8)), "so it is flattened"),
        (lambda: Toy(info=lambda toy: {"action_masks": [1, 0]}), "'action_masks', which does not"),
        (unseeded, UNSEEDED),
    ],
)
def test_training_says_once_what_the_check_warns_of(tmp_path, capsys, factory, said):
    toys.build(tmp_path, factory, "Runner.num_envs = 2")
    told = [line for line in capsys.readouterr().err.splitlines() if "nothing in" not in line]

    assert len(told) == 1 and said in told[0]
    in_check = {UNSEEDED: "The seed is ignored"}
    assert in_check.get(said, said) in str(checks.check(factory, 9))


def test_harmless_wrappers_get_no_notice(tmp_path, capsys):
    def factory():
        env = wrappers.RecordEpisodeStatistics(wrappers.StickyAction(noisy(), 0.5))
        return wrappers.FlattenObservation(wrappers.FrameStackObservation(env, 1))

    toys.build(tmp_path, factory)
    assert capsys.readouterr().err == ""


def test_a_stored_policy_that_learnt_on_normalised_observations_says_so(tmp_path, capsys):
    toys.train(tmp_path, noisy, evaluates=False)
    policy = load_policy(tmp_path)
    policy.origin["unsaved_wrappers"] = ["NormalizeObservation"]
    policy.save(tmp_path / "copy")

    load_policy(tmp_path / "copy")
    assert "behind the wrapper NormalizeObservation" in capsys.readouterr().err


def huge(dtype=np.float32):
    return Box(np.finfo(dtype).min, np.finfo(dtype).max, (2,), dtype)


@pytest.mark.parametrize(
    "space",
    [
        huge(),
        huge(np.float64),
        huge(np.float16),
        Box(-1e10, 1e10, (2,), np.float64),
        Box(-5, np.finfo(np.float32).max, (2,)),
        Box(np.iinfo(np.int64).min, np.iinfo(np.int64).max, (2,), np.int64),
    ],
)
def test_bounds_that_stand_for_none_do_not_scale_actions(space):
    assert spaces.to_environment(space, np.float32([[-2, 1]])).tolist() == [[-2, 1]]


def test_huge_bounds_train_as_unbounded_ones(tmp_path, capsys):
    opened = []
    factory = toys.keeping(opened, lambda: Toy(action_space=Dict(push=huge())))

    toys.train(tmp_path / "ppo", factory, *TINY_PPO, evaluates=False)

    assert 1 < max(np.abs(action["push"]).max() for action in opened[0].actions) < 10
    assert capsys.readouterr().err.count("counts as unbounded") == 1
    with pytest.raises(InputError, match="SACAgent needs finite bounds"):
        toys.build(tmp_path / "sac", factory, "create_agent.agent_name = 'sac'")


def test_clip_action_is_named(tmp_path, capsys):
    clipped = (
        "create_gym_environment.environment_name = 'Pendulum-v1'",
        "create_gym_environment.wrappers = [@ClipAction]",
    )
    toys.build(tmp_path, None, *clipped, *TINY_PPO)
    told = capsys.readouterr().err
    assert told.count("ClipAction hides the bounds") == 1 and "already clip" in told
    with pytest.raises(InputError, match=r"SACAgent needs finite bounds.*wrapper ClipAction"):
        toys.build(tmp_path, None, *clipped, "create_agent.agent_name = 'sac'")


def test_bipedal_walker_goes_on_from_a_checkpoint_as_it_would_have():
    pytest.importorskip("Box2D")
    used, new = (HostEnvironment(gymnasium.make("BipedalWalker-v3"), 150) for _ in range(2))
    before, after = np.random.default_rng(0).uniform(-1, 1, (2, 1_500, 4)).astype(np.float32)
    used.start([0])
    for action in before:
        used.step(action)

    _, restarted = new.restore([0], used.snapshot())

    assert not restarted
    assert support.trees_equal(*([env.step(action)[0] for action in after] for env in (used, new)))


def test_opening_compares_no_environment_with_all_the_others(tmp_path):
    looks = []

    class Counted(Toy):
        @property
        def unwrapped(self):
            looks.append(1)
            return self

    toys.build(tmp_path, Counted, "Runner.num_envs = 200", *TINY_PPO, evaluates=False)
    assert len(looks) < 5 * 200


@pytest.mark.parametrize(
    ("bindings", "limit", "opens"),
    [
        (["Runner.num_envs = 100_000"], "limit of 65,536", 1),
        (["Runner.num_envs = 2_000", "Runner.worker_processes = True"], "limit of 1,024", 0),
    ],
)
def test_too_many_host_environments_are_refused(tmp_path, bindings, limit, opens):
    opened = []
    with pytest.raises(InputError, match=limit):
        toys.build(tmp_path, toys.keeping(opened, Toy), *TINY_PPO, *bindings)
    assert len(opened) == opens


def test_an_agents_own_notice_is_given(tmp_path, capsys):
    game = "create_game.game_name = 'two_quadratics'", "create_agent.agent_name = 'maddpg'"
    support.build(tmp_path, *game, "MLP.input_low = [-1]", "MLP.input_high = [1]")
    assert capsys.readouterr().err.count("MADDPG.network ignores MLP.input_low") == 1
