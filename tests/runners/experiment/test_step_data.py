"""What an agent keeps of each step beside its reward. The strict environments show whose it is."""

import functools

import gymnasium
import jax
import numpy as np
import pytest
from gymnasium.vector import AutoresetMode, SyncVectorEnv

import agents
from agents import InputError
from agents.running_statistics import RunningStatistics
from replay_memory import Ring, Step, views
from runners.core.time_step import TimeStep
from runners.environments.factories import EnvironmentBuilder, find_info_shapes
from runners.evaluate import evaluate
from runners.formats import minari_files
from runners.formats.recordings import Trajectory
from runners.record import record
from runners.sweeps import jobs
from tests import support
from tests.doors import features, strict
from tests.runners import disturbances
from tests.runners.sweeps.planning import Planned

KEYS = "cost", "at/seen"
SHAPES = {"cost": (), "at/seen": (2,)}
COSTS = "Runner.create_environment_fn = @StrictCosts"
JAX_COSTS = "Runner.create_environment_fn = @StrictJaxCosts"
NO_KEYS = "DQNAgent.info_keys = []"
BASE = (
    *features.BASE,
    features.NO_EVALUATION,
    "create_agent.agent_name = @MeasuringDQN",
    "Runner.num_iterations = 1",
    "ReplayBuffer.replay_capacity = 256",
    "DQNAgent.gamma = 0.5",
    COSTS,
    f"DQNAgent.info_keys = {KEYS}",
    f"PPOAgent.info_keys = {KEYS}",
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
    future_steps: int = 2

    def update(self, state, batch, key, step):
        state, priorities, metrics = super().update(state, batch, key, step)
        if self.info_keys:
            future = batch.future
            later = future.info["cost"][:, 1] - strict.cost(
                future.observation[:, 0], future.action[:, 1]
            )
            wrong = info_error(batch) + abs(later * future.valid[:, 1]).max()
            metrics["info_error"] = agents.Max(wrong)
        return state, priorities, metrics


@agents.configurable
class MeasuringPPO(Measuring, agents.PPOAgent):
    def prepare(self, state, rollout):
        wrong = info_error(rollout) + info_error(views.of_rollout(rollout, 1.0, 0))
        # A NaN ends the run with an error.
        return super().prepare(state, rollout._replace(reward=rollout.reward / (wrong == 0)))


def info_error(steps):
    of_cost = steps.info["cost"] - strict.cost(steps.observation, steps.action)
    return abs(of_cost).max() + abs(steps.info["at/seen"] - steps.observation).max()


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
        info = {"cost": strict.cost(seen[:-1], actions), "at/seen": seen[:-1]}
        found.append(
            Trajectory(seen, actions, strict.pay(seen[:-1], actions), length % 2 == 0, info)
        )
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


def check_info(runner, line):
    """What was stored and drawn must be each step's own. Returns the whole episodes' costs."""
    columns, sums = stored(runner.driver.state.buffer_state), []
    assert line["info_error"] == 0
    for steps in columns:
        assert info_error(steps) == 0 and steps.info["cost"].dtype == np.float32
        sums += map(sum, np.split(steps.info["cost"], np.flatnonzero(steps.ended) + 1)[:-1])
    return sums


def totals_of(runner, owner=""):
    return runner.driver.state.running_statistics[owner].totals


@pytest.mark.parametrize(
    "bindings",
    [
        (features.WRAPPED, "StrictWrappedVector.member = @StrictCosts", "Runner.overlap = True"),
        (JAX_COSTS, features.TWO_DEVICES),
    ],
    ids=["overlap, and steps that only reset", "two devices"],
)
def test_a_learner_reads_each_steps_info_and_the_statistics_of_all_so_far(bindings, tmp_path):
    runner = support.train(tmp_path / "run", *BASE, *bindings)
    check_statistics(totals_of(runner), stored(runner.driver.state.buffer_state))
    (line,) = support.read_log(tmp_path / "run")
    assert line["last_count"] == 48 and line["last_max"] == totals_of(runner)["return"]["max"]
    assert list(runner.driver.agent_state.counters) == ["target_age"]
    assert line["train_cost_sum"] == pytest.approx(np.mean(check_info(runner, line)))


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
    with pytest.raises(InputError, match="'paid', which is not in the info of any episode"):
        support.build(tmp_path / "run", *BASE, *own, "DQNAgent.info_keys = ['paid']")
    runner = support.train(tmp_path / "run", *BASE, *own)
    check_statistics(totals_of(runner), stored(runner.driver.state.buffer_state))
    assert len(check_info(runner, support.read_log(tmp_path / "run")[0])) > 9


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
        assert support.read_log(tmp_path / run.name)[0]["info_error"] == 0
        assert (
            support.read_log(tmp_path / run.name)[0]["last_max"]
            == totals[""].totals["return"]["max"]
        )


def test_a_teams_learner_measures_its_own_steps(tmp_path):
    own = "Runner.create_environment_fn = @StrictGame", "second/Player.shares_with = 'first'"
    with pytest.raises(InputError, match=r"first's MeasuringDQN\.info_keys is for one agent"):
        support.build(tmp_path / "run", *BASE, *own)
    runner = support.train(tmp_path / "run", *BASE, *own, NO_KEYS)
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


class Saving(strict.StrictCosts):
    def snapshot(self):
        return np.float32([self.tag, self.time]).tobytes()

    def restore(self, data):
        self.tag, self.time = map(int, np.frombuffer(data, np.float32))


def vector(mode):
    return SyncVectorEnv([strict.StrictCosts] * 2, autoreset_mode=mode)


@pytest.mark.parametrize(
    ("factory", "in_workers"),
    [
        (Saving, False),
        (strict.StrictCosts, True),
        *((functools.partial(vector, mode), False) for mode in AutoresetMode),
        (lambda: strict.StrictWrappedVector("SAME_STEP", strict.StrictCosts), False),
    ],
    ids=["with snapshots", "in a worker", *(mode.name for mode in AutoresetMode), "wrapped"],
)
def test_host_environments_give_each_steps_own_info_and_sum_it_across_a_resume(
    factory, in_workers, request
):
    builder = EnvironmentBuilder(factory, in_workers, envs_per_worker=2)
    request.addfinalizer(builder.close)
    first = builder.open()
    assert find_info_shapes(first, KEYS, are_needed=True) == SHAPES
    limit = 5 if getattr(first, "resets_singly", True) else None
    members = builder.host_environments(first, 2, limit, builder.spec_of(first)[:2], SHAPES)
    info = {key: np.ones((2, *shape), "f4") for key, shape in SHAPES.items()}
    result = TimeStep(np.zeros(2, "f4"), *np.zeros((2, 2), bool), *np.zeros((2, 2, 2), "f4"), info)
    seen, sums, count = members.start([1]), np.zeros(2), 0
    for actions in np.random.default_rng(0).integers(2, size=(30, 2)):
        episodes = members.step_into(result, actions)
        assert info_error(Step(seen, actions, *[None] * 4, info=info)) == 0
        sums += info["cost"]
        for episode in episodes:
            assert episode.info["cost_sum"] == sums[episode.env]
            sums[episode.env], count = 0, count + 1
        seen, restarted = members.restore([1], members.snapshot())
        assert not restarted.any()
    assert count > 10


def test_a_policy_is_recorded_with_its_keys_and_plays_without_them(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    own = "create_runner.schedule = 'continuous_train_and_eval'", "DQNAgent.epsilon_eval = 0.5"
    support.train(run := tmp_path / "run", *BASE, *own, "Runner.training_steps = 2")
    assert support.read_log(run)[0]["eval_cost_sum"] > 0

    folder, _ = record(run, "costs-v0", episodes=3, epsilon=1.0)
    for episode in minari_files.read(folder / "data", "it", info_keys=KEYS).episodes:
        steps = Step(episode.observations[:-1], episode.actions, *[None] * 4, info=episode.info)
        assert info_error(steps) == 0
    assert len(evaluate(run, 2)["cost_sums"]) == 2
    without = evaluate(run, 2, gin_bindings=["Runner.create_environment_fn = @Strict"])
    assert "cost_sums" not in without and "gives no info['cost']" in capsys.readouterr().err


class Changing(gymnasium.Wrapper):
    def step(self, action):
        *results, info = self.env.step(action)
        return *results, info | {"name": "text", "growing": np.zeros(self.env.time + 1)}


@pytest.mark.parametrize("source", [COSTS, JAX_COSTS, "dataset"])
def test_a_misspelt_key_is_refused_with_those_that_there_are(source, dataset, tmp_path):
    offline = "create_runner.schedule = 'offline'", f"OfflineRunner.dataset = {dataset!r}"
    own = offline if source == "dataset" else [source]
    message = r"names 'costs', which .* keys there are 'at/seen', 'cost'.* Did you mean 'cost'\?"
    with pytest.raises(InputError, match=message):
        support.build(tmp_path / "run", *BASE, *own, "DQNAgent.info_keys = ['costs']")


@pytest.mark.parametrize(
    ("key", "message"), [("name", "that entry is 'text'"), ("growing", r"but it had \(2,\) before")]
)
def test_an_entry_that_is_no_array_of_one_shape_is_refused(key, message):
    builder = EnvironmentBuilder(lambda: Changing(strict.Strict()))
    first = builder.open()
    with pytest.raises(InputError, match=message):
        shapes = find_info_shapes(first, [key], are_needed=True)
        members = builder.host_environments(first, 1, None, builder.spec_of(first)[:2], shapes)
        seen = members.start([0])
        for _ in range(2):
            support.step(members, seen, np.zeros(1, int))
