"""Targets and losses worked by hand, on one step between two states with tabulated Q-values."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.spaces import Discrete

from agents.errors import InputError
from agents.value.implicit_quantile import Quantiles
from agents.value.munchausen import MunchausenIQNAgent
from replay_memory import Transitions
from tests.agents.value import parts


def tabular(name, **settings):
    return parts.make(name, action_space=Discrete(2), network=parts.TABLE, **settings)


def step(action=1, reward=0.0, discount=0.99):
    before, after = np.eye(2, dtype=np.float32)[:, None]
    reward, discount, weight = np.float32([[reward], [discount], [1]])
    return Transitions(before, np.int32([action]), reward, discount, after, weight)


def with_tables(agent, online, target):
    """A table has a row for the first state and one for the next."""

    def params(table):
        return {"head": {"kernel": np.float32(table), "bias": np.zeros(len(table[0]), np.float32)}}

    return parts.random_state(agent)._replace(params=params(online), target_params=params(target))


def loss_and_slope(agent, online, target, batch):
    result = parts.update(agent, with_tables(agent, online, target), batch)
    return result.losses[0], result.gradients["head"]["kernel"][0, batch.action[0]]


def target_of(agent, state, batch):
    return np.ravel(jax.jit(lambda *args: agent.target(*args, jax.random.key(0)))(state, batch))


# The soft value of (0.5, 0.5) is 0.5 + 0.03 ln 2 = 0.520794. The bonus of the second action is
# 0.9 (-0.1 - 0.03 ln(1 + exp(-0.1 / 0.03))) = -0.090946, and that of the first is -0.000946.
@pytest.mark.parametrize(
    ("now", "batch", "y"),
    [
        ([1, 0.9], step(), 0.42464),
        ([1, 0.9], step(action=0), 0.51464),
        ([1, 0.9], step(reward=1, discount=0), 0.909054),
        ([5, 0.9], step(), -0.9 + 0.515586),
    ],
    ids=["second-best action", "best action", "terminal", "clipped before alpha"],
)
def test_munchausen_dqn(now, batch, y):
    found = loss_and_slope(tabular("munchausen"), [[0, 0], [3, 7]], [now, [0.5, 0.5]], batch)
    assert found == pytest.approx((y**2 / 2, -y), abs=1e-5)


@pytest.mark.parametrize(
    ("switch", "y"),
    [
        # The online bonus is 0.9 * 0.03 ln 0.5, and the target's soft value is 0.7.
        ("online_bonus", -0.018715 + 0.99 * 0.7),
        # The online policy is certain of the action that the target network values at 0.2.
        ("double_dqn", -0.090946 + 0.99 * 0.2),
    ],
)
def test_munchausen_can_take_a_policy_from_the_online_network(switch, y):
    agent = tabular("munchausen", **{switch: True})
    state = with_tables(agent, [[0, 0], [3, 7]], [[1, 0.9], [0.7, 0.2]])
    assert target_of(agent, state, step()) == pytest.approx([y], abs=1e-5)


class TabulatedMunchausenIQN(MunchausenIQNAgent):
    """A return is the table's value minus or plus 1 for the first action, or 3 for the second."""

    def quantiles(self, params, observation, key, count):
        sign = jnp.resize(jnp.array([-1.0, 1.0]), count)
        values = (observation @ params)[..., None] + jnp.array([[1.0], [3.0]]) * sign
        return Quantiles(values, jnp.broadcast_to(0.5 + sign / 4, values.shape))


def test_munchausen_iqn():
    counts = {"num_tau_samples": 2, "num_tau_prime_samples": 2, "num_quantile_samples": 4}
    like = tabular("munchausen_iqn")
    agent = TabulatedMunchausenIQN(
        observation_space=like.observation_space,
        action_space=like.action_space,
        optimizer=like.optimizer,
        **counts,
    )
    state = agent.init_state(np.zeros((2, 2), np.float32))
    state = state._replace(target_params=np.float32([[1, 0.9], [0.5, 0.5]]))
    # The next actions are equally likely, so the samples lie 0.99 * 2 either side of M-DQN's.
    assert target_of(agent, state, step()) == pytest.approx([-1.55536, 2.40464], abs=1e-5)
    # The online quantiles 0.25 and 0.75 are -3 and 3. Their errors are 1.44464 and 5.40464, and
    # -4.55536 and -0.59536, and each has weight 0.25.
    result = parts.update(agent, state, step())
    huber = 0.94464 + 4.90464 + 4.05536 + 0.59536**2 / 2
    assert result.losses == pytest.approx([0.25 * huber / 2], abs=1e-5)
    slope = 0.25 * (-1 - 1 + 1 + 0.59536) / 2
    assert result.gradients.ravel() == pytest.approx([0, slope, 0, 0], abs=1e-5)


def test_munchausen_refuses_a_positive_log_clip():
    with pytest.raises(InputError, match=r"log_clip must be a finite number of 0 or less"):
        tabular("munchausen", log_clip=1.0)


@pytest.mark.parametrize(
    ("name", "q", "reward", "discount", "best", "expected"),
    [
        ("dqn_reg", 1, 0.5, 0.9, 0.2, (0.2024, 0.74)),
        ("dqn_reg", 0, 1, 0.9, 2, (7.84, -5.5)),
        ("dqn_clipped", 1, 0.5, 0.9, 0.2, (1.32, 2)),
        ("dqn_clipped", 0, 1, 0.9, 2, (14.24, -5.6)),
        # At an ending: max(0, 1 + 1) + max(-1, 0.9 * 4).
        ("dqn_clipped", 0, 1, 0, 2, (5.6, -2)),
    ],
)
def test_the_regularised_losses(name, q, reward, discount, best, expected):
    tables = [[9, q], [0, 9]], [[9, 9], [best, -1]]
    found = loss_and_slope(tabular(name, gamma=0.9), *tables, step(1, reward, discount))
    assert found == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(("name", "expected"), [("dqn_reg", 0.2024), ("dqn_clipped", 1.32)])
def test_the_regularised_losses_with_double_q_learning(name, expected):
    agent, tables = (
        tabular(name, gamma=0.9, double_dqn=True),
        ([[9, 1], [0, 9]], [[9, 9], [7, 0.2]]),
    )
    assert loss_and_slope(agent, *tables, step(1, 0.5, 0.9))[0] == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(
    ("reward", "discount", "expected"),
    [
        (1, 0, [0, 1, 0]),
        (0, 1, [0.2, 0.3, 0.5]),
        (0.25, 0, [0.75, 0.25, 0]),
        (0.5, 0.5, [0.1, 0.65, 0.25]),
        (1, 1, [0, 0.2, 0.8]),
        (-7, 1, [1, 0, 0]),
        (70, 1, [0, 0, 1]),
    ],
)
def test_c51_projects_onto_a_support_that_starts_at_zero(reward, discount, expected):
    agent = tabular("rainbow", num_atoms=3, vmin=0, vmax=2)
    table = [[0] * 6, np.log([0.8, 0.1, 0.1, 0.2, 0.3, 0.5])]
    batch, online = step(0, reward, discount), np.zeros((2, 6))
    # The cross-entropy's gradient is the prediction, which is uniform, minus the target.
    gradients = parts.update(agent, with_tables(agent, online, table), batch).gradients
    assert 1 / 3 - gradients["head"]["bias"][:3] == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("support", [{"vmin": 4}, {"vmin": None, "vmax": 0}, {"num_atoms": 1}])
def test_c51_refuses_an_empty_support(support):
    with pytest.raises(InputError, match="two atoms or more, and vmin below vmax"):
        tabular("rainbow", **support)


def test_mean_q_is_that_of_the_actions_taken():
    agent = tabular("munchausen")
    state = with_tables(agent, [[2, 5], [3, 7]], np.zeros((2, 2)))
    assert parts.update(agent, state, step(action=0)).metrics["mean_q"] == 2
