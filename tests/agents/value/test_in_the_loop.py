"""Value agents and their replay inside whole runs, under both drivers."""

import dataclasses

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary

from agents.components.optimizers import Adam
from agents.components.schedules import LinearSchedule
from agents.replay import ReplayBuffer
from agents.settings import configurable
from agents.value.dqn import DQNAgent
from replay_memory import views
from runners.run_experiment import TrainRunner
from runners.support.errors import RunError
from tests import support
from tests.agents.value import parts

DRIVERS = ["host", "compiled"]
VECTOR = Box(-100, 100, (2,))


class Walk:
    """Action 1 goes one step forward. The walk ends at 3, and is cut short at time 5."""

    space = VECTOR

    def see(self, xp, time, position):
        return xp.asarray([time, position], xp.float32)

    def outcome(self, time, position):
        """Returns the reward, and whether the episode is terminated and truncated."""
        return position / 4, position == 3, time == 5


@dataclasses.dataclass
class OneState:
    space, terminates = VECTOR, False

    def see(self, xp, time, position):
        return xp.asarray([1, 0], xp.float32)

    def outcome(self, time, position):
        return 1.0, self.terminates & (time == 5), time == 5


class OneStateWithBothFlags(OneState):
    terminates = True


@dataclasses.dataclass
class RunsOutOfActions(Walk):
    last_time: int
    space = Dict({"observation": VECTOR, "action_mask": MultiBinary(2)})

    def see(self, xp, time, position):
        mask = xp.asarray([time < self.last_time, False])
        return {"observation": super().see(xp, time, position), "action_mask": mask}


class Host(gymnasium.Env):
    def __init__(self, rules):
        self.rules, self.observation_space, self.action_space = rules, rules.space, Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.at = 0, 0
        return self.rules.see(np, *self.at), {}

    def step(self, action):
        self.at = self.at[0] + 1, self.at[1] + int(action)
        return self.rules.see(np, *self.at), *self.rules.outcome(*self.at), {}


class Compiled:
    def __init__(self, rules):
        self.rules = rules

    def observation_space(self, params):
        return self.rules.space

    def action_space(self, params):
        return Discrete(2)

    def reset(self, key, params):
        return self.rules.see(jnp, 0, 0), jnp.zeros(2, jnp.int32)

    def step(self, key, state, action, params):
        state += jnp.stack([1, action])
        reward, terminated, truncated = self.rules.outcome(*state)
        info = {"final_observation": self.rules.see(jnp, *state)}
        state = jnp.where(terminated | truncated, 0, state)
        return self.rules.see(jnp, *state), state, reward, terminated, truncated, info


@configurable
class Probe(DQNAgent):
    """Every update moves the online network, so the target equals it only just after a copy."""

    def update(self, state, batch, key, step):
        state = state._replace(params=jax.tree.map(lambda leaf: leaf + 1e-3, state.params))
        state, losses, metrics = super().update(state, batch, key, step)
        copied = (state.params["head"]["bias"] == state.target_params["head"]["bias"]).all()
        return state, losses, {**metrics, "copied": 1.0 * copied, "epsilon": self.epsilon(step)}


def settings(rules, **own):
    return {
        "observation_space": rules.space,
        "action_space": Discrete(2),
        "network": parts.TABLE,
        **own,
    }


def probe(**own):
    periods = {"min_replay_history": 48, "update_period": 4, "target_update_period": 1000}
    replay = ReplayBuffer(replay_capacity=64, batch_size=2)
    return Probe(**settings(Walk, replay=replay, optimizer=Adam(), **{**periods, **own}))


def build(folder, agent, rules, driver, steps, iterations=1, num_envs=1):
    def environment():
        return Host(rules) if driver == "host" else Compiled(rules)

    counts = {"training_steps": steps, "num_iterations": iterations, "num_envs": num_envs}
    return TrainRunner(folder, lambda _: agent, environment, **counts)


def train(*arguments, **named):
    runner = build(*arguments, **named)
    runner.run_experiment()
    return runner


def totals(folder):
    """Returns the steps, updates and target copies of a run."""
    lines = support.read_log(folder)
    updates = np.diff([0] + [line["updates"] for line in lines])
    copies = sum(count * line["copied"] for count, line in zip(updates, lines, strict=True))
    return lines[-1]["env_steps"], lines[-1]["updates"], round(copies)


@pytest.mark.parametrize(("num_envs", "driver"), [(1, "compiled"), (3, "host"), (8, "compiled")])
def test_periods_count_steps_over_all_environments_and_across_a_resume(tmp_path, num_envs, driver):
    for iterations in (1, 2):
        train(tmp_path, probe(), Walk(), driver, 6024, iterations, num_envs)
    assert totals(tmp_path) == (48 + 12_000, 3000, 12)


def test_a_target_period_need_not_be_a_multiple_of_the_update_period(tmp_path):
    """There are also three updates at a time, which must not bring the copies closer together."""
    agent = probe(target_update_period=501, updates_per_period=3)
    train(tmp_path, agent, Walk(), "compiled", 48 + 10_020)
    assert totals(tmp_path) == (48 + 10_020, 3 * 2505, 20)


@pytest.mark.parametrize(
    ("edge", "driver", "num_envs"), [(2**31, "compiled", 1), (2**32, "host", 3)]
)
def test_the_clock_passes_the_limits_of_32_bits(tmp_path, monkeypatch, edge, driver, num_envs):
    steps = 1000 + -1000 % num_envs
    runner = build(tmp_path, probe(), Walk(), driver, edge - 100 + steps, 1, num_envs)
    run = runner.driver.run

    def jump_after_one_round(_, **options):
        monkeypatch.setattr(runner.driver, "run", run)
        episodes = run(1)
        runner.driver.step = edge - 100
        return episodes

    monkeypatch.setattr(runner.driver, "run", jump_after_one_round)
    runner.run_experiment()
    assert totals(tmp_path) == ({2**31: 2_147_484_548, 2**32: 4_294_968_198}[edge], 250, 1)
    assert support.read_log(tmp_path)[0]["epsilon"] == pytest.approx(0.01, rel=1e-4)
    ends = [episode["step"] for episode in support.read_log(tmp_path, "episodes")]
    assert ends == sorted(ends) and edge - 100 < ends[0] < edge < ends[-1]


def test_both_drivers_store_the_same_transitions(tmp_path):
    def stored(driver):
        runner = train(tmp_path / driver, probe(), Walk(), driver, 300, num_envs=3)
        return runner.driver.loop.buffer, jax.device_get(runner.driver.state.buffer_state)

    (ring, on_host), (_, compiled) = map(stored, DRIVERS)
    assert support.trees_equal(on_host, compiled)
    steps = jax.device_get(jax.jit(lambda state: views.newest(ring, state, 15))(compiled))
    time, position = np.moveaxis(steps.next_observation, -1, 0)
    moves = np.stack([np.ones_like(steps.action), steps.action], -1)
    np.testing.assert_array_equal(steps.next_observation, steps.observation + moves)
    np.testing.assert_array_equal(steps.reward, position / 4)
    np.testing.assert_array_equal(steps.terminated, position == 3)
    np.testing.assert_array_equal(steps.truncated, (time == 5) & (position < 3))
    assert steps.terminated.any() and steps.truncated.any()


_REPLAY = {
    "replay": ReplayBuffer(replay_capacity=600),
    "min_replay_history": 50,
    "update_period": 2,
    "target_update_period": 40,
}
_ONE_STATE = {
    "dqn": {**_REPLAY, "loss_type": "mse"},
    "rainbow": {**_REPLAY, "num_atoms": 13, "vmin": 0, "vmax": 12},
    "pqn": {"rollout_length": 4, "num_epochs": 4},
}


# Where the limit is an ending, V = 1 + 0.9 * 0.8 V = 3.57.
@pytest.mark.parametrize(
    ("name", "driver", "rules", "value"),
    [
        ("dqn", "host", OneState(), 10),
        ("dqn", "host", OneStateWithBothFlags(), 3.57),
        ("dqn", "compiled", OneStateWithBothFlags(), 3.57),
        ("rainbow", "compiled", OneState(), 10),
        ("pqn", "compiled", OneState(), 10),
    ],
)
def test_a_time_limit_is_not_learnt_as_an_ending(tmp_path, name, driver, rules, value):
    optimizer = Adam(learning_rate=LinearSchedule(start=0.1, steps=4000))
    agent = parts.make(name, **settings(rules, gamma=0.9, optimizer=optimizer, **_ONE_STATE[name]))
    runner = train(tmp_path, agent, rules, driver, 4000, num_envs=4)
    q = jax.jit(agent.q_values)(runner.driver.agent_state.params, np.float32([[1, 0]]))
    assert q.tolist()[0] == pytest.approx([value, value], abs=0.5)


@pytest.mark.parametrize("driver", DRIVERS)
def test_an_all_false_mask_on_a_live_state_is_an_error(tmp_path, driver):
    rules = RunsOutOfActions(last_time=3)
    agent = parts.make("pqn", **settings(rules, rollout_length=5))
    with pytest.raises(RunError, match="action_mask is all false at training step 3,"):
        train(tmp_path, agent, rules, driver, 10)


def test_an_all_false_mask_at_a_time_limit_is_no_error(tmp_path):
    rules = RunsOutOfActions(last_time=5)
    train(tmp_path, parts.make("pqn", **settings(rules, rollout_length=5)), rules, "host", 10)
    assert support.read_log(tmp_path)[0]["loss"] < 100
