import json
import shutil

import flax.linen as nn
import gin
import jax
import numpy as np
import pytest
import safetensors.numpy
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple

from agents import MLP, DQNAgent, InputError, Policy, PPOAgent, load_policy
from agents.policy import description
from tests import support
from tests.runners.environments import toys

OBSERVATIONS = np.random.default_rng(0).normal(size=(6, 4)).astype(np.float32)

OWN_MODULE = """
import flax.linen as nn
from agents import DQNAgent
from agents.settings import configurable

class OwnNetwork(nn.Module):
    width: int = 3

    @nn.compact
    def __call__(self, x):
        return nn.tanh(nn.Dense(self.width)(x))

@configurable
class OwnAgent(DQNAgent):
    bonus: float = 0.0

    def q_values(self, params, observation, key=None):
        return super().q_values(params, observation, key) + self.bonus
"""

NEW_PROCESS = """
import json, sys
from agents import InputError, load_policy

def answers(path):
    policy, observations = load_policy(path), json.loads(sys.argv[1])
    return [policy.act(observations).tolist(), policy.q_values(observations).tolist()]

found = {"trained": answers("trained.safetensors"), "errors": []}
for path in ("agent.safetensors", "network.safetensors"):
    try:
        load_policy(path)
    except InputError as error:
        found["errors"].append(str(error))
found["imported"] = sorted({"own_classes", "runners"} & set(sys.modules))
import own_classes
print(json.dumps({**found, "own": answers("agent.safetensors")}))
"""


def random_policy(agent):
    shapes = jax.eval_shape(agent.init_params, jax.random.key(0))
    generator = np.random.default_rng(0)
    return Policy(agent, jax.tree.map(lambda leaf: generator.normal(size=leaf.shape), shapes))


def dqn(cls=DQNAgent, **fields):
    spaces = {"observation_space": toys.VECTOR, "action_space": toys.TWO_ACTIONS}
    return random_policy(cls(**{**spaces, "network": MLP(hidden_sizes=(8,)), **fields}))


def answers(policy):
    return [policy.act(OBSERVATIONS).tolist(), policy.q_values(OBSERVATIONS).tolist()]


@pytest.fixture
def saved(tmp_path):
    dqn().save(path := tmp_path / "policy.safetensors")
    return path


def test_a_new_process_gives_the_same_answers_once_the_user_imports_their_classes(
    tmp_path, monkeypatch
):
    runner = support.train(tmp_path / "run", *support.TINY_DQN)
    trained = Policy(runner.agent, runner.driver.agent_state.params)
    shutil.move(tmp_path / "run" / "policy.safetensors", tmp_path / "trained.safetensors")
    shutil.rmtree(tmp_path / "run")
    (tmp_path / "own_classes.py").write_text(OWN_MODULE)
    monkeypatch.syspath_prepend(tmp_path)
    from own_classes import OwnAgent, OwnNetwork

    own = dqn(OwnAgent, bonus=100.0)
    own.save(tmp_path / "agent.safetensors")
    dqn(network=OwnNetwork(5)).save(tmp_path / "network.safetensors")

    done = support.run_python("-c", NEW_PROCESS, json.dumps(OBSERVATIONS.tolist()), cwd=tmp_path)

    assert done.returncode == 0, done.stderr
    found = json.loads(done.stdout)
    assert (found["trained"], found["own"]) == (answers(trained), answers(own))
    assert np.min(found["own"][1]) > 50 and found["imported"] == []
    for error, name in zip(found["errors"], ("OwnAgent", "OwnNetwork"), strict=True):
        assert f"class {name}" in error and "Import own_classes first" in error
    assert load_policy(tmp_path / "network.safetensors").agent.network == OwnNetwork(5)


def test_loading_ignores_gins_bindings(saved):
    agent = load_policy(saved).agent
    gin.parse_config(["MLP.hidden_sizes = (3,)", "DQNAgent.dueling = True", "DQNAgent.gamma = 0.5"])
    assert load_policy(saved).agent == agent


def test_parameters_can_be_read_replaced_and_saved_again(saved, tmp_path):
    policy = load_policy(saved)
    before = policy.q_values(OBSERVATIONS)

    policy.params = jax.tree.map(np.zeros_like, policy.params)
    (head,) = (layer for layer in policy.params.values() if "bias" in layer)
    head["bias"] = np.array([1.0, 2.5])
    policy.save(tmp_path / "new" / "edited.safetensors")

    edited = load_policy(tmp_path / "new" / "edited.safetensors")
    assert edited.q_values(OBSERVATIONS).tolist() == [[1.0, 2.5]] * 6 != before.tolist()
    assert (edited.act(OBSERVATIONS[0]), edited.value(OBSERVATIONS[0])) == (1, 2.5)
    np.testing.assert_allclose(edited.probabilities(OBSERVATIONS[0]), [0.0005, 0.9995], rtol=1e-4)
    with pytest.raises(InputError, match=r"bias is \(1,\) but should be \(2,\)"):
        policy.params = jax.tree.map(lambda leaf: leaf[:1], policy.params)


def rewrite(path, edit):
    with safetensors.safe_open(path, "np") as file:
        metadata = file.metadata()
    safetensors.numpy.save_file(edit(safetensors.numpy.load_file(path)), path, metadata)


def rename(arrays):
    return {name.replace("dense_0", "first"): array for name, array in arrays.items()}


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: path.unlink(), r"no policy file at .*policy\.safetensors"),
        (lambda path: path.write_bytes(path.read_bytes()[:-9]), "cut off"),
        (lambda path: path.write_bytes(b""), "cut off"),
        (lambda path: path.write_bytes(path.read_bytes()[:-1] + b"\x01"), "checksum"),
        (lambda path: path.write_bytes(path.read_bytes().replace(b"0.99", b"0.98")), "checksum"),
        (lambda path: path.write_bytes(path.read_bytes().replace(b"0.99", b"9.99")), "checksum"),
        (lambda path: path.write_bytes(path.read_bytes().replace(b"MLP", b"MLQ")), "checksum"),
        (lambda path: safetensors.numpy.save_file({"w": np.ones(1)}, path), "not a Levodopa"),
        (lambda path: rewrite(path, rename), r"(?s)dense_0/bias is missing.*first/bias is \(8,\)"),
    ],
)
def test_a_bad_file_is_an_error_that_names_the_cause(saved, damage, message):
    damage(saved)
    with pytest.raises(InputError, match=message):
        load_policy(saved.parent)


def test_a_layer_renamed_in_the_users_network_is_named(tmp_path):
    def define(layer):
        class Edited(nn.Module):
            @nn.compact
            def __call__(self, x):
                return nn.Dense(3, name=layer)(x)

        return Edited()

    dqn(network=define("old")).save(tmp_path)
    _kept_alive = define("new")

    with pytest.raises(InputError, match=r"(?s)new/bias is missing.*old/bias is \(3,\)"):
        load_policy(tmp_path)


def test_a_moved_policy_normalises_raw_observations_itself(tmp_path):
    made, seen = [], []

    def observe(toy):
        seen.append(1000 + toy.np_random.normal(size=4))
        return seen[-1]

    toys.train(
        tmp_path / "run",
        toys.keeping(made, lambda: toys.Toy(observe=observe, length=24)),
        "create_agent.agent_name = 'ppo'",
        "PPOAgent.normalize_observations = True",
        "PPOAgent.rollout_length = 48",
        "PPOAgent.minibatch_size = 48",
        "PPOAgent.num_epochs = 1",
        "Runner.evaluation_episodes = 1",
    )
    shutil.move(tmp_path / "run" / "policy.safetensors", tmp_path / "moved.safetensors")
    shutil.rmtree(tmp_path / "run")

    policy = load_policy(tmp_path / "moved.safetensors")

    # The last evaluation's observations precede its final one and the next episode's first.
    assert policy.act(seen[-26:-2]).tolist() == made[1].actions[-24:]
    assert set(made[1].actions[-24:]) == {0, 1}
    np.testing.assert_allclose(policy.params["statistics"]["observations"]["mean"], 1000, atol=0.5)


def test_single_frames_are_stacked_as_in_training():
    policy = dqn(stack_size=3)
    stacks = np.stack([np.zeros(4), np.zeros(4), *OBSERVATIONS[:4]], -1)

    for time, frame in enumerate(OBSERVATIONS[:4]):
        single = policy.q_values(frame)
        np.testing.assert_array_equal(single, policy.q_values(stacks[:, time : time + 3]))
        policy.act(frame)
    policy.reset()

    np.testing.assert_array_equal(policy.q_values(OBSERVATIONS[0]), policy.q_values(stacks[:, :3]))


def test_draws_follow_the_seed():
    policy = dqn(epsilon_eval=1.0)

    def draws(seed):
        policy.reset(seed)
        return [policy.act(OBSERVATIONS, deterministic=False).tolist() for _ in range(5)]

    assert draws(1) == draws(1) != draws(2)


def test_hybrid_actions_come_in_the_environments_units():
    space = Dict(gear=MultiDiscrete([2, 3], start=[-1, 10]), push=Box(0.05, 0.1, (2,), np.float64))
    agent = PPOAgent(
        observation_space=toys.VECTOR, action_space=space, network=MLP(hidden_sizes=(8,))
    )
    policy = random_policy(agent)

    actions = [policy.act(observation) for observation in OBSERVATIONS]

    assert all(action in space for action in actions)
    assert {0.05, 0.1} & {push for action in actions for push in action["push"]}
    with pytest.raises(InputError, match=r"has no q_values\. It has: act, "):
        policy.q_values(OBSERVATIONS)


MASKED = {"observation_space": Dict(observation=toys.VECTOR, action_mask=MultiBinary(2))}
BYTES = {"observation_space": Box(0, 255, (4,), np.uint8)}


@pytest.mark.parametrize(
    ("fields", "observation", "mask", "message"),
    [
        ({}, np.zeros(5), None, r"shape \(5,\), but the policy takes \(4,\)"),
        ({}, (np.zeros(4), {}), None, "does not fit"),
        ({}, np.full(4, np.nan), None, "NaN"),
        ({}, np.zeros(4), [1, 0], "trained without an action_mask"),
        (BYTES, np.full(4, 0.5), None, "0.5 is no value of uint8"),
        (MASKED, np.zeros(4), None, "pass action_mask="),
        (MASKED, np.zeros((2, 4)), [[1, 0], [0, 0]], "no legal action"),
    ],
)
def test_a_wrong_observation_is_refused(fields, observation, mask, message):
    with pytest.raises(InputError, match=message):
        dqn(**fields).act(observation, action_mask=mask)


def test_an_unknown_network_gets_the_right_name():
    with pytest.raises(InputError, match="q_network"):
        dqn().network("actor")


@pytest.mark.parametrize(
    "space",
    [
        Box(np.float32([-np.inf, 0.1]), np.float32([2, np.inf])),
        Box(-np.inf, np.inf, (2,), np.int64),
        Box(0, 1, (2, 3), bool),
        Box(-0.1, 0.1, (), np.float64),
        Discrete(3, start=-1, dtype=np.int32),
        MultiDiscrete([[2, 3], [4, 5]], np.int8, start=[[0, 1], [2, 3]]),
        Dict(space=Tuple([MultiBinary(3), MultiBinary((2, 2))]), constant=Discrete(2)),
    ],
)
def test_a_space_survives_strict_json(space):
    copy = description.rebuild(json.loads(json.dumps(description.describe(space), allow_nan=False)))
    assert copy == space and copy.dtype == space.dtype
