import distrax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple

from agents import spaces
from agents.components.actions import Action, ActionLayout

KEY = jax.random.key(0)
NESTED = Dict(
    z=Tuple([Discrete(3, start=-1), Box(np.float32([0, -1]), np.float32([10, 3]))]),
    a=MultiDiscrete([[2, 4]], start=[[5, 0]]),
    m=MultiBinary((1, 2)),
    b=Box(-2.0, 2.0, (2, 2)),
)


def distribution(space, size=1, mean=0.0, log_std=0.0, logits=0.0, legal=None):
    layout = ActionLayout(space)
    mean = jnp.broadcast_to(jnp.float32(mean), (size, layout.num_continuous))
    logits = jnp.broadcast_to(jnp.float32(logits), (size, layout.num_logits))
    return layout.distribution(mean, jnp.float32(log_std), logits, legal)


@pytest.mark.parametrize("space", [NESTED, Box(1.0, 2.0, ()), MultiBinary(3), Discrete(1)], ids=str)
def test_samples_lie_in_the_space_and_survive_a_round_trip(space):
    layout = ActionLayout(space)

    @jax.jit
    def draw():
        action = distribution(space, 64).sample_uniform(KEY)
        given = spaces.to_environment(space, layout.join(action))
        return action, given, layout.split(spaces.from_environment(space, given))

    action, given, back = draw()
    for row in range(64):
        assert space.contains(
            spaces.map_leaves(lambda s, x, i=row: np.asarray(x[i], s.dtype), space, given)
        )
    np.testing.assert_allclose(back.continuous, action.continuous, atol=1e-6)
    np.testing.assert_array_equal(back.discrete, action.discrete)
    assert [len(np.unique(branch)) for branch in action.discrete.T] == layout.branches


def test_a_hybrid_is_a_gaussian_and_independent_categoricals():
    space = Tuple([Box(-1.0, 1.0, (2,)), MultiDiscrete([2, 3])])
    mean, log_std, logits = np.float32([0.5, -1]), np.float32([0, -1]), np.float32([1, 0, 2, -1, 0])
    policy = distribution(space, 1, mean, log_std, logits)
    gaussian = distrax.MultivariateNormalDiag(mean, np.exp(log_std))
    first, second = distrax.Categorical(logits[:2]), distrax.Categorical(logits[2:])
    reals = jnp.array([0.1, 0.2])

    log_prob = policy.log_prob(Action(reals[None], jnp.array([[1, 2]])))
    expected = gaussian.log_prob(reals) + first.log_prob(1) + second.log_prob(2)
    assert log_prob[0] == pytest.approx(float(expected), rel=1e-5)
    entropy = gaussian.entropy() + first.entropy() + second.entropy()
    assert policy.entropy()[0] == pytest.approx(float(entropy), rel=1e-5)

    draws = distribution(space, 20_000, mean, log_std, logits).sample(KEY)
    np.testing.assert_allclose(draws.continuous.mean(0), mean, atol=0.03)
    np.testing.assert_allclose(draws.continuous.std(0), np.exp(log_std), rtol=0.03)
    np.testing.assert_allclose(np.bincount(draws.discrete[:, 0]) / 20_000, first.probs, atol=0.015)
    np.testing.assert_allclose(np.bincount(draws.discrete[:, 1]) / 20_000, second.probs, atol=0.015)


def test_the_squashed_density_matches_the_change_of_variables():
    u = np.array([[0.3, -1.2], [4.0, 0.0], [15.0, -15.0]])
    gaussian = -0.5 * ((u - 0.5) / 2) ** 2 - np.log(2 * np.sqrt(2 * np.pi))
    expected = (gaussian + 2 * np.log(np.cosh(u))).sum(-1)
    policy = distribution(Box(-1.0, 1.0, (2,)), 3, 0.5, np.log(2))
    np.testing.assert_allclose(policy.squashed_log_density(jnp.float32(u)), expected, rtol=1e-5)


def test_one_legal_action_among_many_with_extreme_logits():
    legal = (jnp.arange(1400) == 700)[None]

    def measure(logits):
        policy = distribution(Discrete(1400), logits=logits, legal=legal)
        log_prob = policy.log_prob(policy.sample(KEY))[0]
        return log_prob + policy.entropy()[0], (log_prob, policy.entropy()[0], policy.sample(KEY))

    logits = jnp.where(legal[0], -50.0, 50.0)
    gradient, (log_prob, entropy, action) = jax.jit(jax.grad(measure, has_aux=True))(logits)
    assert (log_prob, entropy, action.discrete.item()) == (0, 0, 700)
    assert np.isfinite(gradient).all()
