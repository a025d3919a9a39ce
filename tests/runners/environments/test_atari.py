"""The Atari protocol, on the real emulator."""

import ale_py
import gymnasium
import numpy as np
import pytest
from gymnasium.wrappers import AtariPreprocessing

from agents import InputError
from runners import run_experiment
from runners.environments import factories
from runners.environments.host.adapter import HostEnvironment
from runners.run_experiment import create_atari_environment

NOOP, FIRE, RIGHT = 0, 1, 2


class Spy:
    """Keeps the action of each frame that the emulator plays."""

    def __init__(self, ale):
        self._ale, self.frames = ale, []

    def act(self, action):
        self.frames.append(action)
        return self._ale.act(action)

    def __getattr__(self, name):
        return getattr(self._ale, name)


def spied(game, **protocol):
    env = create_atari_environment(game, **protocol)
    env.ale = Spy(env.ale)
    return env


def test_frames_and_rewards_match_gymnasiums_own_preprocessing():
    gymnasium.register_envs(ale_py)
    raw = gymnasium.make("ALE/SpaceInvaders-v5", frameskip=1, repeat_action_probability=0.0)
    oracle = AtariPreprocessing(raw, noop_max=0)
    ours = create_atari_environment("SpaceInvaders", sticky_actions=False)
    assert (ours.observation_space, ours.action_space) == (
        oracle.observation_space,
        oracle.action_space,
    )

    np.testing.assert_array_equal(ours.reset(seed=0)[0], oracle.reset(seed=0)[0])
    total = 0.0
    for action in np.random.default_rng(0).integers(6, size=200):
        mine, theirs = ours.step(action), oracle.step(action)
        np.testing.assert_array_equal(mine[0], theirs[0])
        assert mine[1:4] == theirs[1:4]
        total += mine[1]
    assert total > 1


def test_the_defaults_stack_four_frames_for_half_an_hour_with_the_games_own_actions():
    run_experiment.load_gin_configs([], ["create_agent.agent_name = 'dqn'"])
    env = create_atari_environment("Breakout")

    agent = run_experiment.create_agent(env)

    assert (agent.stack_size, agent.action_space.n) == (4, 4)
    assert factories.read_spec(env).time_limit == 27_000


def test_each_frame_sticks_with_a_chance_of_a_quarter():
    env = spied("Pong")
    env.reset(seed=0)
    for step in range(600):
        env.step(step % 2)

    frames = np.reshape(env.ale.frames, (600, 4))
    stale = frames != np.arange(600)[:, None] % 2

    # Within four standard errors of 1/4 and 1/16. A frame is stale only if those before it are.
    assert stale[:, 0].mean() == pytest.approx(1 / 4, abs=0.071)
    assert stale[:, 1].mean() == pytest.approx(1 / 16, abs=0.04)
    assert not (stale[:, 1:] & ~stale[:, :-1]).any()


def test_each_part_of_the_protocol_can_be_changed():
    env = spied(
        "space_invaders",
        sticky_actions=False,
        frame_skip=3,
        screen_size=42,
        full_action_space=True,
        max_noops=3,
        max_frames=6,
    )
    idle = set()
    for seed in range(20):
        env.ale.frames.clear()
        env.reset(seed=seed)
        idle.add(len(env.ale.frames))

    first, second = env.step(17), env.step(1)

    assert idle == {1, 2, 3}
    assert env.ale.frames[-7:] == [NOOP, 17, 17, 17, 1, 1, 1]
    assert (first[0].shape, first[2:4], second[2:4]) == ((42, 42), (False, False), (False, True))


def test_an_episode_depends_on_its_seed_and_not_on_earlier_play():
    env = create_atari_environment("SpaceInvaders")
    actions = np.random.default_rng(0).integers(6, size=80)

    def play(seed):
        return np.array([env.reset(seed=seed)[0], *(env.step(action)[0] for action in actions)])

    first, other, again = play(1), play(2), play(1)

    assert np.array_equal(first, again) and not np.array_equal(first, other)


def test_a_lost_life_ends_the_learners_episode_but_not_the_game():
    def play(terminal_on_life_loss):
        env = create_atari_environment("SpaceInvaders", terminal_on_life_loss=terminal_on_life_loss)
        adapter, generator = HostEnvironment(env, None), np.random.default_rng(0)
        adapter.start([0])
        timesteps, episode = [], None
        while episode is None:
            timestep, episode = adapter.step(generator.integers(6))
            timesteps.append(timestep)
        return timesteps, episode

    (by_life, logged), (by_game, whole) = play(True), play(False)

    assert [sum(step.terminated for step in steps) for steps in (by_life, by_game)] == [3, 1]
    assert all(
        map(np.array_equal, (s.observation for s in by_life), (s.observation for s in by_game))
    )
    assert logged == whole
    assert logged.total_reward == sum(step.reward for step in by_life) > 0


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("Brekout", "Did you mean 'Breakout'"),
        ("PongNoFrameskip-v4", "Did you mean 'Pong'"),
        ("ALE/MsPacman-v5", "Did you mean 'MsPacman'"),
        ("Combat", "one player"),
        (None, "No game is chosen"),
    ],
)
def test_a_wrong_game_gets_its_cure(name, message):
    with pytest.raises(InputError, match=message):
        create_atari_environment(name)


def test_a_snapshot_keeps_the_action_that_may_stick():
    played, restored = (create_atari_environment("Pong", sticky_probability=0) for _ in range(2))
    played.reset(seed=0)
    played.step(RIGHT)
    restored.restore(played.snapshot())
    restored.sticky_probability, restored.ale = 1.0, Spy(restored.ale)
    restored.step(FIRE)
    assert restored.ale.frames == [ale_py.Action.RIGHT.value] * 4


@pytest.mark.parametrize("preset", ["dqn_nature", "implicit_quantile_icml"])
def test_the_papers_presets_start_after_up_to_30_idle_frames(preset):
    run_experiment.load_gin_configs([f"configs/atari/{preset}.gin"], [])
    env, starts = create_atari_environment(), set()
    for seed in range(40):
        env.reset(seed=seed)
        starts.add(env.ale.getEpisodeFrameNumber())

    assert len(starts) > 15 and max(starts) - min(starts) < 30
