"""Small value agents whose Q-values can be set by hand and whose gradients can be read."""

import dataclasses
import functools
from typing import NamedTuple

import jax
import numpy as np
import optax
from gymnasium.spaces import Box, Discrete

from agents.agent import AGENTS, Agent, AgentState
from agents.components.optimizers import Optimizer
from agents.networks import MLP
from replay_memory import Ring, Step, Transitions

_SAMPLES = {"num_tau_samples": 3, "num_tau_prime_samples": 4, "num_quantile_samples": 5}
SMALL = {
    "dqn": {},
    "rainbow": {"num_atoms": 7, "vmin": -2.0, "vmax": 4.0},
    "quantile": {"num_atoms": 5},
    "implicit_quantile": _SAMPLES,
    "munchausen": {},
    "munchausen_iqn": _SAMPLES,
    "dqn_reg": {},
    "dqn_clipped": {},
}
REPLAY_AGENTS = list(SMALL)
TABLE = MLP(hidden_sizes=())


@dataclasses.dataclass(frozen=True)
class PlainDescent(Optimizer):
    """At rate 1, what a parameter loses in a step is its gradient."""

    learning_rate: float = 1.0

    def transformation(self, learning_rate):
        return optax.sgd(learning_rate)


class Update(NamedTuple):
    state: AgentState
    losses: np.ndarray
    metrics: dict
    gradients: dict


def make(name, **settings):
    defaults = {
        "observation_space": Box(-1, 1, (2,)),
        "action_space": Discrete(3),
        "network": MLP(hidden_sizes=(8,)),
        "optimizer": PlainDescent(),
    }
    return AGENTS[name](**{**defaults, **SMALL.get(name, {}), **settings})


@functools.cache
def _shapes(agent):
    return jax.eval_shape(lambda: agent.init(jax.random.key(0)))


def random_state(agent, seed=0):
    """Online and target parameters differ. NumPy draws them, which spares a compilation."""
    rng = np.random.default_rng(seed)
    return jax.tree.map(
        lambda leaf: (rng.normal(0, 0.5, leaf.shape) * (leaf.dtype.kind == "f")).astype(leaf.dtype),
        _shapes(agent),
    )


def random_batch(size, seed=0):
    rng = np.random.default_rng(seed)
    before, after = np.float32(rng.uniform(-1, 1, (2, size, 2)))
    return Transitions(
        observation=before,
        action=np.int32(rng.integers(3, size=size)),
        reward=np.float32(rng.normal(0, 1.5, size)),
        discount=np.float32(np.resize([0.9, 0.729, 0.0], size)),
        next_observation=after,
        weight=np.float32(rng.uniform(0.1, 1, size)),
    )


@functools.cache
def _compiled_update(agent):
    return jax.jit(lambda state, batch, step: agent.update(state, batch, jax.random.key(0), step))


def update(agent, state, batch, step=0):
    after, losses, metrics = jax.device_get(_compiled_update(agent)(state, batch, np.float32(step)))
    return Update(after, losses, metrics, jax.tree.map(np.subtract, state.params, after.params))


def stored_episode(agent, rewards):
    """Returns the agent's ring, and its state with the first steps of an episode in it."""
    ring, no = agent.memory.buffer(1, 1), np.array([False])
    seen = random_batch(len(rewards) + 1).observation[:, None]
    steps = [
        Step(seen[t], np.int32([0]), np.float32([reward]), no, no, seen[t + 1])
        for t, reward in enumerate(rewards)
    ]
    state = jax.jit(Ring.init, static_argnums=0)(ring, steps[0])
    for step in steps:
        state = jax.jit(Ring.add, static_argnums=0)(ring, state, step)
    return ring, state


def forget_compiled_updates():
    _compiled_update.cache_clear()


def flat(tree):
    return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(tree)])


def assert_close(actual, expected):
    np.testing.assert_allclose(flat(actual), flat(expected), rtol=1e-4, atol=1e-5)


class StandIn:
    """Takes an agent's place in a learner step, with an `update` of its own."""

    gamma = 0.5
    lookahead, with_gamma = Agent.lookahead, Agent.with_gamma
