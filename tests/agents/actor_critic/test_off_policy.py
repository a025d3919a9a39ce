import jax
import jax.numpy as jnp
import numpy as np
import pytest
import rlax
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple

from agents import (
    MLP,
    Adam,
    DDPGAgent,
    GaussianNoise,
    Mode,
    OrnsteinUhlenbeckNoise,
    Policy,
    SACAgent,
    TD3Agent,
    TQCAgent,
)
from replay_memory.records import History, Transitions
from tests.support import trees_equal

KEY, STEP = jax.random.key(0), np.float32(1000)
REAL = Box(-1.0, 1.0, (1,))


def random_params(agent):
    random = np.random.default_rng(0)
    shapes = jax.eval_shape(agent.init_params, KEY)
    return jax.tree.map(lambda x: np.float32(random.uniform(-0.3, 0.7, x.shape)), shapes)


def linear(cls, action_space=REAL, actor=0.0, critics=(0.0, 0.0), slope=0.0, **fields):
    """The actor gives `actor`, and critic i gives `critics[i] + slope * sum(reals)`."""
    fields = {"observation_space": REAL, **fields}
    agent = cls(action_space=action_space, network=MLP(hidden_sizes=()), **fields)
    params = jax.tree.map(np.zeros_like, random_params(agent))
    params["actor"]["mlp"]["output"]["bias"][:] = actor
    for critic, bias in zip(params["critic"].values(), critics, strict=False):
        critic["output"]["bias"][:] = bias
        critic["output"]["kernel"][1:] = slope
    return agent, params


def batch_of(action, reward=1.0, discount=0.5, weight=1.0):
    ones = np.ones(len(jax.tree.leaves(action)[0]), np.float32)
    x = ones[:, None]
    return Transitions(x, action, reward * ones, discount * ones, x, weight * ones)


def update(agent, params, batch):
    state, losses, metrics = jax.jit(agent.update)(agent.init_state(params), batch, KEY, STEP)
    return state, losses, {name: float(value) for name, value in metrics.items()}


def test_td3s_losses_by_hand():
    agent, params = linear(
        TD3Agent,
        actor=np.arctanh(0.5),
        critics=(3, 1),
        slope=2,
        target_noise=0,
        policy_delay=1,
        optimizer=Adam(learning_rate=0),
    )
    _, losses, metrics = update(
        agent, params, batch_of(np.float32([[-1], [1]]), weight=np.float32([1, 0]))
    )
    # The target is 1 + 0.5 * min(4, 2), and the actor raises the first critic alone.
    np.testing.assert_allclose(losses, [(1 - 2) ** 2 + (-1 - 2) ** 2, (5 - 2) ** 2 + (3 - 2) ** 2])
    assert (metrics["critic_loss"], metrics["actor_loss"]) == pytest.approx((5, -2))


def test_discrete_sacs_losses_by_hand():
    agent, params = linear(
        SACAgent,
        Discrete(2),
        actor=np.log([0.25, 0.75]),
        critics=([4, 1], [2, 4]),
        optimizer=Adam(learning_rate=0),
    )
    params["log_temperature"][:] = np.log(2)
    _, losses, metrics = update(agent, params, batch_of(np.array([0])))
    entropy = 0.25 * np.log(4) + 0.75 * np.log(4 / 3)
    soft_value = 0.25 * min(4, 2) + 0.75 * min(1, 4) + 2 * entropy
    target = 1 + 0.5 * soft_value
    assert losses[0] == pytest.approx((4 - target) ** 2 + (2 - target) ** 2)
    assert (metrics["actor_loss"], metrics["entropy"]) == pytest.approx((-soft_value, entropy))


@pytest.mark.parametrize(
    ("action_space", "critics", "mask", "expected"),
    [
        (Discrete(2), ([1, 0], [0, 1]), [1, 1], 0),
        (Tuple([REAL, Discrete(2)]), ([1, 0], [0, 1]), [1, 1], 0),
        (Discrete(3), ([3, -9, 1], [2, 9, 4]), [1, 0, 1], (2 + 1) / 2),
        (MultiDiscrete([2, 3]), ([1, 0, 6, 3, 0], [0, 1, 0, 3, 6]), [1] * 5, (0 + 3 / 3) / 2),
        # These agree on every action, and share its value differently among the branches.
        (MultiDiscrete([2, 2]), ([6, 8, -5, -1], [1, 3, 0, 4]), [1] * 4, (2 + 2) / 2),
    ],
    ids=["discrete", "hybrid", "masked", "branches", "agreeing"],
)
def test_sac_takes_the_lowest_critic_before_the_expectation(action_space, critics, mask, expected):
    space = Dict(observation=REAL, action_mask=MultiBinary(len(mask)))
    agent, params = linear(SACAgent, action_space, critics=critics, observation_space=space)
    params["log_temperature"][:] = -50
    seen = {"observation": np.ones((1, 1), np.float32), "action_mask": np.int8([mask])}
    batch = batch_of(np.zeros(1))._replace(observation=seen, next_observation=seen)
    policy = agent.distribution(params, seen["observation"], seen)
    value = agent.next_value(agent.init_state(params), batch, KEY)
    loss, _ = agent.actor_loss(params, policy, seen["observation"], KEY)
    assert (value.item(), -loss.item()) == pytest.approx((expected, expected), abs=1e-5)


def test_sacs_soft_value_matches_an_integral():
    agent, params = linear(SACAgent, actor=[0.5, np.log(0.7)], critics=(3, 1), slope=2)
    params["log_temperature"][:] = np.log(0.5)
    batch = batch_of(np.zeros((50_000, 1), np.float32))
    value = jax.jit(agent.next_value)(agent.init_state(params), batch, KEY).mean()
    u, width = np.linspace(-6, 7, 10_001, retstep=True)
    density = np.exp(-0.5 * ((u - 0.5) / 0.7) ** 2) / (0.7 * np.sqrt(2 * np.pi))
    log_pi = np.log(density * np.cosh(u) ** 2)
    expected = (density * (1 + 2 * np.tanh(u) - 0.5 * log_pi)).sum() * width
    assert value == pytest.approx(expected, abs=0.01)


def test_each_temperature_steers_its_own_entropy():
    # The reals are far too certain, and the choice is as uncertain as it can be.
    agent, params = linear(SACAgent, Tuple([REAL, Discrete(2)]), actor=[0, -8, 0, 0])
    state, *_ = update(agent, params, batch_of((np.zeros((4, 1)), np.zeros(4, int))))
    assert np.sign(state.params["log_temperature"]).tolist() == [1, -1]


def test_tqc_drops_the_top_quantiles_of_the_pooled_critics():
    critics = np.float32([[1, 9, 3], [8, 2, 4]])
    agent, params = linear(
        TQCAgent,
        critics=critics,
        num_quantiles=3,
        dropped_quantiles=1,
        optimizer=Adam(learning_rate=0),
    )
    params["log_temperature"][:] = -50
    _, losses, metrics = update(agent, params, batch_of(np.zeros((1, 1), np.float32)))
    target, fractions = 1 + 0.5 * np.float32([1, 2, 3, 4]), np.float32([1, 3, 5]) / 6
    each = [rlax.quantile_regression_loss(q, fractions, target, huber_param=1) for q in critics]
    assert losses[0] == pytest.approx(np.mean(each) / 3)
    assert metrics["actor_loss"] == pytest.approx(-4.5)


def on_images(cls, is_shared, **fields):
    agent = cls(
        observation_space=Box(0.0, 1.0, (5, 5, 1)),
        action_space=REAL,
        trunk=MLP(hidden_sizes=(3,)),
        share_features_extractor=is_shared,
        **fields,
    )
    x = np.random.default_rng(0).random((2, 5, 5, 1), np.float32) / 100
    params = jax.tree.map(lambda leaf: leaf / 10, random_params(agent))
    batch = batch_of(np.float32([[0.5], [-0.5]]))._replace(observation=x, next_observation=x[::-1])
    return agent, agent.init_state(params), batch


def moved(before, after):
    return {name for name in before if not trees_equal(before[name], after[name])}


@pytest.mark.parametrize("is_shared", [False, True])
@pytest.mark.parametrize("cls", [SACAgent, TD3Agent])
def test_the_rate_moves_the_online_networks_and_tau_the_targets(cls, is_shared):
    agent, start, batch = on_images(cls, is_shared, tau=0, policy_delay=1)
    roles = ["actor", "critic"] if cls is TD3Agent else ["critic"]
    encoders = ["encoder"] if is_shared else [f"{role}_encoder" for role in roles]
    assert trees_equal(start.target_params, {n: start.params[n] for n in [*roles, *encoders]})

    learnt, *_ = jax.jit(agent.update)(start, batch, KEY, STEP)
    assert moved(start.params, learnt.params) == set(start.params)
    assert not moved(start.target_params, learnt.target_params)

    frozen, *_ = on_images(
        cls, is_shared, tau=0.01, policy_delay=1, optimizer=Adam(learning_rate=0)
    )
    averaged, *_ = jax.jit(frozen.update)(learnt, batch, KEY, STEP)
    assert not moved(learnt.params, averaged.params)
    assert moved(learnt.target_params, averaged.target_params) == set(start.target_params)


def test_td3_delays_the_actor_and_only_the_critics_train_a_shared_encoder():
    agent, start, batch = on_images(TD3Agent, is_shared=True)
    step = jax.jit(agent.update)
    first, *_ = step(start, batch, KEY, STEP)
    assert moved(start.params, first.params) == {"critic", "encoder"}
    assert not moved(start.target_params, first.target_params)

    due, *_ = step(start._replace(counters=first.counters), batch, KEY, STEP)
    assert moved(first.params, due.params) == {"actor"}
    assert moved(start.target_params, due.target_params) == {"actor", "critic", "encoder"}


def test_td3_scales_actions_and_smooths_each_element_on_its_own():
    agent, params = linear(TD3Agent, Box(np.float32([0, -1]), np.float32([10, 3])))
    np.testing.assert_array_equal(Policy(agent, params).act(np.zeros(1)), [5, 1])
    noise = np.asarray(agent.smooth(jnp.zeros((20_000, 2)), KEY))
    np.testing.assert_allclose(noise.std(0), 0.2, rtol=0.03)
    assert np.abs(noise).max() == 0.5
    assert abs(np.corrcoef(noise.T)[0, 1]) < 0.03
    assert np.asarray(agent.smooth(jnp.ones((100, 2)), KEY)).max() == 1


def test_ddpg_is_td3_without_its_additions():
    agent, _ = linear(DDPGAgent)
    assert (agent.num_critics, agent.policy_delay, agent.target_noise) == (1, 1, 0)


@pytest.mark.parametrize(
    ("noise", "kept"),
    [(GaussianNoise(sigma=0.1), 0), (OrnsteinUhlenbeckNoise(sigma=0.1, theta=0.25), 0.75)],
)
def test_exploration_noise(noise, kept):
    agent, params = linear(TD3Agent, noise=noise)
    act, count = jax.jit(agent.act, static_argnums=6), 4000
    carry = agent.init_carry(count)._replace(noise=np.full((count, 1), 0.4, np.float32))
    inputs = params, carry, np.zeros((count, 1)), np.arange(count) < count // 2, KEY

    fresh, going_on = np.split(np.asarray(act(*inputs, STEP, Mode.TRAIN)[0]), 2)
    assert (fresh.mean(), fresh.std()) == pytest.approx((0, 0.1), abs=0.01)
    assert (going_on.mean(), going_on.std()) == pytest.approx((0.4 * kept, 0.1), abs=0.01)
    assert act(*inputs, 0 * STEP, Mode.TRAIN)[0].std() == pytest.approx(3**-0.5, abs=0.02)
    assert not act(*inputs, STEP, Mode.EVALUATE)[0].any()


def test_sac_does_not_bootstrap_from_an_observation_with_no_legal_action():
    space = Dict(observation=REAL, action_mask=MultiBinary(2))
    agent = SACAgent(
        observation_space=space, action_space=Discrete(2), network=MLP(hidden_sizes=())
    )
    params = jax.tree.map(np.zeros_like, random_params(agent))
    batch = batch_of(np.zeros(2, np.int32))
    now, after = (
        {"observation": batch.observation, "action_mask": np.int8(mask)}
        for mask in ([[1, 1], [1, 1]], [[1, 1], [0, 0]])
    )
    _, losses, _ = update(agent, params, batch._replace(observation=now, next_observation=after))
    assert losses.tolist() == pytest.approx([2 * (1 + 0.5 * np.log(2)) ** 2, 2])


@pytest.mark.parametrize("burn_in", [0, 2])
@pytest.mark.parametrize(("cell", "is_shared"), [("lstm", False), ("gru", True)])
def test_burn_in_refreshes_the_memory_and_passes_no_gradient(cell, is_shared, burn_in):
    agent, _ = linear(
        SACAgent, recurrent=cell, memory_size=2, burn_in=burn_in, share_features_extractor=is_shared
    )
    params, learnt = random_params(agent), np.array([2, 3, 6, 7])
    seen = np.linspace(-1, 1, 8, dtype=np.float32).reshape(2, 4, 1)
    is_first, stored = (
        np.zeros((2, 4), bool),
        jax.tree.map(jnp.ones_like, agent.initial_hidden_states(2)),
    )

    def features(seen, role):
        history = History(seen, is_first, stored, first=learnt, last=learnt)
        now, after = agent.features(params, role, batch_of(learnt)._replace(history=history))
        return now.sum() + after.sum(), now

    for role in ("actor", "critic"):
        slopes, now = jax.jit(jax.grad(features, has_aux=True), static_argnums=1)(seen, role)
        assert (slopes[..., 0] != 0).tolist() == [[t >= burn_in for t in range(4)]] * 2
        unbroken, _ = agent.encode(params, role, seen, stored, is_first)
        np.testing.assert_allclose(now, unbroken.reshape(8, -1)[learnt], rtol=1e-5)
