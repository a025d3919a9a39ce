"""Losses and gradients of whole updates, with rlax as the oracle."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import rlax

from agents.losses import midpoints, project_distribution, quantile_loss
from replay_memory import Step
from tests.agents.value import parts

pytestmark = pytest.mark.filterwarnings("ignore:Rlax:PendingDeprecationWarning")

BATCH = parts.random_batch(16)
STEP = BATCH.action, BATCH.reward, BATCH.discount


@pytest.fixture
def fractions(monkeypatch):
    """Replaces IQN's random fractions with known ones. Returns them, given (batch, count)."""

    def known(shape):
        return np.float32(np.random.default_rng(shape).random(shape))

    monkeypatch.setattr(jax.random, "uniform", lambda key, shape: known(shape))
    parts.forget_compiled_updates()
    yield known
    parts.forget_compiled_updates()


def outputs(agent, params, observation, *fractions):
    return agent.q_network.apply({"params": params}, observation, *fractions)


def check(agent, oracle):
    """`oracle` gives each example's loss from the online, target and action-choosing parameters."""
    state = parts.random_state(agent)

    def objective(params):
        losses = oracle(
            params, state.target_params, params if agent.double_dqn else state.target_params
        )
        return (BATCH.weight * losses).mean(), losses

    (loss, losses), gradients = jax.jit(jax.value_and_grad(objective, has_aux=True))(state.params)
    result = parts.update(agent, state, BATCH)
    parts.assert_close(result.losses, losses)
    parts.assert_close(result.gradients, gradients)
    parts.assert_close(result.metrics["loss"], loss)
    parts.assert_close(result.metrics["gradient_norm"], np.linalg.norm(parts.flat(gradients)))
    return result


@pytest.mark.parametrize(
    ("loss_type", "double"), [("huber", False), ("mse", False), ("huber", True)]
)
def test_dqn(loss_type, double):
    agent = parts.make("dqn", loss_type=loss_type, double_dqn=double)

    def oracle(online, target, chooser):
        q = outputs(agent, online, BATCH.observation)[..., 0]
        after, scores = (
            outputs(agent, p, BATCH.next_observation)[..., 0] for p in (target, chooser)
        )
        if double:
            error = jax.vmap(rlax.double_q_learning)(q, *STEP, after, scores)
        else:
            error = jax.vmap(rlax.q_learning)(q, *STEP, after)
        return rlax.huber_loss(error) if loss_type == "huber" else 2 * rlax.l2_loss(error)

    losses = check(agent, oracle).losses
    assert losses.min() < 0.5 and losses.max() > 1, "Both pieces of the Huber loss are needed."


@pytest.mark.parametrize("double", [False, True])
def test_c51(double):
    agent, atoms = parts.make("rainbow", double_dqn=double), jnp.arange(-2.0, 5.0)

    def oracle(online, target, chooser):
        logits = outputs(agent, online, BATCH.observation)
        after, choice = (outputs(agent, p, BATCH.next_observation) for p in (target, chooser))

        def one(logits, action, reward, discount, after, choice):
            arguments = atoms, logits, action, reward, discount, atoms, after
            if double:
                return rlax.categorical_double_q_learning(
                    *arguments, jax.nn.softmax(choice) @ atoms
                )
            return rlax.categorical_q_learning(*arguments)

        return jax.vmap(one)(logits, *STEP, after, choice)

    check(agent, oracle)


@pytest.mark.parametrize("kappa", [0.0, 0.3, 1.0])
def test_the_quantile_loss_has_the_plain_gradient(kappa):
    random = np.random.default_rng(0)
    theta, y = (np.float32(100 + random.normal(size=count)) for count in (200, 64))
    arguments = theta, midpoints(200), y, kappa
    ours = jax.value_and_grad(quantile_loss)(*arguments)
    plain = jax.value_and_grad(rlax.quantile_regression_loss)(*arguments)
    for got, expected in zip(ours, plain, strict=True):
        np.testing.assert_allclose(got, expected / (kappa or 1), rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("kappa", [0.0, 1.0])
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_the_quantile_loss_hides_no_bad_number(kappa, bad):
    good, spoilt = jnp.zeros(2), jnp.array([0.0, bad])
    assert not jnp.isfinite(quantile_loss(spoilt, midpoints(2), good, kappa))
    assert not jnp.isfinite(quantile_loss(good, midpoints(2), spoilt, kappa))


def quantile_oracle(theta, tau, choice, after, kappa):
    """rlax puts quantiles before actions, and does not divide by kappa."""

    def one(theta, tau, action, reward, discount, choice, after):
        step = action, reward, discount
        return rlax.quantile_q_learning(theta.T, tau, *step, choice.T, after.T, kappa)

    return jax.vmap(one)(theta, tau, *STEP, choice, after) / (kappa or 1)


@pytest.mark.parametrize(("kappa", "double"), [(1.0, False), (0.5, True), (0.0, False)])
def test_qr_dqn(kappa, double):
    agent = parts.make("quantile", kappa=kappa, double_dqn=double)
    tau = np.tile(np.float32([0.1, 0.3, 0.5, 0.7, 0.9]), (16, 1))

    def oracle(online, target, chooser):
        after, choice = (outputs(agent, p, BATCH.next_observation) for p in (target, chooser))
        return quantile_oracle(outputs(agent, online, BATCH.observation), tau, choice, after, kappa)

    check(agent, oracle)


@pytest.mark.parametrize(("kappa", "double"), [(1.0, False), (2.0, True)])
def test_iqn(kappa, double, fractions):
    agent = parts.make("implicit_quantile", kappa=kappa, double_dqn=double)

    def oracle(online, target, chooser):
        tau = fractions((16, agent.num_tau_samples))
        tau_prime = fractions((16, agent.num_tau_prime_samples))
        tau_choice = fractions((16, agent.num_quantile_samples))
        theta = outputs(agent, online, BATCH.observation, tau)
        choice = outputs(agent, chooser, BATCH.next_observation, tau_choice)
        after = outputs(agent, target, BATCH.next_observation, tau_prime)
        return quantile_oracle(theta, tau, choice, after, kappa)

    check(agent, oracle)


def test_pqn_is_q_lambda_on_each_episode_of_a_rollout():
    settings = {"gamma": 0.9, "q_lambda": 0.6, "reward_scale": 0.5, "max_gradient_norm": None}
    agent = parts.make("pqn", **settings)
    state, rng = parts.random_state(agent), np.random.default_rng(0)
    # Each is (environment, first step, end, how it ends).
    pieces = [
        (0, 0, 3, "terminated"),
        (0, 3, 6, None),
        (1, 0, 2, "truncated"),
        (1, 2, 6, "terminated"),
    ]
    before, after = np.float32(rng.uniform(-1, 1, (2, 6, 2, 2)))
    action, reward = np.int32(rng.integers(3, size=(6, 2))), np.float32(rng.normal(size=(6, 2)))
    flags = {name: np.zeros((6, 2), bool) for name in ("terminated", "truncated")}
    for env, first, end, how in pieces:
        before[first + 1 : end, env] = after[first : end - 1, env]
        if how:
            flags[how][end - 1, env] = True

    def objective(params):
        errors = []
        for env, first, end, _ in pieces:
            at = np.s_[first:end, env]
            q, q_after = (outputs(agent, params, seen[at])[..., 0] for seen in (before, after))
            discount = np.float32(0.9 * ~flags["terminated"][at])
            errors.append(rlax.q_lambda(q, action[at], 0.5 * reward[at], discount, q_after, 0.6))
        return rlax.l2_loss(jnp.concatenate(errors)).mean()

    @jax.jit
    def prepare(state):
        seen = before.reshape(12, 2)
        *_, extras = agent.act(state.params, (), seen, None, jax.random.key(0), jnp.zeros(()))
        rollout = Step(before, action, reward, *flags.values(), after, extras.reshape(6, 2))
        return agent.prepare(state, jax.tree.map(jnp.asarray, rollout))[1]

    result = parts.update(agent, state, prepare(state))
    loss, gradients = jax.jit(jax.value_and_grad(objective))(state.params)
    parts.assert_close(result.metrics["loss"], loss)
    parts.assert_close(result.gradients, gradients)


def test_the_projection_onto_51_atoms():
    rng, support = np.random.default_rng(0), np.linspace(-10, 10, 51, dtype=np.float32)
    z, p = np.float32(rng.uniform(-14, 14, (20, 51))), np.float32(rng.dirichlet(np.ones(51), 20))
    ours, theirs = (
        jax.jit(jax.vmap(project, (0, 0, None)))(z, p, support)
        for project in (project_distribution, rlax.categorical_l2_project)
    )
    parts.assert_close(ours, theirs)
