"""A subclass of a built-in network runs its own code, wherever it is bound."""

import flax.linen as nn
import gin
import jax
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, Tuple

from agents import (
    MADDPG,
    MLP,
    DQNAgent,
    ImplicitQuantileAgent,
    Mode,
    MultiInput,
    Policy,
    PPOAgent,
    SACAgent,
    SmallCNN,
    TQCAgent,
    load_model,
    load_policy,
)
from agents.policy import tensor_file
from tests import support

KEY = jax.random.key(0)
VECTOR, IMAGE, REAL = Box(-1.0, 1.0, (3,)), Box(0.0, 1.0, (5, 5, 1)), Box(-1.0, 1.0, (1,))
MIXED = Dict(image=IMAGE, vector=VECTOR)
TINY_CNN = SmallCNN(convolutions=((2, 3, 1),), features_dim=2)


def gained(module, x, name="gain"):
    return module.param(name, nn.initializers.ones, ()) * x


class OwnCall(MLP):
    @nn.compact
    def __call__(self, inputs, *arguments):
        return gained(self, super().__call__(inputs, *arguments))


@gin.configurable
class OnlyX(MLP):
    @nn.compact
    def __call__(self, x):
        for size in self.hidden_sizes:
            x = gained(self, nn.tanh(nn.Dense(size)(x)))
        return x


class OwnEncode(MLP):
    def encode(self, inputs):
        return gained(self, super().encode(inputs))


class OwnActivation(MLP):
    def activate(self, x):
        return gained(self, nn.tanh(x))


class NoCode(MLP):
    hidden_sizes: tuple[int, ...] = (4,)


def build(cls, observation_space, action_space, **fields):
    return cls(observation_space=observation_space, action_space=action_space, **fields)


PLACES = {
    "sac_trunk": lambda own: build(SACAgent, VECTOR, REAL, network=NoCode(), trunk=own),
    "tqc_trunk": lambda own: build(TQCAgent, IMAGE, REAL, network=TINY_CNN, trunk=own),
    "sac_network": lambda own: build(SACAgent, VECTOR, REAL, network=own),
    "sac_with_images": lambda own: build(SACAgent, MIXED, REAL, network=own),
    "ppo": lambda own: build(PPOAgent, VECTOR, REAL, network=own),
    "ppo_with_images": lambda own: build(PPOAgent, MIXED, REAL, network=own),
    "iqn": lambda own: build(ImplicitQuantileAgent, VECTOR, Discrete(2), network=own),
    "dqn_with_images": lambda own: build(DQNAgent, MIXED, Discrete(2), network=own, noisy=True),
    "joint_learner": lambda own: build(
        MADDPG,
        VECTOR,
        REAL,
        others_observation_space=Tuple([VECTOR]),
        others_action_space=Tuple([REAL]),
        network=own,
    ),
}


def random_params(agent):
    random = np.random.default_rng(0)
    shapes = jax.eval_shape(agent.init_params, KEY)
    return jax.tree.map(lambda x: np.float32(random.uniform(0.0, 0.1, x.shape)), shapes)


def two_observations(space):
    space.seed(0)
    return jax.tree.map(lambda *x: np.stack(x), space.sample(), space.sample())


def outputs(agent, params):
    seen, carry = two_observations(agent.observation_space), agent.init_carry(2)

    def run(params):
        action, *_ = agent.act(params, carry, seen, np.ones(2, bool), KEY, 0.0, Mode.GREEDY)
        return action, agent.readouts(params, carry, seen)

    return jax.jit(run)(params)


@pytest.mark.parametrize("cls", [OwnCall, OnlyX, OwnEncode, OwnActivation])
@pytest.mark.parametrize("place", PLACES)
def test_a_subclasss_code_runs_in_every_network(place, cls):
    agent = PLACES[place](cls(hidden_sizes=(4,)))
    paths = tensor_file.flatten(jax.eval_shape(agent.init_params, KEY))
    gains = [path for path in paths if path.endswith("gain")]
    # One for the actor and for each critic, or for each encoder.
    counts = {"sac_trunk": 3, "tqc_trunk": 3, "ppo_with_images": 1, "iqn": 1, "dqn_with_images": 1}
    assert len(gains) == counts.get(place, 2)


@pytest.mark.parametrize("place", ["sac_trunk", "sac_network", "dqn_with_images"])
def test_a_subclass_has_its_layers_and_its_result_is_used(place):
    agent = PLACES[place](OwnCall(hidden_sizes=(5,)))
    params = random_params(agent)
    flat = tensor_file.flatten(params)
    gains = [path for path in flat if path.endswith("gain")]
    assert gains
    for path in gains:
        assert flat[path.replace("gain", "dense_0/bias")].shape == (5,)
    muted = tensor_file.unflatten(params, {**flat, **dict.fromkeys(gains, np.float32(0))})
    for own, differs in ((params, True), (muted, False)):
        first, second = outputs(agent, own)[1]["value"]
        assert (first != second) == differs


@pytest.mark.parametrize("place", PLACES)
def test_a_subclass_without_code_has_the_parameters_of_an_mlp(place):
    own, plain = (PLACES[place](network) for network in (NoCode(), MLP(hidden_sizes=(4,))))
    assert support.trees_equal(random_params(own), random_params(plain))


def test_a_multi_input_trunk_is_its_dense_layers():
    own, plain = (PLACES["sac_trunk"](cls(hidden_sizes=(4,))) for cls in (MultiInput, MLP))
    assert support.trees_equal(random_params(own), random_params(plain))


@pytest.mark.parametrize("place", ["tqc_trunk", "sac_with_images"])
def test_a_subclass_is_saved_in_a_policy_and_in_its_networks(place, tmp_path):
    agent = PLACES[place](OnlyX(hidden_sizes=(4,)))
    policy, seen = Policy(agent, random_params(agent)), two_observations(agent.observation_space)
    policy.save(tmp_path)
    loaded = load_policy(tmp_path)
    assert loaded.agent == agent
    action = policy.act(seen)
    for name in ("actor", "critic"):
        loaded.network(name).save(tmp_path / name)
        assert b"OnlyX" in (tmp_path / name).read_bytes()
    np.testing.assert_allclose(load_model(tmp_path / "actor")(seen), action, rtol=1e-5)
    q = load_model(tmp_path / "critic")(seen, action)
    np.testing.assert_allclose(q.min(-1), policy.value(seen), rtol=1e-5)


def test_a_run_trains_a_trunks_own_parameters_and_resumes(tmp_path):
    bindings = (
        "create_gym_environment.environment_name = 'Pendulum-v1'",
        "create_agent.agent_name = 'sac'",
        "create_runner.schedule = 'continuous_train'",
        "Runner.training_steps = 16",
        "SACAgent.min_replay_history = 8",
        "SACAgent.trunk = @OnlyX()",
        "MLP.hidden_sizes = (4,)",
        "ReplayBuffer.replay_capacity = 64",
        "ReplayBuffer.batch_size = 4",
    )
    support.train(tmp_path / "resumed", *bindings, "Runner.num_iterations = 1")
    resumed, whole = (
        support.train(tmp_path / name, *bindings, "Runner.num_iterations = 2").driver.agent_state
        for name in ("resumed", "whole")
    )
    assert support.trees_equal(resumed, whole)
    gains = [x for path, x in tensor_file.flatten(whole.params).items() if path.endswith("gain")]
    assert len(gains) == 3 and 1 not in gains


@pytest.mark.parametrize("cls", [MLP, OwnCall])
@pytest.mark.parametrize("place", ["sac_trunk", "joint_learner"])
def test_bounds_on_layers_that_do_not_read_the_observation_alone_are_told(place, cls):
    bounded = cls(hidden_sizes=(4,), input_low=(-2.0,) * 3, input_high=(2.0,) * 3)
    agent, plain = PLACES[place](bounded), PLACES[place](cls(hidden_sizes=(4,)))
    (notice,) = agent.notices
    assert f"ignores {cls.__name__}.input_low" in notice and not plain.notices
    params = random_params(agent)
    assert support.trees_equal(outputs(agent, params), outputs(plain, params))
