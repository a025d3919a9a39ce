import jax
import jax.numpy as jnp
import numpy as np
from gymnasium.spaces import Box, Discrete

from agents import MLP, PQNAgent
from replay_memory import Step


def test_the_first_rollouts_mean_is_subtracted_and_then_left_alone():
    agent = PQNAgent(
        observation_space=Box(0, 99, (1,)),
        action_space=Discrete(1),
        network=MLP(hidden_sizes=()),
        centered_gain=2,
    )

    @jax.jit
    def learn(state, seen):
        zeros, flags = jnp.zeros((2, 1)), jnp.zeros((2, 1), bool)
        rollout = Step(seen, flags.astype(int), zeros + 1, flags, flags, seen, zeros)
        return agent.update(*agent.prepare(state, rollout), jax.random.key(0), 0.0)[0]

    state = jax.jit(agent.init)(jax.random.key(0))
    for seen in ([10, 20], [50, 90]):
        state = learn(state, np.float32(seen).reshape(2, 1, 1))
        assert state.params["input_mean"] == 15
    head = {"kernel": np.ones((1, 1)), "bias": np.zeros(1)}
    assert agent.q_values({**state.params, "head": head}, np.float32([[18]])) == 6
