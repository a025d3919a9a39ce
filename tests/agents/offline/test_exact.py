"""Each offline agent must settle on values that follow from its formulas, on small bandits."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete

from agents import MLP, Adam, LinearSchedule, Policy, ReplayBuffer
from agents.agent import AGENTS
from replay_memory.dataset import DatasetBuilder, Share
from runners.core.offline import OfflineLoop
from runners.drivers.compiled import OfflineDriver
from tests.agents.value import parts

ONE, UPDATES = Box(0, 1, (1,)), 2_500
START, BANDIT = np.zeros(1, "f"), np.ones(1, "f")
GRID = np.stack(np.meshgrid(*[np.linspace(-1, 1, 33, dtype="f")[1::2]] * 2), -1).reshape(-1, 2)


def trained(name, episodes, action_space=None, **settings):
    """`episodes` are observations, actions and rewards, and each terminates."""
    agent = AGENTS[name](
        observation_space=ONE,
        action_space=action_space or Box(-1, 1, (2,)),
        **{
            "network": MLP(hidden_sizes=(16,)),
            "optimizer": Adam(learning_rate=LinearSchedule(start=0.03, steps=UPDATES)),
            "replay": ReplayBuffer(batch_size=128),
            "normalize_observations": False,
            **({} if name == "bc" else {"tau": 0.1}),
            **settings,
        },
    )
    steps = sum(len(rewards) for *_, rewards in episodes)
    builder = DatasetBuilder(BANDIT, episodes[0][1][0], [Share(steps, len(episodes))])
    for episode in episodes:
        builder.add(*episode, terminated=True)
    driver = OfflineDriver(OfflineLoop(agent, builder.finish()))
    driver.start(driver.loop.init_agent(jax.random.key(0)), [0])
    while driver.step < UPDATES:
        driver.run(UPDATES - driver.step)
    return Policy(agent, driver.agent_state.params)


# The action is even over the square, and the reward is 10 + a1.
ONE_STEP = [(np.stack([BANDIT] * 2), a[None], 10 + a[:1]) for a in GRID]
# Layer normalisation needs more units to fit a plane.
REBRAC = {"actor_penalty": 0.2, "network": MLP(hidden_sizes=(48,))}


@pytest.mark.parametrize(
    ("name", "settings", "first"),
    [("bc", {}, 0.0), ("td3_bc", {}, 0.244), ("rebrac", REBRAC, 0.244)],
)
def test_the_actor_balances_value_and_cloning(name, settings, first):
    action = trained(name, ONE_STEP, **settings).act(BANDIT)
    assert action == pytest.approx([first, 0], abs=0.03)


def test_iql_finds_the_expectile_and_the_weighted_mean():
    policy = trained("iql", ONE_STEP)
    assert policy.agent.value(policy.params, BANDIT[None]).item() == pytest.approx(10.209, abs=0.03)
    assert policy.act(BANDIT) == pytest.approx([0.672, 0], abs=0.03)


def test_rebracs_critic_pays_for_leaving_the_next_action():
    seen = np.stack([START, BANDIT, BANDIT])
    episodes = [
        (seen, np.stack([b, a]), np.array([0, 10 + a[0]]))
        for a, b in zip(GRID, np.random.default_rng(0).permutation(GRID), strict=True)
    ]
    policy = trained("rebrac", episodes, **REBRAC, critic_penalty=1.0)
    assert policy.value(START) == pytest.approx(9.35, abs=0.1)


def test_rebrac_leaves_out_a_step_whose_next_action_is_unknown():
    agent = AGENTS["rebrac"](
        observation_space=ONE,
        action_space=ONE,
        replay=ReplayBuffer(batch_size=1),
        network=parts.TABLE,
    )
    builder = DatasetBuilder(BANDIT, BANDIT, [Share(2, 2)])
    for terminated in (True, False):
        builder.add(np.ones((2, 1)), np.ones((1, 1)), [100.0], terminated)
    loop = OfflineLoop(agent, builder.finish())
    rows, state = loop.readable(loop.shapes[1].buffer_state), agent.init(jax.random.key(0))
    batch = agent.memory.sample(agent, loop.buffer, rows, jax.random.key(0), 16)
    result = parts.update(agent, state, batch)
    assert 0 < (batch.discount == 0).mean() < 1
    parts.assert_close(
        result.metrics["critic_loss"], ((batch.discount == 0) * result.losses).mean()
    )


@pytest.mark.parametrize(
    ("weight", "expected"), [(0.0, (0, 1)), (0.1, (0.056, 0.493)), (1.0, (0.196, -0.765))]
)
def test_cql_holds_down_the_rare_action(weight, expected):
    """'mse' is the whole squared error, so the weight is twice that for half of it."""
    episodes = [(np.stack([BANDIT] * 2), np.int32([a]), [a]) for a in [0] * 9 + [1]]
    settings = {"cql_weight": 2 * weight, "loss_type": "mse"}
    assert trained("dqn", episodes, Discrete(2), **settings).q_values(BANDIT) == pytest.approx(
        expected, abs=0.03
    )


@pytest.mark.parametrize("name", ["rainbow", "implicit_quantile"])
def test_cqls_penalty_is_over_the_expected_values_of_actions(name):
    agent, batch = parts.make(name, cql_weight=2.0), parts.random_batch(5)
    state = parts.random_state(agent)
    _, key = jax.random.split(jax.random.key(0))
    q = agent.expectation(agent.predict_online(state.params, batch.observation, key))
    penalties = jnp.log(jnp.exp(q).sum(1)) - q[np.arange(5), batch.action]
    result, plain = (parts.update(own, state, batch) for own in (agent, parts.make(name)))
    parts.assert_close(result.metrics["cql_loss"], (batch.weight * penalties).mean())
    parts.assert_close(result.losses, plain.losses)
    assert not np.allclose(parts.flat(result.gradients), parts.flat(plain.gradients))
