"""Each adapter beside its raw suite, with the same keys, across an ending and a time limit."""

import ctypes.util
import importlib.util

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.spaces import Discrete, MultiDiscrete

from agents import spaces
from agents.errors import InputError
from runners import run_experiment
from runners.environments import factories
from runners.environments.suites import grid_games, physics
from tests import support


def needs(module):
    return pytest.mark.skipif(not importlib.util.find_spec(module), reason=f"It needs {module}.")


def create(backend, name, **options):
    return run_experiment.create_gym_environment(name, backend=backend, **options)


def compare(env, raw_reset, raw_step, actions, read=lambda observation: observation):
    """Returns our last step, which must be the first to end an episode.

    `raw_step` gives the state, observation, reward, terminated and truncated that the suite means.
    """
    ours = factories.adapt(env)
    start = jax.jit(ours.reset)(jax.random.key(1))
    step = jax.jit(lambda key, state, action: ours.step(key, state, action, None, pooled=start))
    state, (raw, observation) = start.episode, raw_reset(jax.random.key(1))
    np.testing.assert_allclose(read(start.observation), observation, atol=1e-5)
    for index, action in enumerate(actions):
        state, timestep, ending = step(jax.random.key(index), state, action)
        raw, observation, reward, *flags = raw_step(jax.random.key(index), raw, action)
        np.testing.assert_allclose(read(timestep.next_observation), observation, atol=1e-4)
        np.testing.assert_allclose(timestep.reward, reward, atol=1e-5)
        assert [timestep.terminated, timestep.truncated] == [bool(flag) for flag in flags]
        if ending.ended:
            assert support.trees_equal(timestep.observation, start.observation)
            assert (ending.length, state.length) == (index + 1, 0)
            return timestep, ending
    raise AssertionError("No episode ended.")


def beside_physics(env, limit, push, steps=40):
    """The suite's own `EpisodeWrapper` tells a time limit from an ending."""
    from brax.envs.wrappers.training import EpisodeWrapper

    env.max_episode_steps = limit
    # These are the raw task's methods, already traced.
    core = type("Core", (), {"reset": staticmethod(env._reset), "step": staticmethod(env._step)})
    raw, sums = EpisodeWrapper(core(), limit, 1), []
    raw_step = jax.jit(raw.step)

    def step(_, state, action):
        state = raw_step(state, action)
        sums.append(state.info["episode_metrics"])
        cut = state.info["truncation"]
        return state, state.obs, state.reward, state.done * (1 - cut), cut

    def reset(key):
        state = raw.reset(key)
        return state, state.obs

    return *compare(env, reset, step, [jnp.full(1, push)] * steps), sums[-1]


@needs("brax")
def test_brax_tells_a_fall_from_a_time_limit():
    env = create("brax", "inverted_pendulum", physics="spring")
    assert (env.max_episode_steps, env.env.backend) == (1000, "spring")
    fall, *_ = beside_physics(env, 30, 1.0)
    assert fall.terminated and abs(fall.next_observation[1]) > 0.2
    assert beside_physics(env, 2, 0.0)[0].truncated


@needs("mujoco_playground")
def test_playground_has_its_time_limit_and_sums_its_metrics():
    env = create("playground", "CartpoleBalance", episode_length=3)
    assert env.max_episode_steps == 3
    last, ending, sums = beside_physics(env, 3, 0.5)
    assert last.truncated and 2.9 < ending.info["reward/upright"] <= 3
    np.testing.assert_allclose(ending.info["reward/centered"], sums["reward/centered"], rtol=1e-6)


@needs("mujoco_playground")
def test_a_task_that_would_download_is_refused_with_the_command(monkeypatch, tmp_path):
    import mujoco_playground

    suite, downloads = mujoco_playground._src.mjx_env, []
    monkeypatch.setattr(suite, "MENAGERIE_PATH", tmp_path / "absent")
    monkeypatch.setattr(suite, "ensure_menagerie_exists", lambda: downloads.append("asked for"))
    monkeypatch.setattr(mujoco_playground.registry, "load", lambda *_: pytest.fail("It loads."))
    with pytest.raises(InputError, match="Go1Getup needs MuJoCo Menagerie") as refused:
        create("playground", "Go1Getup")

    exec(refused.value.message.split("'")[-2])
    assert downloads == ["asked for"]


def test_a_privileged_observation_is_the_critics_alone_and_actions_repeat(tmp_path):
    from typing import Any, NamedTuple

    class State(NamedTuple):
        obs: Any
        reward: Any = 1.0
        done: Any = 0.0
        metrics: Any = None

    class Robot:
        action_size = 1

        def reset(self, key):
            return State({"state": jnp.zeros(2), "privileged_state": jnp.zeros(3)}, metrics={})

        def step(self, state, action):
            return state._replace(obs=jax.tree.map(lambda x: x + 1, state.obs))

    def factory():
        return physics.Physics("robot", Robot(), episode_length=9, action_repeat=3)

    run_experiment.load_gin_configs([], ["create_agent.agent_name = 'ppo'"])
    assert run_experiment.create_agent(factory()).critic_only == ("privileged_state",)
    run_experiment.load_gin_configs([], ["PPOAgent.critic_only = ()"])
    assert run_experiment.create_agent(factory(), "ppo").critic_only == ()
    env = factory()
    observation, _, reward, *_ = env.step(None, jax.jit(env.reset)(0)[1], jnp.zeros(1))
    assert (env.max_episode_steps, reward, observation["state"][0]) == (3, 3, 3)


@needs("pgx")
@pytest.mark.parametrize("name", ["minatar-breakout", "2048"])
def test_pgx(name):
    import pgx

    env, raw = create("pgx", name), pgx.make(name)
    raw_step = jax.jit(raw.step)

    def reset(key):
        state = jax.jit(raw.init)(key)
        return state, state.observation

    def step(key, state, action):
        state = raw_step(state, action, key)
        return state, state.observation, state.rewards[0], state.terminated, state.truncated

    def read(observation):
        return observation["observation"] if name == "2048" else observation

    # In 2048 the same move soon becomes illegal, which ends the game.
    assert compare(env, reset, step, [jnp.int32(1)] * 200, read)[0].terminated
    assert spaces.has_mask(env.observation_space) == (name == "2048")


@needs("pgx")
def test_pgx_takes_a_games_arguments():
    assert create("pgx", "minatar-breakout", sticky_action_prob=0).env.sticky_action_prob == 0
    with pytest.raises(InputError, match="Did you mean 'minatar-breakout'"):
        create("pgx", "Breakout-minatar-breakout")
    with pytest.raises(InputError, match="Did you mean 'sticky_action_prob'"):
        create("pgx", "minatar-breakout", sticky_prob=0)
    with pytest.raises(InputError, match="seed_range is bound, but the backend 'pgx'"):
        create("pgx", "minatar-breakout", seed_range=(0, 5))


@needs("jumanji")
@pytest.mark.parametrize(("moves", "is_late"), [([0] * 6, False), ([1, 3] * 3, True)])
def test_jumanji_tells_its_time_limit_from_a_crash(moves, is_late):
    import jumanji

    options = {"num_rows": 4, "num_cols": 5, "time_limit": 6}
    raw = jumanji.make("Snake-v1", **options)
    raw_step = jax.jit(raw.step)

    def reset(key):
        state, timestep = jax.jit(raw.reset)(key)
        return state, timestep.observation.grid

    def step(_, state, action):
        state, timestep = raw_step(state, action)
        late = state.step_count == 6
        return state, timestep.observation.grid, timestep.reward, timestep.last() & ~late, late

    env = create("jumanji", "Snake-v1", **options)
    if is_late and not raw.reset(jax.random.key(1))[1].observation.action_mask[1]:
        moves = moves[::-1]
    last, _ = compare(env, reset, step, jnp.array(moves), lambda observation: observation["grid"])
    assert last.truncated == is_late


@needs("jumanji")
def test_jumanji_masks_and_codes():
    tetris, cleaner = create("jumanji", "Tetris-v0"), create("jumanji", "Cleaner-v0")
    assert (tetris.action_space, cleaner.action_space) == (Discrete(40), MultiDiscrete([4] * 3))
    assert cleaner.observation_space["grid"] == MultiDiscrete(np.full((10, 10), 3), np.int32)
    assert not spaces.has_image(cleaner.observation_space)
    _, state = jax.jit(tetris.reset)(jax.random.key(0))
    _, ours, *_ = jax.jit(tetris.step)(None, state, jnp.int32(13))
    raw, _ = jax.jit(tetris.env.step)(state, jnp.array([1, 3]))
    np.testing.assert_array_equal(ours.grid_padded, raw.grid_padded)
    with pytest.raises(InputError, match="rewards each of several agents"):
        create("jumanji", "Connector-v3")


@needs("xminigrid")
@pytest.mark.parametrize(("moves", "arrives"), [([0, 0, 1, 0, 0], True), ([1] * 6, False)])
def test_xminigrid(moves, arrives):
    import xminigrid

    raw, params = xminigrid.make("MiniGrid-Empty-5x5", max_steps=6)
    raw_step = jax.jit(raw.step)

    def reset(key):
        timestep = jax.jit(raw.reset)(params, key)
        return timestep, timestep.observation

    def step(_, timestep, action):
        new = raw_step(params, timestep, action)
        return new, new.observation, new.reward, new.discount == 0, new.last() & (new.discount > 0)

    env = create("xminigrid", "MiniGrid-Empty-5x5", max_episode_steps=6)
    last, _ = compare(env, reset, step, jnp.array(moves))
    assert (last.terminated, last.reward > 0) == (arrives, arrives)
    assert not spaces.has_image(env.observation_space)


@needs("craftax")
def test_craftax_tells_its_time_limit_from_a_death():
    env = create("craftax", "Craftax-Classic-Symbolic-v1", max_timesteps=3)
    params = env.env.default_params.replace(max_timesteps=3)

    def reset(key):
        return env.env.reset(key, params)[::-1]

    def step(key, state, action):
        observation, state, reward, done, info = env.env.step(key, state, action, params)
        infos.append(info)
        return state, observation, reward, False, done

    infos = []
    last, ending = compare(env, reset, step, [jnp.int32(5)] * 3)
    assert last.truncated and ending.info["score"] == infos[-1]["score"]
    _, state = env.reset(jax.random.key(1))
    dying = state.replace(player_health=0 * state.player_health)
    assert env.step(jax.random.key(0), dying, jnp.int32(0))[3]


FILM_CARTPOLE_BALANCE = """
import jax
from runners.environments.suites.physics import Playground
from runners.experiment import cameras

env = Playground("CartpoleBalance")
cameras._prepare_drawing()
assert env.render(jax.device_get(env.reset(jax.random.key(0))[1])).std() > 0
"""


@needs("mujoco_playground")
@pytest.mark.skipif(not ctypes.util.find_library("EGL_mesa"), reason="It needs Mesa's EGL.")
def test_mujoco_draws_without_a_display_though_it_was_imported_first(monkeypatch):
    for name in ("MUJOCO_GL", "DISPLAY", "WAYLAND_DISPLAY"):
        monkeypatch.delenv(name, raising=False)
    result = support.run_python("-c", FILM_CARTPOLE_BALANCE)
    assert result.returncode == 0, result.stderr


def test_an_xland_task_without_a_ruleset_is_refused():
    pytest.importorskip("xminigrid")
    with pytest.raises(InputError, match="Give it a `ruleset`"):
        grid_games.XMiniGrid("XLand-MiniGrid-R1-9x9")
