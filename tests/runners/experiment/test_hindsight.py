import contextlib
import dataclasses

import gin
import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete
from gymnasium.vector import SyncVectorEnv

from agents import Hindsight, InputError, ReplayBuffer, load_policy
from replay_memory import Step
from runners.environments.tasks import BitFlip
from runners.formats import minari_files
from runners.formats.recordings import Trajectory
from runners.train import train
from tests import support
from tests.agents.value import parts

NUMBER = Box(-np.inf, np.inf, (1,))
GOALS = Dict(achieved_goal=NUMBER, desired_goal=NUMBER)


@gin.configurable(module="hindsight")
def reached(achieved, desired):
    return (achieved == desired).all()


@gin.configurable(module="hindsight")
def cost(achieved, desired):
    return reached(achieved, desired) - 1.0


def drawn(hindsight, lengths, capacity, terminates=False, size=20_000, **settings):
    """In column c, step t of episode e has the achieved goal 100,000 c + 100 e + t."""
    replay = ReplayBuffer(replay_capacity=capacity, hindsight=hindsight)
    agent = parts.make("dqn", observation_space=GOALS, replay=replay, gamma=0.5, **settings)
    now = np.array([100 * e + t for e, length in enumerate(lengths) for t in range(length)], "f")
    is_last = np.append(np.diff(now) > 1, False)[:, None].repeat(2, 1)
    now = now[:, None, None] + np.array([[0], [100_000]], "f")
    seen = [{"achieved_goal": own, "desired_goal": -np.ones_like(own)} for own in (now, now + 1)]
    flags = is_last & terminates, is_last & (not terminates)
    steps = Step(
        seen[0], np.zeros(is_last.shape, "i"), -np.ones(is_last.shape, "f"), *flags, seen[1]
    )
    ring = agent.memory.buffer(2, 1)
    rows = ring.init(jax.tree.map(lambda leaf: leaf[0], steps))
    rows = jax.jit(ring.extend)(rows, steps, np.ones_like(is_last))
    batch = jax.device_get(agent.memory.sample(agent, ring, rows, jax.random.key(0), size))
    assert np.array_equal(batch.observation["desired_goal"], batch.next_observation["desired_goal"])
    return batch, batch.observation["achieved_goal"][:, 0], batch.observation["desired_goal"][:, 0]


def test_future_includes_the_next_goal_and_relabels_four_fifths():
    batch, now, goal = drawn(Hindsight(reward_fn=cost), [50] * 4, 1_000)
    is_new = goal >= 0
    assert is_new.mean() == pytest.approx(0.8, abs=0.01)
    assert (batch.reward[is_new] == 0).mean() == pytest.approx(0.09, abs=0.006)
    assert np.array_equal(batch.reward == 0, goal == now + 1)
    assert (batch.discount == 0.5).all()


@pytest.mark.parametrize("strategy", ["future", "final", "episode"])
def test_goals_are_exactly_the_stored_ones_of_the_same_episode(strategy):
    """The ring has gone round, and holds 2 of 5 steps of an episode, 1, 4, and an unfinished 3."""
    hindsight = Hindsight(reward_fn=cost, strategy=strategy, ratio=1.0)
    _, now, goal = drawn(hindsight, [9, 7, 5, 1, 4, 3], 26, size=2_000)
    held = [range(203, 205), range(300, 301), range(400, 404), range(500, 503)]
    choices = {
        "future": lambda step, steps: range(step, steps.stop),
        "final": lambda step, steps: steps[-1:],
        "episode": lambda step, steps: steps,
    }
    assert set(zip(now, goal, strict=True)) == {
        (column + step, column + other + 1)
        for column in (0, 100_000)
        for steps in held
        for step in steps
        for other in choices[strategy](step, steps)
    }


def test_reaching_the_new_goal_terminates_and_so_does_any_other_cause():
    hindsight = Hindsight(reward_fn=cost, terminated_fn=reached, strategy="episode", ratio=1.0)
    batch, now, goal = drawn(hindsight, [3, 3, 1], 100, terminates=True, size=500, future_steps=2)
    assert np.array_equal(batch.discount == 0, (goal == now + 1) | (now % 100 == 2))
    assert np.array_equal(batch.future.observation["desired_goal"][:, 1, 0], goal)
    is_valid = batch.future.valid[:, 1]
    assert np.array_equal((batch.future.reward[:, 1] == 0)[is_valid], (goal == now + 2)[is_valid])


BITS = (
    *(*support.TINY_DQN, "create_gym_environment.environment_name = 'BitFlip-v0'"),
    *("create_gym_environment.bits = 3", "ReplayBuffer.hindsight = @Hindsight()"),
    "create_runner.schedule = 'continuous_train'",
)
IN_JAX = "Hindsight.reward_fn = @cost", "Hindsight.terminated_fn = @reached"


def test_the_environments_methods_give_the_run_of_jax_functions_and_resume_exactly(tmp_path):
    whole = support.train(tmp_path / "whole", *BITS, *IN_JAX).driver.agent_state
    support.train(tmp_path / "parts", *BITS, "Runner.num_iterations = 1")
    resumed = support.train(tmp_path / "parts", *BITS, "Runner.worker_processes = True")
    parts.assert_close(resumed.driver.agent_state, whole)
    assert support.trees_equal(
        support.train(tmp_path / "host", *BITS).driver.states(), resumed.driver.states()
    )
    assert load_policy(tmp_path / "whole").agent.replay.hindsight.reward_fn.name == "cost"


class OneAtATime(BitFlip):
    def compute_terminated(self, achieved_goal, desired_goal, info):
        return bool((achieved_goal == desired_goal).all())


class ReadsInfo(BitFlip):
    def compute_reward(self, achieved_goal, desired_goal, info):
        return info["distance"]


def from_python(folder, environment, hindsight=None, agent="sac", **settings):
    replay = ReplayBuffer(replay_capacity=64, batch_size=4, hindsight=hindsight or Hindsight())
    own = {"min_replay_history": 16, "evaluation_episodes": 0, "num_envs": 2, **settings}
    small = ["MLP.hidden_sizes = (4,)"]
    return train(
        agent, environment, steps=32, base_dir=folder, replay=replay, gin_bindings=small, **own
    )


def test_a_method_that_takes_no_batch_is_called_for_each_row(tmp_path):
    batch = from_python(tmp_path, lambda: OneAtATime(3)).sample(64)
    after = batch.next_observation
    is_reached = (after["achieved_goal"] == after["desired_goal"]).all(1)
    assert 0 < is_reached.mean() < 1
    assert np.array_equal(batch.reward, is_reached - 1.0)
    assert np.array_equal(batch.discount == 0, is_reached)


@dataclasses.dataclass(frozen=True)
class Counter:
    """A JAX environment that counts to five, and never reaches its goal."""

    def observation_space(self, params):
        return GOALS

    def action_space(self, params):
        return Discrete(2)

    def reset(self, key, params):
        return self.observe(jnp.zeros(1)), jnp.zeros(1)

    def step(self, key, state, action, params):
        is_over, info = state[0] == 4, {"final_observation": self.observe(state + 1)}
        state = jnp.where(is_over, 0, state + 1)
        return self.observe(state), state, -1.0, False, is_over, info

    def observe(self, state):
        return {"achieved_goal": state, "desired_goal": -jnp.ones(1)}


def test_the_compiled_driver_takes_a_jax_function(tmp_path):
    hindsight = Hindsight(reward_fn=cost, strategy="final", ratio=1.0)
    batch = from_python(tmp_path, Counter, hindsight).sample(64)
    assert set(batch.observation["desired_goal"].ravel()) == {1, 5}
    assert (batch.reward == 0).any()


class Bonus(gymnasium.Wrapper):
    def step(self, action):
        observation, reward, *rest = super().step(action)
        return observation, reward + 0.5 * (reward < 0), *rest


class Endless(gymnasium.Wrapper):
    def step(self, action):
        observation, reward, _, *rest = super().step(action)
        return observation, reward, False, *rest


class Costly(BitFlip):
    """From its step number `onset` on, a failed episode's last step costs more."""

    onset = taken = 0

    def step(self, action):
        observation, _, terminated, truncated, info = super().step(action)
        self.taken += 1
        info["cost"] = 0.25 * (truncated and not terminated and self.taken > self.onset)
        reward = self.compute_reward(self._row, self._goal, info)
        return observation, reward, terminated, truncated, info

    def compute_reward(self, achieved_goal, desired_goal, info):
        return super().compute_reward(achieved_goal, desired_goal, info) - info.get("cost", 0)


def scaled():
    return gymnasium.wrappers.TransformReward(BitFlip(3), abs)


@pytest.mark.parametrize(
    ("environment", "settings", "message"),
    [
        (Counter, {}, "Bind Hindsight.reward_fn to a JAX function"),
        ("CartPole-v1", {}, "needs a Dict observation with the keys"),
        (ReadsInfo, {}, "gives it an empty info"),
        (scaled, {}, "earned 1, but compute_reward"),
        (lambda: Bonus(BitFlip(3)), {}, "earned -0.5, but compute_reward"),
        (lambda: SyncVectorEnv([lambda: BitFlip(3), scaled]), {}, "earned 1, but"),
        (lambda: Costly(3), {}, "earned -1.25, but"),
        (scaled, {"hindsight": Hindsight(reward_fn=cost)}, "earned 1, but"),
        (Counter, {"hindsight": Hindsight(reward_fn=reached)}, "earned -1, but"),
        (lambda: Endless(BitFlip(3)), {}, "An episode went on"),
        (BitFlip, {"hindsight": Hindsight(reward_fn=np.equal)}, "JAX cannot trace"),
        (BitFlip, {"hindsight": Hindsight(reward_fn=jnp.equal)}, "Return one number"),
        (BitFlip, {"agent": "rainbow"}, "update_horizon = 1 and replay_scheme = 'uniform'"),
        (BitFlip, {"recurrent": "gru", "stack_size": 2}, "recurrent = None and stack_size = 1"),
    ],
)
def test_what_would_be_wrong_is_refused(environment, settings, message, tmp_path):
    with pytest.raises(InputError, match=message):
        from_python(tmp_path / "run", environment, **settings)
    assert not (tmp_path / "run").exists()


def late_cost():
    env = Costly(3)
    env.onset = 230
    return env


@pytest.mark.parametrize("workers", [False, True])
def test_a_cost_that_appears_later_stops_the_run_before_it_is_saved(tmp_path, workers):
    length = "Runner.num_iterations = 10", "Runner.training_steps = 24"
    own = *BITS, *length, f"Runner.worker_processes = {workers}"
    with pytest.raises(InputError, match=r"earned -1\.25, but"):
        support.build(tmp_path, *own, create_environment_fn=late_cost).run_experiment()

    returns = [line["return"] for line in support.read_log(tmp_path, "episodes")]
    assert returns and all(own % 1 == 0 for own in returns)


class OnTheEdge(gymnasium.Env):
    """Lands nearer to the threshold than 32 bits can tell, and gets a new goal at every step."""

    observation_space = Dict(dict.fromkeys(GOALS, Box(-9, 9, (1,), np.float64)))
    action_space = Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.observe(np.zeros(1)), {}

    def step(self, action):
        achieved = self.goal + 0.05 + self.np_random.normal(0, 1e-9, 1)
        reward = self.compute_reward(achieved, self.goal, {})
        return self.observe(achieved), reward, False, True, {}

    def observe(self, achieved):
        self.goal = self.np_random.uniform(1, 2, 1)
        return {"achieved_goal": achieved, "desired_goal": self.goal}

    def compute_reward(self, achieved_goal, desired_goal, info):
        return -1.0 * (np.abs(achieved_goal - desired_goal)[..., 0] > 0.05)


TINY = {"agent": "dqn", "update_horizon": 1}


def in_a_wrapped_vector():
    return gymnasium.vector.VectorWrapper(SyncVectorEnv([lambda: BitFlip(3)] * 2))


@pytest.mark.parametrize(
    ("environment", "settings"),
    [
        (OnTheEdge, {}),
        (in_a_wrapped_vector, {}),
        (lambda: gymnasium.wrappers.ClipReward(BitFlip(3), -1, 1), {}),
        (lambda: Costly(3), {"clip_rewards": True}),
    ],
)
def test_rewards_that_agree_are_not_refused(environment, settings, tmp_path):
    assert from_python(tmp_path, environment, **TINY, **settings).env_steps >= 32


@pytest.mark.parametrize("last_reward", [-1.0, -2.0])
def test_a_datasets_rewards_are_compared_too(tmp_path, monkeypatch, last_reward):
    seen = {"achieved_goal": np.zeros((4, 1), "f"), "desired_goal": np.ones((4, 1), "f")}
    rewards = np.array([[-1, -1, -1], [-1, -1, last_reward]])
    episodes = [Trajectory(seen, np.zeros(3, int), own, False) for own in rewards]
    minari_files.write(tmp_path / "goals/a-v0", "goals/a-v0", GOALS, Discrete(2), episodes)
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    own = *(line for line in BITS if "create_" not in line), "create_agent.agent_name = 'dqn'"
    own += *IN_JAX, "create_runner.schedule = 'offline'", "OfflineRunner.dataset = 'goals/a-v0'"
    refusal = pytest.raises(InputError, match="earned -2, but")
    with refusal if last_reward == -2 else contextlib.nullcontext():
        assert support.build(tmp_path / "run", *own).driver.loop.is_offline
