import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete

from agents import MLP, PQNAgent
from replay_memory import Step
from replay_memory.moments import add_recent, no_moments


def test_the_network_reads_inputs_standardised_by_the_rollouts_so_far():
    agent = PQNAgent(
        observation_space=Box(0, 99, (2,)),
        action_space=Discrete(1),
        network=MLP(hidden_sizes=()),
        normalize_observations=True,
    )

    @jax.jit
    def learn(state, seen):
        zeros, flags = jnp.zeros((2, 1)), jnp.zeros((2, 1), bool)
        rollout = Step(seen, flags.astype(int), zeros + 1, flags, flags, seen, zeros)
        return agent.update(*agent.prepare(state, rollout), jax.random.key(0), 0.0)[0]

    state = jax.jit(agent.init)(jax.random.key(0))
    # The first input has mean 20 and deviation 10. The second never changes, so it has the floor.
    for seen in ([[10, 5], [10, 5]], [[30, 5], [30, 5]]):
        state = learn(state, np.float32(seen)[:, None])
    params = {**state.params, "head": {"kernel": np.ones((2, 1)), "bias": np.zeros(1)}}
    q = agent.q_values(params, np.float32([[50, 5], [20, 6]]))
    np.testing.assert_allclose(q[:, 0], [3, 50], rtol=1e-4)


@pytest.mark.parametrize("stride", [1, 8])
def test_old_samples_fade_by_the_steps_that_they_stand_for(stride):
    old = {**no_moments(), "count": jnp.float32(1e9)}
    new = add_recent(old, jnp.ones(50_000 // stride), stride)
    assert new["mean"] == pytest.approx(0.5)
