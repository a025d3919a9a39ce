"""What an agent keeps of each step beside its reward. The strict environments show whose it is."""

import jax
import numpy as np
import pytest

import agents
from agents import InputError
from agents.running_statistics import RunningStatistics
from replay_memory import Ring, Step, views
from runners.formats import minari_files
from runners.formats.recordings import Trajectory
from runners.sweeps import jobs
from tests import support
from tests.doors import features, strict
from tests.runners import disturbances
from tests.runners.sweeps.planning import Planned

BASE = (
    *features.BASE,
    features.NO_EVALUATION,
    "create_agent.agent_name = @MeasuringDQN",
    "Runner.num_iterations = 1",
    "ReplayBuffer.replay_capacity = 256",
    "DQNAgent.gamma = 0.5",
)


class Measuring:
    def measure(self, before, step):
        return {
            "return": self.gamma * before["return"] + step.reward,
            "path": before["path"] + step.observation,
        }

    def update(self, state, batch, key, step):
        seen = state.running_statistics["return"]
        state, priorities, metrics = super().update(state, batch, key, step)
        return state, priorities, metrics | {f"last_{n}": agents.Max(x) for n, x in seen.items()}


@agents.configurable
class MeasuringDQN(Measuring, agents.DQNAgent):
    pass


@agents.configurable
class MeasuringPPO(Measuring, agents.PPOAgent):
    pass


@pytest.fixture(autouse=True)
def ledger(tmp_path, monkeypatch):
    monkeypatch.setenv(strict.LEDGER, str(tmp_path / "ledger"))


@pytest.fixture(scope="module")
def episodes():
    random, found = np.random.default_rng(0), []
    for length in random.integers(1, 6, 70):
        tag = random.integers(strict.TAGS) / strict.TAGS
        seen = np.float32([[tag, time * strict.TICK] for time in range(length + 1)])
        actions = random.integers(2, size=length)
        found.append(Trajectory(seen, actions, strict.pay(seen[:-1], actions), length % 2 == 0))
    return found


@pytest.fixture(scope="module")
def dataset(episodes, tmp_path_factory):
    folder = tmp_path_factory.mktemp("datasets") / "strict-v0"
    minari_files.write(folder, "strict-v0", strict.SEEN, strict.Strict.action_space, episodes)
    return str(folder)


def stored(state):
    """Returns each column's steps, of a ring that has dropped none."""
    state, ring = jax.tree.map(jax.numpy.asarray, jax.device_get(state)), Ring(length=1)
    rows, columns = np.arange(state.steps.rows), np.arange(len(state.size))
    steps = jax.device_get(
        jax.jit(views.steps, static_argnums=0)(ring, state, rows, columns[:, None])
    )
    return [jax.tree.map(lambda x, i=i: x[i, : state.size[i]], steps) for i in columns]


def check_statistics(totals, columns, gamma=0.5):
    values = {"return": [], "path": []}
    for steps in columns:
        total = path = 0
        for reward, seen, ended in zip(steps.reward, steps.observation, steps.ended, strict=True):
            total, path = gamma * total + reward, path + seen
            values["return"].append(total)
            values["path"].append(path)
            total, path = (0, 0) if ended else (total, path)
    for name, own in values.items():
        wanted = len(own), np.mean(own, 0), np.var(own, 0), np.min(own, 0), np.max(own, 0)
        for field, value in zip(("count", "mean", "variance", "min", "max"), wanted, strict=True):
            np.testing.assert_allclose(totals[name][field], value, rtol=1e-4, err_msg=field)


def totals_of(runner, owner=""):
    return runner.driver.state.running_statistics[owner].totals


@pytest.mark.parametrize(
    "bindings",
    [(features.WRAPPED,), (features.JAX, features.TWO_DEVICES)],
    ids=["steps that only reset", "two devices"],
)
def test_a_learner_reads_the_statistics_of_all_steps_so_far(bindings, tmp_path):
    runner = support.train(tmp_path / "run", *BASE, *bindings)
    check_statistics(totals_of(runner), stored(runner.driver.state.buffer_state))
    (line,) = support.read_log(tmp_path / "run")
    assert line["last_count"] == 48 and line["last_max"] == totals_of(runner)["return"]["max"]
    assert list(runner.driver.agent_state.counters) == ["target_age"]


def test_a_wrapped_rollout_resumes_exactly(tmp_path):
    own = "create_agent.agent_name = @MeasuringPPO", "create_agent.reward_signals = [@Extrinsic()]"
    runner = support.build(tmp_path / "whole", *BASE, *features.PPO, *own)
    runner.run_experiment()
    whole = disturbances.outcome(runner)
    runner.base_dir = tmp_path / "parts"
    disturbances.interrupt(runner, 14)
    runner.run_experiment()
    assert disturbances.outcome(runner) == whole and whole["metrics"][0]["last_count"] == 48


def test_prefilled_steps_count(dataset, tmp_path):
    own = f"Demonstrations.source = {dataset!r}", "Demonstrations.max_episodes = 9"
    own += "Demonstrations.prefill_replay = True", "Runner.num_envs = 1"
    runner = support.train(tmp_path / "run", *BASE, *own)
    check_statistics(totals_of(runner), stored(runner.driver.state.buffer_state))


def test_each_run_of_an_offline_batch_measures_the_dataset_with_its_own_gamma(dataset, tmp_path):
    own = "create_runner.schedule = 'offline'", f"OfflineRunner.dataset = {dataset!r}"
    own += ("Runner.evaluation_episodes = 0",)
    planned = Planned(tmp_path, (*BASE, *own), ["DQNAgent.gamma=[0.25, 0.75]"], 1)
    (job,) = planned.jobs([], workers=1, memory=1e9)
    job.log.parent.mkdir(parents=True, exist_ok=True)
    assert not jobs.run_job(job)
    runner = support.build(tmp_path / "alone", *BASE, *own)
    for run, gamma in zip(job.runs, (0.25, 0.75), strict=True):
        totals = disturbances.saved_state(tmp_path / run.name, runner)["loop"].running_statistics
        check_statistics(totals[""].totals, stored(runner.driver.loop.rows), gamma)
        assert (
            support.read_log(tmp_path / run.name)[0]["last_max"]
            == totals[""].totals["return"]["max"]
        )


def test_a_teams_learner_measures_its_own_steps(tmp_path):
    own = "Runner.create_environment_fn = @StrictGame", "second/Player.shares_with = 'first'"
    runner = support.train(tmp_path / "run", *BASE, *own)
    ring = runner.driver.state.buffer_state.solo["first"]
    check_statistics(totals_of(runner, "first"), stored(ring))
    assert support.read_log(tmp_path / "run")[0]["last_count/first"] == ring.size.sum()


def test_a_restarted_environment_starts_from_zeros(tmp_path):
    loop = support.build(tmp_path / "run", *BASE).driver.loop
    agent_state, state = jax.tree.map(lambda like: np.ones(like.shape, like.dtype), loop.shapes)
    inputs = state.pending.stack, np.array([False, True]), np.zeros(3, np.uint32)
    after = jax.jit(loop.restart)(agent_state.params, state, *inputs).running_statistics[""]
    assert after.latest["return"].tolist() == [1, 0] and after.totals["return"]["count"] == 1


@pytest.mark.parametrize(
    ("measure", "message"),
    [
        (lambda before, step: {"a": step.reward.sum()}, r"gives 'a' the shape \(\)"),
        (lambda before, step: {"a": before["b"]}, r"reads before\['b'\], but returns only \['a'\]"),
        (lambda before, step: step.reward, "must return a dict"),
    ],
)
def test_a_wrong_measure_is_refused(measure, message, monkeypatch):
    monkeypatch.setattr(MeasuringDQN, "measure", staticmethod(measure))
    agent = MeasuringDQN(observation_space=strict.SEEN, action_space=strict.Strict.action_space)
    with pytest.raises(InputError, match=message):
        RunningStatistics.empty(agent, Step(*np.zeros((6, 2))))
