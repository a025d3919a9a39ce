"""Each exported loss equals the plain formula in its docstring."""

import numpy as np
import pytest

import agents

RANDOM = np.random.default_rng(0)


@pytest.mark.parametrize("kappa", [0.0, 0.5])
def test_the_quantile_loss(kappa):
    theta, tau, y = np.float32([-1, 0.2, 2]), np.float32([0.1, 0.5, 0.7]), np.float32([0, 3])
    u = y - theta[:, None]
    size = np.abs(u)
    if kappa:
        size = np.where(size <= kappa, u**2 / 2, kappa * (size - kappa / 2)) / kappa
    expected = (np.abs(tau[:, None] - (u < 0)) * size).mean(1).sum()
    assert agents.quantile_loss(theta, tau, y, kappa) == pytest.approx(expected)


def test_the_projection():
    z, p, support = np.float32([-9, 0.5, 3]), np.float32([0.2, 0.4, 0.4]), np.float32([0, 2, 4])
    found = agents.project_distribution(z, p, support)
    np.testing.assert_allclose(found, [0.2 + 0.3, 0.1 + 0.2, 0.2], 1e-6)


def test_the_clipped_surrogate():
    ratio, advantage = np.float32([[2, 2, 0.5, 0.5], [1, -1, 1, -1]])
    found = agents.clipped_surrogate_loss(ratio, advantage, 0.2)
    np.testing.assert_allclose(found, [-1.2, 2, -0.5, 0.8])


def test_lambda_returns_less_the_values_are_gae():
    reward, values = RANDOM.standard_normal(6), RANDOM.standard_normal(7)
    delta = reward + 0.9 * values[1:] - values[:-1]
    gae = [(delta[t:] * (0.9 * 0.8) ** np.arange(6 - t)).sum() for t in range(6)]
    returns = agents.lambda_returns(reward, values[1:], np.zeros(6, bool), 0.9, 0.8)
    np.testing.assert_allclose(returns - values[:-1], gae, atol=1e-5)
