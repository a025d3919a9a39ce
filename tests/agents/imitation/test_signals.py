"""Each reward and loss against its formula, worked in NumPy from the networks' outputs."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces

from agents import GAIL, MLP, RND, Adam, Cloning, Curiosity, Extrinsic, PPOAgent, SACAgent
from agents.components.actions import ActionLayout
from agents.imitation.signal import Experience, RewardSignal
from agents.imitation.wrapper import Wrapper
from replay_memory import Ring, Step, Transitions, sampling, views
from replay_memory.records import History

VECTOR = spaces.Box(-1.0, 1.0, (1,))
HYBRID = spaces.Tuple([VECTOR, spaces.Discrete(2)])
KEY = jax.random.key(0)


def experience(inputs, terminated=(False, False)):
    inputs = np.array(inputs, np.float32)[:, None]
    action = np.array([[0.5, 1, 0], [-0.5, 0, 1]], np.float32)
    return Experience(inputs, action, -inputs, np.array([1.0, 2.0]), np.array(terminated))


def swish(x):
    return x / (1 + np.exp(-x))


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def discriminator(variational=False):
    """The logit is swish(2 x + 3 absorbing) - 1."""
    dense = {"kernel": np.array([[2.0], [3.0]]), "bias": np.zeros(1)}
    params = {"Embedding_0": {"ValueNetwork_0": {"output": dense}}}
    if not variational:
        return {**params, "logit": {"kernel": np.ones((1, 1)), "bias": -np.ones(1)}}
    mu = {"kernel": np.full((1, 128), 0.1), "bias": np.zeros(128)}
    logit = {"kernel": np.zeros((128, 1)), "bias": np.zeros(1)}
    return {**params, "mu": mu, "sigma": np.full(128, 2.0), "logit": logit}


def test_gails_two_rewards():
    state, batch = {"params": discriminator()}, experience([0.0, 1.0])
    d = sigmoid(swish(np.array([0.0, 2.0])) - 1)
    unbiased, original = (GAIL(hidden_sizes=(1,), unbiased=flag) for flag in (True, False))
    np.testing.assert_allclose(unbiased.reward(state, batch), np.log(d / (1 - d)), rtol=1e-5)
    np.testing.assert_allclose(original.reward(state, batch), -np.log(1 - d), rtol=1e-5)
    assert unbiased.reward_after_ending(state, batch, None) == pytest.approx(swish(3) - 1)
    assert original.reward_after_ending(state, batch, None) == 0


@pytest.mark.parametrize("unbiased", [False, True])
def test_gails_loss_counts_an_absorbing_step_for_each_termination(unbiased):
    gail = GAIL(hidden_sizes=(1,), unbiased=unbiased, gradient_penalty=0)
    policy, expert = experience([0.0, 1.0]), experience([0.5, -1.0], (True, False))
    loss, _ = jax.jit(gail.loss)(discriminator(), 0.0, policy, expert, KEY)
    of_expert = sigmoid(swish(np.array([1.0, -2.0, *[3.0] * unbiased])) - 1)
    of_policy = sigmoid(swish(np.array([0.0, 2.0])) - 1)
    assert loss == pytest.approx(-np.log(of_expert).mean() - np.log(1 - of_policy).mean(), 1e-5)


def test_the_penalty_is_on_the_slope_of_the_probability():
    same, x = experience([0.25, 1.0]), np.array([0.25, 1.0])
    losses = [
        jax.jit(GAIL(hidden_sizes=(1,), gradient_penalty=weight).loss)(
            discriminator(), 0.0, same, same, KEY
        )[0]
        for weight in (0, 10)
    ]
    slope = (sigmoid(swish(2 * (x + 1e-6)) - 1) - sigmoid(swish(2 * (x - 1e-6)) - 1)) / 2e-6
    assert losses[1] - losses[0] == pytest.approx(10 * ((slope - 1) ** 2).mean(), 1e-4)


def test_the_bottleneck_and_its_multiplier():
    gail = GAIL(hidden_sizes=(1,), variational=True, gradient_penalty=0)
    state = {**gail.with_optimizer(discriminator(True)), "beta": 2.0}
    batches = experience([0.0, 1.0]), experience([1.0, 1.0])
    state, metrics = jax.jit(lambda s: gail.update(s, *batches, None, KEY))(state)
    mu = 0.1 * swish(2.0)
    kl = 128 * (4 - np.log(4) - 1 + 0.5 * mu**2 + 0.5 * mu**2 / 2)
    assert metrics["kl"] == pytest.approx(kl, 1e-5)
    assert metrics["loss"] == pytest.approx(2 * np.log(2) + 2 * (kl - 0.5), 1e-5)
    assert state["beta"] == pytest.approx(2 + 5e-4 * (kl - 0.5), 1e-5)


def test_gail_sees_actions_only_when_asked():
    batch = experience([1.0, 1.0])
    for use_actions in (False, True):
        gail = GAIL(hidden_sizes=(4,), use_actions=use_actions)
        first, second = jax.jit(lambda g=gail: g.reward(g.init(KEY, batch), batch))()
        assert (first != second) == use_actions


def constant_outputs(params, **outputs):
    """Zeroes a network, apart from the named heads' last biases."""
    params = jax.tree.map(np.zeros_like, params)
    for name, bias in outputs.items():
        params[name]["output"]["bias"] = np.array(bias, np.float32)
    return params


def test_curiosity():
    curiosity, batch = Curiosity(hidden_sizes=(2,), strength=0.1), experience([0.0, 1.0])
    state = jax.jit(curiosity.init)(KEY, batch)
    assert not curiosity.reward(state, batch).any()
    params = constant_outputs(state["params"], forward=[1, 2], inverse=[1, 0, np.log(3)])
    update = jax.jit(lambda state: curiosity.update(state, batch, batch, ActionLayout(HYBRID), KEY))
    learnt, metrics = update({**state, "params": params})
    inverse = (0.25 + 2.25) / 2 - (np.log(0.25) + np.log(0.75)) / 2
    assert metrics["loss"] == pytest.approx(10 * (0.2 * 2.5 + 0.8 * inverse), 1e-5)
    learnt["params"] = params
    np.testing.assert_allclose(curiosity.reward(learnt, batch), 2.5)
    np.testing.assert_allclose(
        dataclasses.replace(curiosity, strength=2).reward(learnt, batch), 0.5
    )


def test_rnd_pays_for_the_next_observation_and_leaves_its_target_alone():
    rnd, batch = RND(hidden_sizes=(1,), learning_rate=0.1), experience([0.5, 1.0])

    def network(weight):
        return {
            "ValueNetwork_0": {"output": {"kernel": np.full((1, 1), weight), "bias": np.zeros(1)}}
        }

    state = {**rnd.with_optimizer(network(1.0)), "frozen": network(3.0)}
    expected = (swish(np.array([-0.5, -1.0])) - swish(np.array([-1.5, -3.0]))) ** 2
    np.testing.assert_allclose(rnd.reward(state, batch), expected, rtol=1e-4)
    learnt, metrics = jax.jit(lambda s: rnd.update(s, batch, batch, None, KEY))(state)
    assert metrics["loss"] == pytest.approx(expected.mean(), 1e-4)
    assert learnt["frozen"]["ValueNetwork_0"]["output"]["kernel"] == 3
    assert learnt["params"]["ValueNetwork_0"]["output"]["kernel"] != 1


@pytest.mark.parametrize("cls", [PPOAgent, SACAgent])
def test_cloning_adds_squared_error_and_cross_entropy(cls):
    own = {"initial_log_std": -20.0} if cls is PPOAgent else {}
    agent = cls(observation_space=VECTOR, action_space=HYBRID, network=MLP(hidden_sizes=()), **own)
    params = jax.jit(agent.init_params)(KEY)
    bias = [1.0, *[-20.0] * (cls is SACAgent), 0, np.log(3)]
    params["actor"]["mlp"] = constant_outputs({"mlp": params["actor"]["mlp"]}, mlp=bias)["mlp"]
    seen, action = np.zeros((2, 1), np.float32), (np.array([[0.5], [-0.5]]), np.array([0, 1]))
    history = History(seen[:, None], np.ones((2, 1), bool), (), None, None)
    batch = Transitions(seen, action, None, None, None, None, history=history)
    mean = np.tanh(1.0) if cls is SACAgent else 1.0
    expected = ((mean - 0.5) ** 2 + (mean + 0.5) ** 2 - np.log(0.25) - np.log(0.75)) / 2
    assert jax.jit(lambda p: Cloning().loss(agent, p, batch, KEY))(params) == pytest.approx(
        expected
    )


def test_the_cloning_rate_anneals_from_the_agents_first():
    agent = PPOAgent(
        observation_space=VECTOR, action_space=VECTOR, optimizer=Adam(learning_rate=0.1)
    )
    rates = [Cloning(strength=0.5, steps=100).rate(agent, jnp.float32(t)) for t in (0, 75, 200)]
    np.testing.assert_allclose(rates, [0.05, 0.0125, 0])
    assert Cloning().rate(agent, jnp.float32(1e9)) == pytest.approx(0.1)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Position(RewardSignal):
    def reward(self, state, batch):
        return batch.inputs[:, 0]

    def reward_after_ending(self, state, batch, rewards):
        return 7.0


def test_replayed_rewards_are_recomputed_for_each_step_of_the_horizon():
    agent = SACAgent(
        observation_space=VECTOR, action_space=VECTOR, gamma=0.5, network=MLP(hidden_sizes=())
    )
    signals = Extrinsic(strength=2), Position(strength=10)
    wrapper, ring = Wrapper(agent=agent, reward_signals=signals), Ring(length=8, span=2)
    seen, ends = np.float32([1, 2, 3])[:, None, None], np.array([[False], [True], [False]])
    steps = Step(seen, seen, np.float32([[1], [3], [5]]), ends, np.zeros_like(ends), seen + 1)

    @jax.jit
    def rewards():
        rows = ring.extend(
            ring.init(jax.tree.map(lambda x: x[0], steps)), steps, np.ones_like(ends)
        )
        chosen = sampling.Selection(jnp.arange(2), jnp.zeros(2, int), jnp.ones(2))
        state = wrapper.init(KEY)
        return views.transitions(
            ring, rows, chosen, 0.5, lambda s: wrapper.rewards(state, s)
        ).reward

    # What follows the ending is 7 for ever, which at gamma 0.5 is worth 7.
    second = 2 * 3 + 10 * (2 + 7)
    np.testing.assert_allclose(rewards(), [2 * 1 + 10 * 1 + 0.5 * second, second])
