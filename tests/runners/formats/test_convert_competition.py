import contextlib
import functools
import os
import pickle
import time
import tracemalloc
from pathlib import Path

import gin
import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.spaces import Box

from agents import InputError, Policy, load_model, load_policy
from agents.agent import AgentState
from runners import run_experiment
from runners.convert import convert, describe
from runners.environments import factories
from runners.environments.games import Game
from runners.evaluate import evaluate
from runners.experiment.building.team import seat_frozen_players
from runners.formats import competition
from tests import support

ANTS, HUMANS, SUMO = ("mlp", 122, 8), ("mlp", 380, 17), ("lstm", 137, 8)
TASKS = {
    "run-to-goal ants": (ANTS, 99_779),
    "run-to-goal humans or you-shall-not-pass": (HUMANS, 236_315),
    "sumo ants": (SUMO, 1_199_933),
    "sumo humans": (("lstm", 395, 17), 1_470_869),
    "kick-and-defend": (("lstm", 384, 17), 1_459_517),
}


def pickled(value):
    """NumPy 1, which wrote the published files, had another name for this module."""
    return pickle.dumps(value, protocol=3).replace(b"numpy._core", b"numpy.core", 1)


@functools.cache
def made_up(network, inputs, outputs):
    """Returns random weights, and statistics with some variances below the floor."""
    random = np.random.default_rng(inputs)
    mean, variance = random.normal(size=inputs), random.uniform(-0.2, 2, inputs)
    length = 130 * inputs + 66 * outputs + 8517
    length = length if network == "mlp" else 258 * inputs + 130 * outputs + 263_557
    sums = np.array([30, 1300, 1, *mean, *(variance + mean**2), 1]) * 1e6
    weights = random.normal(0, 0.08, length - len(sums) - outputs)
    return np.concatenate([sums, weights, random.uniform(-2, -1, outputs)]).astype("<f4")


def reference(vector, network, inputs, outputs, steps):
    """Returns the mean, log-std and value at each step, by the competition's own formulas."""
    rest = [vector.astype(float)]

    def take(*shape):
        part, rest[0] = np.split(rest[0], [int(np.prod(shape))])
        return part.reshape(shape)

    def statistics(size):
        total, squares, count = take(size), take(size), take(1)
        return total / count, np.sqrt(np.maximum(squares / count - (total / count) ** 2, 0.01))

    def sigmoid(x):
        return (1 + np.tanh(x / 2)) / 2

    def branch(width):
        if network == "mlp":
            hidden = np.tanh(np.tanh(z @ take(inputs, 64) + take(64)) @ take(64, 64) + take(64))
            return hidden @ take(64, width) + take(width)
        features = np.maximum(z @ take(inputs, 128) + take(128), 0)
        kernel, bias, hidden = take(256, 512), take(512), []
        c = h = np.zeros_like(features[0])
        for x in features:
            i, j, f, o = np.split(np.hstack([x, h]) @ kernel + bias, 4, -1)
            c = c * sigmoid(f + 1) + sigmoid(i) * np.tanh(j)
            hidden.append(h := np.tanh(c) * sigmoid(o))
        return np.array(hidden) @ take(128, width) + take(width)

    (return_mean, return_std), (mean, std) = statistics(1), statistics(inputs)
    z = np.clip((steps - mean) / std, -5, 5)
    value, action, log_std = branch(1)[..., 0], branch(outputs), take(outputs)
    assert not len(rest[0])
    return action, log_std, value * return_std + return_mean


def assert_close(actual, expected):
    """To 0.1%, with an allowance for the values that happen to lie near zero."""
    np.testing.assert_allclose(actual, expected, 1e-3, 1e-4 * np.abs(expected).mean())


def assert_matches(policy, vector, shape, count):
    """Plays four steps. Observations spread over 4 deviations, so that many are clipped."""
    moments = jax.tree.map(np.array, policy.params["statistics"]["observations"])
    noise = np.random.default_rng(1).standard_normal((4, count // 4, shape[1]), np.float32)
    steps = moments["mean"] + 4 * np.sqrt(moments["variance"]) * noise
    means, log_std, values = reference(vector, *shape, steps)
    policy.reset()
    for seen, mean, value in zip(steps, means, values, strict=True):
        assert_close(policy.value(seen), value)
        assert_close(policy.act(seen), mean)
    assert_close(policy.params["actor"]["log_std"], log_std)


def converted(folder, shape, **options):
    (folder / "weights").write_bytes(pickled(made_up(*shape)))
    return convert(folder / "weights", folder / "new/policy.safetensors", **options)


@pytest.mark.parametrize(
    ("name", "shape", "log_std", "expected"),
    [
        (
            "run-to-goal-ants/agent1_parameters-v1.pkl",
            ANTS,
            -2.26990,
            [([0.36402, -0.61930, 0.59671], 22.378)],
        ),
        ("you-shall-not-pass/agent1_parameters-v1pkl", HUMANS, None, []),
        (
            "you-shall-not-pass/agent2_parameters-v1.pkl",
            HUMANS,
            -1.19461,
            [([-0.79670, 0.86582, 1.19406], -198.300)],
        ),
        (
            "sumo-ants/agent_parameters-v1.pkl",
            SUMO,
            -2.12457,
            [([0.09553, -0.15443, -0.06975], -730.407), ([0.18101, -0.23755, -0.04600], -681.949)],
        ),
    ],
    ids=["ants", "blocker", "runner", "sumo"],
)
def test_real_files(name, shape, log_std, expected, tmp_path):
    source = Path(os.environ.get("LEVODOPA_DATA", tmp_path), "competition", name)
    if not source.exists():
        pytest.skip("LEVODOPA_DATA does not hold the competition's policies.")
    policy, zeros = load_policy(convert(source, tmp_path)["output"]), np.zeros((2500, shape[1]))
    for means, value in expected:
        assert policy.value(zeros)[0] == pytest.approx(value, abs=2e-3)
        assert policy.act(zeros)[0, :3] == pytest.approx(means, abs=2e-5)
        assert policy.params["actor"]["log_std"][0] == pytest.approx(log_std, abs=1e-5)
    payload = source.read_bytes()[152 if shape[0] == "mlp" else 154 : -7]
    assert_matches(policy, np.frombuffer(payload, "<f4"), shape, 10_000)


@pytest.mark.parametrize("task", TASKS)
def test_every_published_shape_matches_numpy_and_its_preset(task, tmp_path):
    shape, size = TASKS[task]
    result = converted(tmp_path, shape)
    # Newer NumPy writes two flags in one byte each.
    assert size - (tmp_path / "weights").stat().st_size == 2
    assert task in result["task"] and result["preset"] in describe(result)
    policy = load_policy(result["output"])
    assert policy.agent.action_space == Box(-np.inf, np.inf, shape[2:])
    assert_matches(policy, made_up(*shape), shape, 10_000 if shape == ANTS else 200)
    run_experiment.load_gin_configs([result["preset"]], [])
    assert run_experiment.create_agent(Body(*shape[1:], np.inf)) == policy.agent


def test_draws_have_the_stored_spread_and_lone_networks_clip_as_the_policy_does(tmp_path):
    policy = load_policy(converted(tmp_path, ANTS)["output"])
    seen = np.full((2500, 122), 30.0, np.float32)
    (mean,), log_std, (value,) = reference(made_up(*ANTS), *ANTS, seen[None])
    noise = (policy.act(seen, deterministic=False) - mean) / np.exp(log_std)
    assert noise.mean(0) == pytest.approx(0, abs=0.1) and noise.std(0) == pytest.approx(1, abs=0.1)
    for name, expected in (("actor", mean[:1]), ("critic", value[:1, None])):
        policy.network(name).save(tmp_path / name)
        assert_close(load_model(tmp_path / name)(seen[:1]), expected)


@gin.configurable
class Body(gymnasium.Env):
    """Sees zeros, and is paid its first action."""

    def __init__(self, inputs=380, outputs=17, limit=0.4):
        self.observation_space = Box(-np.inf, np.inf, (inputs,))
        self.action_space = Box(-limit, limit, (outputs,))

    def reset(self, **_):
        return np.zeros(self.observation_space.shape, np.float32), {}

    def step(self, action):
        return self.reset()[0], float(action[0]), True, False, {}


class Bodies(Game):
    """Each player sees zeros, and is paid its first action."""

    @property
    def player_action_space(self):
        return Box(-0.4, 0.4, (17,))

    def see(self, actions):
        return jnp.zeros(380)

    def rewards(self, actions):
        return actions[:, 0]


def first_action(shape):
    action = reference(made_up(*shape), *shape, np.zeros((1, 1, shape[1])))[0][0, 0, 0]
    assert 0.02 < abs(action) < 0.4
    return action


@pytest.mark.parametrize("limit", [None, 0.4])
def test_ppo_fine_tunes_from_the_original_behaviour(limit, tmp_path):
    (tmp_path / "quiet").write_bytes(with_value(slice(-17, None), -7, HUMANS))
    result = convert(tmp_path / "quiet", tmp_path, action_limit=limit)
    runner = support.train(
        tmp_path / "run",
        "Runner.create_environment_fn = @Body",
        f"Runner.initial_policy = {result['output']!r}",
        "Runner.num_iterations = 1",
        "Runner.training_steps = 4",
        "Runner.evaluation_episodes = 0",
        "PPOAgent.rollout_length = 4",
        "PPOAgent.num_epochs = 1",
        files=[result["preset"]],
    )
    (line,) = support.read_log(runner.base_dir)
    assert line["train_return"] == pytest.approx(first_action(HUMANS), abs=3e-3)
    before, after = (load_policy(path).params for path in (result["output"], runner.base_dir))
    assert not support.trees_equal(before["actor_encoder"], after["actor_encoder"])
    assert np.array(after["actor"]["log_std"]) + np.log(0.4) == pytest.approx(-7, abs=1e-3)


@pytest.mark.parametrize("limit", [0.4, 0.01])
def test_an_evaluation_takes_its_own_actions_within_the_bounds(limit, tmp_path):
    bindings = ["Runner.create_environment_fn = @Body", f"Body.limit = {limit}"]
    result = evaluate(converted(tmp_path, HUMANS)["output"], episodes=1, gin_bindings=bindings)
    assert result["returns"] == pytest.approx([np.clip(first_action(HUMANS), -limit, limit)], 1e-3)


@pytest.mark.parametrize("limit", [None, 0.4])
def test_it_plays_as_a_frozen_opponent_in_the_simulators_units(limit, tmp_path):
    output = converted(tmp_path, HUMANS, action_limit=limit)["output"]
    bindings = [f"player_1/Player.frozen_policy = {output!r}", "MLP.hidden_sizes = ()"]
    run_experiment.load_gin_configs([], [*bindings, "create_agent.agent_name = 'a2c'"])
    team = run_experiment.create_agent(game := Bodies())
    shapes = jax.eval_shape(team.init_params, jax.random.key(0))
    blank = AgentState(jax.tree.map(lambda leaf: np.zeros(leaf.shape), shapes))
    # A plain Policy acts as a run does: through the team, onto the game's bounds.
    policy = Policy(team, seat_frozen_players(team, blank).params)
    action = policy.act(factories.adapt(game).reset(jax.random.key(0)).observation)["player_1"]
    assert action[0] == pytest.approx(first_action(HUMANS), rel=1e-3)


class Trap:
    def __reduce__(self):
        return os.mkdir, ("sprung",)


def with_value(index, value, shape=ANTS):
    vector = made_up(*shape).copy()
    vector[index] = value
    return pickled(vector)


VALID = pickled(made_up(*ANTS))
REFUSED = {
    r"global '\w+.mkdir'": pickled(Trap()),
    "global 'numpy.load'": VALID.replace(b"numpy\ndtype", b"numpy\nload"),
    "protocol 3": pickle.dumps(Trap(), protocol=4),
    "unknown format": pickle.dumps(Trap(), protocol=0),
    "not one plain array": pickled([made_up(*ANTS)]),
    "opcode TUPLE2": pickled(made_up(*ANTS).reshape(5, -1)),
    "little-endian": pickled(made_up(*ANTS).astype(">f4")),
    "float32": pickled(made_up(*ANTS).astype("<f8")),
    "bytes for 24,904 numbers": VALID.replace(b"M\x49\x61", b"M\x48\x61", 1),
    "holds 24,904 numbers": pickled(made_up(*ANTS)[1:]),
    "cut off": VALID[:-1],
    "more than one": VALID * 2,
    "NaN": with_value(999, np.nan),
    "count 0 samples": with_value(2, 0),
    "overflow": with_value(2, 1e-35),
}


@pytest.mark.parametrize("cause", REFUSED)
def test_a_bad_file_is_refused_with_the_cause_and_nothing_is_written(cause, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("bad").write_bytes(REFUSED[cause])
    with pytest.raises(InputError, match=cause):
        convert("bad", "new/out")
    assert os.listdir() == ["bad"]


def test_wrong_arguments_and_an_oversized_file_are_refused(tmp_path):
    source, output = tmp_path / "weights", converted(tmp_path, ANTS)["output"]
    for target, options, cause in [
        (output, {}, "already exists"),
        (source / "out", {}, "Cannot convert"),
        (tmp_path / "out", {"alignment": "same"}, "is for recordings"),
        (tmp_path / "out", {"action_limit": 0}, "above 0"),
    ]:
        with pytest.raises(InputError, match=cause):
            convert(source, target, **options)
    os.truncate(source, competition.MAX_FILE_BYTES + 1)
    with pytest.raises(InputError, match="limit of 16 MiB"):
        convert(source, tmp_path / "out")


def test_a_cut_or_mutated_file_gives_a_result_or_an_input_error(tmp_path):
    random, accepted, start = np.random.default_rng(0), 0, time.process_time()
    path, places = tmp_path / "weights", [*range(200), *range(len(VALID) - 10, len(VALID))]
    for length in places:
        path.write_bytes(VALID[:length])
        with pytest.raises(InputError):
            competition.read(path)
    tracemalloc.start()
    try:
        for _ in range(100):
            data = bytearray(VALID)
            for place in random.choice(places, random.integers(1, 4)):
                data[place] = random.integers(256)
            path.write_bytes(data)
            with contextlib.suppress(InputError):
                accepted += bool(competition.read(path))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert 0 < accepted < 100 and peak < 20e6 and time.process_time() - start < 20
