"""One run on 2 and on 8 logical devices."""

import importlib.metadata
import re

import gymnasium
import jax
import numpy as np
import pytest

from agents import load_policy
from agents.agent import AGENTS
from agents.errors import InputError
from benchmarks.imitation import record_script
from replay_memory import Ring, Step, sampling, views
from replay_memory.dataset import DatasetBuilder, divide
from replay_memory.devices import Devices
from runners.core import error_flags
from runners.experiment.building import devices
from runners.support.errors import RunError
from runners.support.hosts import Hosts
from runners.sweep import sweep
from tests import support
from tests.agents.test_contract import bindings_for
from tests.runners import disturbances

EIGHT = (
    "Runner.num_envs = 8",
    "Runner.training_steps = 64",
    "Runner.num_iterations = 2",
    "ReplayBuffer.replay_capacity = 1_000",
    "ReplayBuffer.batch_size = 32",
)
PRIORITIZED = "DQNAgent.replay_scheme = 'prioritized'"
ROLLOUT = "rollout_length = 14", "minibatch_size = 56"
USUAL = {"rainbow": 8, "ppo": 8, "crossq": 2, "r2d2": 2}


def settings(name, count, *own):
    return *bindings_for(name, "compiled"), *EIGHT, f"Runner.num_devices = {count}", *own


def pytest_generate_tests(metafunc):
    if "name" in metafunc.fixturenames:
        built_in = [name for name, cls in AGENTS.items() if cls.__module__.startswith("agents.")]
        is_whole = metafunc.config.getoption("--full-matrix")
        cases = dict.fromkeys(built_in, 2) | USUAL if is_whole else USUAL
        metafunc.parametrize(("name", "count"), cases.items())


def are_close(first, second):
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, 1e-5, 1e-5), first, second)


def test_an_update_is_the_one_device_update_on_the_joined_batch(tmp_path, monkeypatch, name, count):
    cls, seen = AGENTS[name], []
    update = cls.update

    def watched(agent, state, batch, key, step):
        result = update(agent, state, batch, key, step)
        inputs = state, batch, jax.random.key_data(key), step
        jax.debug.callback(lambda *own: seen.append(jax.tree.map(np.array, own)), inputs, result)
        return result

    monkeypatch.setattr(cls, "update", watched)
    runner = support.train(tmp_path, *settings(name, count))

    (state, batch, key, step), result = seen[-1]
    alone = jax.jit(update, static_argnums=0)
    are_close(alone(runner.agent, state, batch, jax.random.wrap_key_data(key), step), result)
    for leaf in jax.tree.leaves(runner.driver.agent_state):
        copies = [np.array(shard.data).tobytes() for shard in leaf.addressable_shards]
        assert copies == [np.array(leaf).tobytes()] * count


def test_with_whole_rollouts_as_batches_the_run_is_that_of_one_device(tmp_path):
    own = "PPOAgent.minibatch_size = None", "PPOAgent.target_kl = 1e-4", "Adam.learning_rate = 0.01"
    runs = [support.train(tmp_path / str(n), *settings("ppo", n, *own)) for n in (1, 2)]

    are_close(*(run.driver.agent_state for run in runs))
    one, two = (support.read_log(run.base_dir) for run in runs)
    assert one[-1]["updates"] == two[-1]["updates"] < 4
    assert two[-1] == pytest.approx(one[-1], abs=1e-4)


@pytest.mark.parametrize("agent", ["dqn", "pqn", "ppo"])
def test_each_device_holds_and_multiplies_only_its_share(tmp_path, agent):
    own = PRIORITIZED, "MLP.hidden_sizes = (24,)", "ReplayBuffer.batch_size = 56"
    own = (*own, *(f"{cls}Agent.{field}" for cls in ("PQN", "PPO") for field in ROLLOUT))
    driver = support.build(tmp_path, *settings(agent, 8, *own)).driver
    driver.start(driver.loop.init_agent(jax.random.key(0)), [0])
    states, counters = (driver.agent_state, driver.state, driver.world), np.zeros((2048, 3), "u4")
    numbers = driver.loop.numbers
    text = (
        driver.chunks.compiled.lower(states[0], states[1:], numbers, (), counters, 4, None, None)
        .compile()
        .as_text()
    )

    for leaf in jax.tree.leaves((driver.state.buffer_state.observations, driver.world.episodes)):
        assert leaf.addressable_shards[0].data.size * 8 == leaf.size
    assert not re.findall(r" (?:all-gather|all-to-all|collective-permute)\(", text)
    assert "f32[7,24]" in text and "f32[56,24]" not in text and "f32[8,24]" not in text


def test_the_command_makes_its_devices_resumes_exactly_and_leaves_an_ordinary_policy(tmp_path):
    own = *support.TINY_DQN, support.COMPILED, PRIORITIZED, *EIGHT, "Runner.num_devices = 2"
    whole = support.train(tmp_path / "whole", *own)
    support.train(tmp_path / "parts", *own, "Runner.num_iterations = 1")
    flags = f"--base_dir={tmp_path / 'parts'}", *support.binding_flags(*own)
    result = support.run_python("-m", "runners.train", *flags)

    assert result.returncode == 0, result.stderr
    ends = [disturbances.saved_state(tmp_path / name, whole) for name in ("whole", "parts")]
    assert support.trees_equal(*ends)
    assert support.read_log(tmp_path / "parts") == support.read_log(tmp_path / "whole")
    assert load_policy(tmp_path / "parts").act(np.zeros(4)) in (0, 1)


def test_the_first_error_of_any_device_is_kept():
    flags = np.array([[0, 0, 0], [1, 1, 2], [3, 0, 9], [2, 0, 9]], np.uint32)
    assert error_flags.earliest(flags).tolist() == [2, 0, 9]
    assert not error_flags.earliest(flags[:1]).any()


def test_a_nan_on_the_second_device_stops_the_run(tmp_path):
    driver = support.build(tmp_path, *settings("dqn", 2)).driver
    driver.start(driver.loop.init_agent(jax.random.key(0)), [0])
    spoil = lambda leaf: leaf.at[-1].set(np.nan) if leaf.dtype == np.float32 else leaf  # noqa: E731
    driver.world = jax.tree.map(spoil, driver.world)
    with pytest.raises(RunError, match="observation is NaN or infinite at training step 8"):
        driver.run(16)


def test_each_device_draws_its_own_steps_with_weights_of_the_whole_ring():
    ring = Ring(length=16, columns=2, prioritized=True, devices=Devices(2))
    flags, rows = np.zeros((4, 2), bool), np.arange(8, dtype="f").reshape(2, 4).T
    steps = Step(rows, rows, rows, flags, flags, rows + 1)

    def draw(own, state):
        first = sampling.Selection(np.zeros(1, int), np.zeros(1, int), None)
        state = sampling.set_priorities(own, state, first, 1 + 4 * state.steps.data.reward[0] / 4)
        chosen = sampling.prioritized(own, state, jax.random.key(0), 64, 1.0)
        return views.transitions(own, state, chosen, 1.0)

    state = ring.extend(ring.init(jax.tree.map(lambda x: x[0], steps)), steps, ~flags)
    batch = jax.jit(lambda state: ring.on_each_device(draw, state))(state)
    # The first device has the priorities 1, 1, 1, 1 and the second 5, 1, 1, 1.
    assert np.bincount(np.int32(batch.reward)).tolist() == [8, 8, 8, 8, 20, 4, 4, 4]
    np.testing.assert_allclose(
        batch.weight, np.array([0.5] * 4 + [0.2, 1, 1, 1])[np.int32(batch.reward)]
    )


def test_a_dataset_is_divided_between_episodes():
    lengths = 5, 2, 2, 3
    builder, start = DatasetBuilder(np.float32(0), np.float32(0), divide(lengths, 3)), 0
    for length in lengths:
        numbers = np.arange(start, start + length + 1)
        builder.add(numbers, numbers[:-1], numbers[:-1], terminated=True)
        start += length
    rows = builder.finish()

    assert rows.size.tolist() == [5, 2, 5]
    for column, expected in enumerate([range(5), range(5, 7), range(7, 12)]):
        steps = views.steps(Ring(length=9, columns=3), rows, np.arange(len(expected)), column)
        assert steps.observation.tolist() == steps.reward.tolist() == list(expected)
        assert (steps.next_observation == steps.observation + 1).all() and steps.terminated[-1]


def test_an_offline_run_divides_its_dataset(tmp_path):
    env = gymnasium.make("CartPole-v1")
    record_script(str(tmp_path / "data-v0"), env, lambda _: env.action_space.sample(), 5)
    own = (
        *support.TINY_DQN,
        PRIORITIZED,
        "create_runner.schedule = 'offline'",
        f"OfflineRunner.dataset = {str(tmp_path / 'data-v0')!r}",
        "DQNAgent.normalize_observations = True",
        "Runner.num_devices = 2",
    )
    runner = support.train(tmp_path / "two", *own)
    assert runner.driver.loop.rows.observations.data.addressable_shards[0].data.shape[1] == 1
    with pytest.raises(InputError, match="dataset has only 5"):
        support.build(tmp_path / "run", *own, "Runner.num_devices = 8")


@pytest.mark.parametrize(
    ("binding", "message"),
    [
        ("Runner.num_devices = 16", "this process has 8. .* JAX_NUM_CPU_DEVICES=16"),
        ("Runner.num_envs = 3", "Make that a multiple of 2"),
        ("ReplayBuffer.batch_size = 5", "A batch has 5 entries"),
        ("create_gym_environment.backend = 'gymnasium'", "steps on the host"),
        ("Runner.replay_on_host = True", "Unbind Runner.replay_on_host"),
        ("Runner.overlap = True", "this one is compiled"),
    ],
)
def test_other_combinations_are_refused_by_name(tmp_path, binding, message):
    with pytest.raises(InputError, match=message):
        support.build(tmp_path / "run", *settings("dqn", 2, binding))


def test_games_and_sweeps_are_refused_by_name(tmp_path):
    with pytest.raises(InputError, match="not for games with several players"):
        files = ["configs/multi_agent/dqn_tictactoe.gin"]
        support.build(tmp_path / "run", "Runner.num_devices = 2", files=files)
    with pytest.raises(InputError, match="gives each run one device"):
        sweep([], settings("dqn", 2), base_dir=tmp_path / "run", seeds=2)
    assert not (tmp_path / "run").exists()


def test_a_cuda_plugin_of_another_version_gets_a_notice(monkeypatch, capsys):
    version = importlib.metadata.version
    monkeypatch.setattr(
        importlib.metadata, "version", lambda name: "9.9" if "cuda13" in name else version(name)
    )
    devices._tell_of_ignored_plugin.__wrapped__()
    assert f"pip install 'jax[cuda13]=={jax.__version__}'" in capsys.readouterr().err


def test_a_resume_tells_when_more_than_two_devices_are_summed_in_another_order(tmp_path, capsys):
    own = settings("rainbow", 8)
    support.train(tmp_path, *own, "Runner.num_iterations = 1")
    with Hosts().together():
        support.train(tmp_path, *own)
    assert "devices_summed_by from a plain process to joined processes" in capsys.readouterr().err
    assert devices.order_of_sums(2, Hosts()) == {}
