"""What the DQN base does around the loss: targets, clipping, priorities and exploration."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from agents.components.metrics import Mean
from agents.components.optimizers import Adam
from agents.components.schedules import LinearSchedule
from agents.errors import InputError
from agents.replay import ReplayBuffer
from agents.value.pqn import PQNExamples
from tests import support
from tests.agents.value import parts

BATCH = parts.random_batch(16)


def test_tau_moves_the_target_and_the_rate_moves_the_online_network():
    agent = parts.make("dqn", tau=0, optimizer=Adam(learning_rate=0.01))
    first = jax.device_get(jax.jit(agent.init_state)(parts.random_state(agent).params))
    assert support.trees_equal(first.params, first.target_params)

    second = parts.update(agent, first, BATCH).state
    assert not support.trees_equal(second.params, first.params)
    assert support.trees_equal(second.target_params, first.target_params)

    agent = parts.make("dqn", tau=0.01, optimizer=Adam(learning_rate=0))
    third = parts.update(agent, second, BATCH).state
    assert support.trees_equal(third.params, second.params)
    gap = parts.flat(second.params) - parts.flat(second.target_params)
    moved = parts.flat(third.target_params) - parts.flat(second.target_params)
    np.testing.assert_allclose(moved, 0.01 * gap, atol=3e-7)


@pytest.mark.parametrize(
    ("update_period", "updates_per_period", "target_period", "copying_updates"),
    [
        (4, 1, 10, [3, 5, 8, 10]),
        (4, 1, 1, list(range(1, 13))),
        (2, 3, 4, [6, 12]),
        (4, 1, 10**12, []),
        (10**12, 1, 10, list(range(1, 13))),
    ],
)
def test_the_target_period_counts_environment_steps(
    update_period, updates_per_period, target_period, copying_updates
):
    periods = {"update_period": update_period, "updates_per_period": updates_per_period}
    agent = parts.make("dqn", **periods, target_update_period=target_period)
    state, copied = agent.init_state(np.float32(0)), []
    update_target = jax.jit(agent.update_target)
    for update in range(1, 13):
        state = update_target(state._replace(params=np.float32(update)))
        copied += [update] * (float(state.target_params) == update)
    assert copied == copying_updates


@pytest.mark.parametrize("name", ["dqn", "pqn"])
def test_the_gradient_is_clipped_and_its_norm_is_logged_unclipped(name):
    agent = parts.make(name, max_gradient_norm=0.01)
    batch = BATCH if name == "dqn" else PQNExamples(BATCH.observation, BATCH.action, BATCH.reward)
    result = parts.update(agent, parts.random_state(agent), batch)
    assert np.linalg.norm(parts.flat(result.gradients)) == pytest.approx(0.01, rel=1e-3)
    assert result.metrics["gradient_norm"] > 0.1


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, [1, 1, 0.55, 0.1, 0.1]),
        ({"epsilon_decay_period": 0}, [1, 0.1, 0.1, 0.1, 0.1]),
        ({"epsilon_fn": "constant"}, [0.1] * 5),
        ({"epsilon_fn": "exponential"}, [1, 1, 0.645878, 0.431091, 0.1]),
        (
            {"epsilon_fn": "constant", "epsilon_train": LinearSchedule(start=0.3, steps=300)},
            [0.3, 0.2, 0.1, 0, 0],
        ),
    ],
)
def test_epsilon_falls_from_the_end_of_warm_up(settings, expected):
    base = {"min_replay_history": 100, "epsilon_decay_period": 200, "epsilon_train": 0.1}
    agent = parts.make("dqn", **{**base, **settings})
    found = jax.jit(jax.vmap(agent.epsilon))(np.float32([0, 100, 200, 300, 2**33]))
    assert found.tolist() == pytest.approx(expected, abs=1e-6)


def test_pqn_has_no_warm_up():
    agent = parts.make("pqn", epsilon_decay_period=200, epsilon_train=0.1)
    assert jax.jit(agent.epsilon)(np.float32(100)) == pytest.approx(0.55)


def test_both_exponents_of_priority_follow_their_schedules():
    """The stand-in agent's loss is the reward, and its metrics are the batch."""

    class Echo(parts.StandIn):
        def update(self, state, batch, key, step):
            return state, batch.reward, {"reward": Mean(batch.reward), "weight": Mean(batch.weight)}

    replay = ReplayBuffer(
        replay_capacity=8,
        batch_size=1200,
        priority_exponent=LinearSchedule(start=1, steps=100),
        importance_exponent=LinearSchedule(start=0, end=1, steps=50),
    )
    agent = parts.make("dqn", replay=replay, replay_scheme="prioritized")
    ring, state = parts.stored_episode(agent, [1, -9, 0])

    @jax.jit
    def learn(state, step):
        return agent.memory.learn(Echo(), None, ring, state, jax.random.key(0), jnp.float32(step))

    # At step 50 the exponents are 0.5 and 1. A step with no loss keeps a small chance.
    state = learn(state, 50).buffer_state
    assert state.priorities.levels[0].tolist()[0][:3] == pytest.approx([1, 3, 1e-5])
    drawn = {name: np.array(mean.value) for name, mean in learn(state, 50).metrics.items()}
    assert (drawn["reward"] == -9).sum() == pytest.approx(900, abs=2)
    weights = dict(zip(drawn["reward"], drawn["weight"], strict=True))
    assert weights[1] / weights[-9] == pytest.approx(3)

    # From step 100 the priority exponent is 0, and so draws are uniform and weights are 1.
    drawn = jax.device_get(
        learn(learn(learn(state, 100).buffer_state, 100).buffer_state, 100).metrics
    )
    assert (drawn["weight"].value == 1).all()
    rewards = drawn["reward"].value
    assert (rewards == -9).sum() == pytest.approx((rewards == 1).sum(), abs=2)


@pytest.mark.parametrize("num_envs", [1, 8])
def test_no_update_is_due_before_a_whole_transition_is_stored(num_envs):
    agent = parts.make("dqn", min_replay_history=0, update_period=1, update_horizon=3)
    due = agent.memory.learner_steps_by(num_envs * np.arange(5), num_envs)
    assert due.tolist() == [0, 0, 0, num_envs, 2 * num_envs]


@pytest.mark.parametrize(
    ("capacity", "message"), [(23, "Make it 24 or more"), (10**10, "The limit is 1,000,000,000")]
)
def test_a_capacity_that_cannot_work_is_refused(capacity, message):
    with pytest.raises(InputError, match=f"ReplayBuffer.replay_capacity.*{message}"):
        agent = parts.make("dqn", update_horizon=3, replay=ReplayBuffer(replay_capacity=capacity))
        agent.memory.buffer(4, 1)
