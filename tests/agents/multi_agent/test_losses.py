"""Each loss by hand, on two rows, with linear networks and every Gaussian draw fixed at 1."""

from math import atanh, exp, log, pi, tanh

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete, MultiDiscrete, Tuple

from agents import MLP, ExponentialSchedule, InputError, Mode, StepSchedule
from agents.components.actions import ActionLayout
from agents.multi_agent.learners.moves import Moves, join
from agents.multi_agent.learners.parts import Batch, Observations
from agents.multi_agent.learners.pr2 import stein_direction
from agents.settings import annotations
from tests.support import JOINT_LEARNERS, trees_equal

REAL = Box(-1.0, 1.0, (1,))
KEY, STEP, ALPHA = jax.random.key(0), np.float32(0), 0.25
O, NEXT_O, A, B, X, NEXT_X, NEXT_B = 1.0, 2.0, 0.5, -0.25, 3.0, 4.0, 0.75  # noqa: E741
# A head's mean is its bias, plus 0.1 o, plus half of the move that it answers.
BIAS = {"actor": 0.2, "opponent": -0.3, "prior": 0.1, "own_prior": -0.1}
LOG_STD = {"actor": -1.0, "opponent": -0.5, "prior": 0.0, "own_prior": -0.2}


def q(o, a, b=0.0, x=0.0):
    return o + 2 * a + 3 * b + 0.5 * x


def slow_q(*inputs):
    return q(*inputs) + 1


def mean(name, o, answered=0.0):
    return BIAS[name] + 0.1 * o + 0.5 * answered


def greedy(*head):
    return tanh(mean(*head))


def slow_actor(o, answered=0.0):
    return tanh(mean("actor", o, answered) + 1)


def drawn(*head):
    return tanh(mean(*head) + exp(LOG_STD[head[0]]))


def log_p(move, *head):
    z = (atanh(move) - mean(*head)) / exp(LOG_STD[head[0]])
    return -z * z / 2 - LOG_STD[head[0]] - log(2 * pi) / 2 - log(1 - move**2)


def fitted(value, next_value):
    """The first row pays 1 and goes on at a discount of a half. The second pays 5 and ends."""
    return [(value - 1 - next_value / 2) ** 2 / 2, (value - 5) ** 2 / 2]


def make(name, action_space=REAL, others=(REAL,), **fields):
    if "temperature" in annotations(JOINT_LEARNERS[name]):
        fields["temperature"] = ALPHA
    return JOINT_LEARNERS[name](
        observation_space=REAL,
        action_space=action_space,
        others_observation_space=Tuple([REAL] * len(others)),
        others_action_space=Tuple(others),
        network=MLP(hidden_sizes=()),
        **fields,
    )


def state_of(learner):
    params = jax.tree.map(
        lambda x: np.zeros(x.shape, "f"), jax.eval_shape(learner.init_params, KEY)
    )
    for name, part in learner.parts.items():
        inputs, output = part.signature.split("->")
        layer = params[name].get("mlp", params[name])["output"]
        slopes = {"o": 1, "a": 2, "b": 3, "x": 0.5} if output == "q" else {"o": 0.1}
        layer["kernel"][:, 0] = [slopes.get(letter, 0.5) for letter in inputs]
        if output != "q":
            layer["bias"][:] = [BIAS[name], LOG_STD[name]][: len(layer["bias"])]
    slow = {name: params[name] for name, part in learner.parts.items() if part.has_target}
    slow = jax.tree.map(lambda leaf: leaf + (leaf.ndim == 1), slow)
    return jax.jit(learner.init_state)(params)._replace(target_params=slow)


def column(value):
    return np.full((2, 1), value, "f")


BATCH = Batch(
    *(Observations(column(O)), column(A), column(B), np.float32([1, 5]), np.float32([0.5, 0])),
    *(Observations(column(NEXT_O)), np.ones(2, "f"), column(X), column(NEXT_X), column(NEXT_B)),
)


@pytest.fixture
def fixed_draws(monkeypatch):
    monkeypatch.setattr(jax.random, "normal", lambda key, shape: jnp.ones(shape))
    monkeypatch.setattr(jax.random, "uniform", lambda key, shape, **_: jnp.full(shape, -0.5))


def losses_of(learner):
    @jax.jit
    def losses(state):
        nets = learner.nets(state.params, state.target_params)
        return {name: part.loss(nets, BATCH, KEY, STEP) for name, part in learner.parts.items()}

    return losses(state_of(learner))


def independent_ddpg():
    return {
        "critic": fitted(q(O, A), slow_q(NEXT_O, slow_actor(NEXT_O))),
        "actor": -q(O, greedy("actor", O)),
    }


def independent_sac():
    a, after = drawn("actor", O), drawn("actor", NEXT_O)
    return {
        "critic": fitted(q(O, A), slow_q(NEXT_O, after) - ALPHA * log_p(after, "actor", NEXT_O)),
        "actor": ALPHA * log_p(a, "actor", O) - q(O, a),
    }


def maddpg():
    return {
        "critic": fitted(q(O, A, B, X), slow_q(NEXT_O, slow_actor(NEXT_O), NEXT_B, NEXT_X)),
        "actor": -q(O, greedy("actor", O), B, X),
    }


def ddpg_om():
    after = slow_q(NEXT_O, slow_actor(NEXT_O), greedy("opponent", NEXT_O))
    return {
        "opponent": (greedy("opponent", O) - B) ** 2 / 2,
        "critic": fitted(q(O, A, B), after),
        "actor": -q(O, greedy("actor", O), B),
    }


def ddpg_tom():
    b, next_b = greedy("opponent", O), greedy("opponent", NEXT_O)
    return {
        "opponent": (b - B) ** 2 / 2,
        "critic": fitted(q(O, A, B), slow_q(NEXT_O, slow_actor(NEXT_O, next_b), next_b)),
        "actor": -q(O, greedy("actor", O, b), b),
    }


def pr2(variant="svgd"):
    a, next_a = greedy("actor", O), slow_actor(NEXT_O)
    if variant == "regression":
        after = slow_q(NEXT_O, next_a, greedy("opponent", NEXT_O, next_a))
        own = {
            "opponent": (greedy("opponent", O, A) - B) ** 2,
            "actor": -q(O, a, greedy("opponent", O, a)),
        }
    else:
        # All 16 particles coincide, so the kernel is 1 and only the slope moves them.
        z, after = greedy("opponent", O, A + 1), slow_q(NEXT_O, next_a, -0.5) + ALPHA * log(2)
        own = {
            "opponent": -16 * (3 / ALPHA - 2 * z / (1 - z**2)) * z,
            "actor": -q(O, a, z) - ALPHA * log(16),
        }
    return {"critic": fitted(q(O, A, B), after), "marginal": fitted(q(O, A), after), **own}


def pr2_soft():
    def terms(o, critic):
        b = drawn("opponent", o, a := drawn("actor", o))
        divergence = log_p(b, "opponent", o, a) - log_p(b, "prior", o, a)
        return critic(o, a, b), ALPHA * log_p(a, "actor", o), divergence

    (value, cost, divergence), after = terms(O, q), terms(NEXT_O, slow_q)
    return {
        "prior": -log_p(B, "prior", O, A),
        "opponent": divergence - value,
        "critic": fitted(q(O, A, B), after[0] - after[1] - after[2]),
        "actor": cost - value,
    }


def pr2_k(k):
    def terms(o):
        x, regret = [drawn("own_prior" if k == 2 else "prior", o)], 0
        if k == 3:
            x.append(greedy("actor", o, x[-1]))
        if k > 1:
            x.append(greedy("opponent", o, x[-1]))
        a = drawn("actor", o, x[-1])
        if k > 1:
            regret = q(o, x[-2], x[-1]) - q(o, a, x[-1])
        return a, drawn("opponent", o, a), ALPHA * log_p(a, "actor", o, x[-1]), regret

    (a, b, cost, regret), (next_a, next_b, next_cost, _) = terms(O), terms(NEXT_O)
    after = slow_q(NEXT_O, next_a, next_b) - next_cost - log_p(next_b, "opponent", NEXT_O, next_a)
    return {
        "own_prior": -log_p(A, "own_prior", O),
        "prior": -log_p(B, "prior", O),
        "opponent": log_p(b, "opponent", O, a) - log_p(b, "prior", O) - q(O, a, b),
        "critic": fitted(q(O, A, B), after),
        "actor": cost - q(O, a, b) + regret,
    }


def rommeo(uniform=False, custom_b=False, bi=1, bj=1):
    bi, bj, w = (bi, bj, 1) if custom_b else (ALPHA, 1, not uniform)

    def terms(o, critic):
        a = drawn("actor", o, b := drawn("opponent", o))
        divergence = log_p(b, "opponent", o) - w * log_p(b, "prior", o)
        return critic(o, a, b), bi * log_p(a, "actor", o, b), bj * divergence

    (value, cost, divergence), after = terms(O, q), terms(NEXT_O, slow_q)
    return {
        "prior": -log_p(B, "prior", O),
        "opponent": divergence - value + cost,
        "critic": fitted(q(O, A, B), after[0] - after[1] - after[2]),
        "actor": cost - value,
    }


CASES = [
    *((f, {}) for f in (independent_ddpg, independent_sac, maddpg, ddpg_om, ddpg_tom, pr2_soft)),
    *((pr2, {"variant": variant}) for variant in ("svgd", "regression")),
    *((pr2_k, {"k": k}) for k in (1, 2, 3)),
    (rommeo, {"bi": 2, "bj": 3}),
    (rommeo, {"uniform": True}),
    (rommeo, {"uniform": True, "custom_b": True, "bi": 2, "bj": 3}),
]


def test_every_learner_has_a_case():
    assert {by_hand.__name__ for by_hand, _ in CASES} == set(JOINT_LEARNERS)


@pytest.mark.parametrize(("by_hand", "fields"), CASES)
def test_losses_by_hand_with_one_value_a_row(by_hand, fields, fixed_draws):
    losses, expected = losses_of(make(by_hand.__name__, **fields)), by_hand(**fields)
    assert set(losses) == set(expected)
    for name, loss in losses.items():
        assert loss.shape == (2,)
        np.testing.assert_allclose(loss, expected[name], rtol=1e-4, atol=1e-5, err_msg=name)


@pytest.mark.parametrize("name", JOINT_LEARNERS)
def test_each_loss_moves_only_its_own_network(name, fixed_draws):
    learner = make(name)
    state = state_of(learner)

    @jax.jit
    def descents(state):
        return {
            n: learner.train_part(state, n, (BATCH, BATCH), KEY, STEP)[0] for n in learner.parts
        }

    for own, after in descents(state).items():
        moved = {n for n in learner.parts if not trees_equal(after.params[n], state.params[n])}
        assert moved == {own}
        assert trees_equal(after.target_params, state.target_params)


def test_an_update_fits_the_model_to_the_newest_present_rows_and_then_moves_the_targets():
    learner = make("ddpg_om", tau=0.25, max_gradient_norm=1.0)
    state = state_of(learner)
    recent = BATCH._replace(b=np.float32([[0.9], [-0.9]]), weight=np.float32([1, 0]))
    after, _, metrics = jax.jit(learner.update)(state, (BATCH, recent), KEY, STEP)
    assert metrics["opponent_loss"] == pytest.approx((greedy("opponent", O) - 0.9) ** 2 / 2)
    online, old, new = (
        params["critic"]["output"]["bias"]
        for params in (after.params, state.target_params, after.target_params)
    )
    np.testing.assert_allclose(new, 0.25 * online + 0.75 * old)


def test_steins_direction_by_hand():
    x, slope, z = np.float32([[0], [1]]), np.float32([[1], [-2]]), np.float32([[0], [3]])
    h = 2.5 / log(2)  # The squared distances are 0, 1, 4 and 9.
    first = (1 + exp(-1 / h) * (-2 - 2 / h)) / 2
    second = (exp(-9 / h) * (1 + 6 / h) + exp(-4 / h) * (-2 + 4 / h)) / 2
    np.testing.assert_allclose(jax.jit(stein_direction)(x, slope, z), [[first], [second]], 1e-5)


def test_a_poisson_mixture_draws_a_depth_for_each_row(monkeypatch):
    monkeypatch.setattr(jax.random, "normal", lambda key, shape: jnp.ones(shape))
    learner = make("pr2_k", k=3, mu=1.5)
    assert learner.depth_weights == pytest.approx([0.4706, 0.3529, 0.1765], abs=1e-4)
    nets, o = learner.nets(state_of(learner).params), Observations(jnp.ones((4000, 1)))
    moves = jax.jit(lambda: learner.choose(nets, o, KEY))()
    first = drawn("actor", O, drawn("prior", O))
    second = drawn("actor", O, greedy("opponent", O, drawn("own_prior", O)))
    shares = [np.isclose(moves, move, atol=1e-5).mean() for move in (first, second)]
    assert shares == pytest.approx([0.4706, 0.3529], abs=0.03)


def test_each_opponent_has_its_own_gumbel_softmax():
    layouts = [ActionLayout(space) for space in (Tuple([REAL, Discrete(2)]), Discrete(3), REAL)]
    joined = join(layouts, [np.float32([row]) for row in ([0.1, 1, 0], [0, 0, 1], [0.2])])
    np.testing.assert_allclose(joined, [[0.1, 0.2, 1, 0, 0, 0, 1]])

    layout, none = ActionLayout(MultiDiscrete([2, 3])), jnp.zeros((4000, 0))
    logits = jnp.log(jnp.tile(jnp.array([0.2, 0.8, 0.5, 0.25, 0.25]), (4000, 1)))
    moves = Moves(layout, layout.distribution(none, none, logits, None), 0.5, False)
    draw = jax.jit(lambda: moves.draw(KEY))()
    first, second = np.split(np.array(draw.move), [2], -1)
    np.testing.assert_allclose([first.sum(-1), second.sum(-1)], 1, 1e-5)
    assert np.mean((first[:, 0] > 0.2) & (first[:, 0] < 0.8)) > 0.05
    assert first.argmax(-1).mean() == pytest.approx(0.8, abs=0.02)
    entropy = -0.2 * log(0.2) - 0.8 * log(0.8) + 1.5 * log(2)
    np.testing.assert_allclose(moves.log_density(draw), -entropy, 1e-5)


def test_deterministic_heads_explore_with_noise_that_outlasts_an_episode(fixed_draws):
    learner = make("maddpg", uniform_warm_up=False, noise_scale=0.5)
    inputs = state_of(learner).params, column(0.2), column(O), np.ones(2, bool), KEY, STEP
    act = jax.jit(learner.act, static_argnums=6)
    action, noise, _ = act(*inputs, Mode.TRAIN)
    np.testing.assert_allclose(noise, 0.85 * 0.2 + 0.3, 1e-6)
    np.testing.assert_allclose(action, greedy("actor", O) + 0.5 * noise, 1e-6)
    np.testing.assert_allclose(act(*inputs, Mode.EVALUATE)[0], greedy("actor", O), 1e-6)


def test_schedules():
    alpha = ExponentialSchedule(start=500.1, end=0.1, steps=10, delay=10)
    assert alpha(np.float32([0, 10, 50, 100])) == pytest.approx([500.1, 500.1, 9.26, 0.162], 1e-2)
    scale = StepSchedule(values=(0.5, 0.1, 0.01), boundaries=(10, 20))
    assert [scale(np.float32(step)) for step in (9, 10, 20)] == pytest.approx([0.5, 0.1, 0.01])


@pytest.mark.parametrize(
    ("name", "fields", "message"),
    [
        ("maddpg", {"head": "gumble"}, "'deterministic' or 'gaussian' or 'gumbel'"),
        ("maddpg", {"head": "gumbel"}, "The choices are: deterministic, gaussian"),
        ("rommeo", {"head": "deterministic"}, "The choices are: gaussian"),
        ("pr2", {"others": [Discrete(2)]}, "Bind PR2.variant = 'regression'"),
    ],
)
def test_heads_that_do_not_fit_are_refused(name, fields, message):
    with pytest.raises(InputError, match=message):
        make(name, **fields)
