"""What value agents share: a Q-network, action masks and epsilon-greedy acting."""

import abc
import dataclasses
from typing import Any, Literal

import jax
import jax.numpy as jnp
from gymnasium.spaces import Discrete, Space

from agents import spaces
from agents.agent import Agent, Mode
from agents.components.actions import ILLEGAL
from agents.components.schedules import Schedule, remaining, undecayed, value_at
from agents.networks import Network, QNetwork, choose_network
from agents.networks.observations import init_params
from agents.settings import Fixed, Fraction, Natural, NonNegative, Traced
from replay_memory.records import Tree


@dataclasses.dataclass(frozen=True, kw_only=True)
class ValueAgent(Agent):
    """Acts epsilon-greedily on `q_values`.

    Epsilon is 1 during warm-up, then moves to `epsilon_train`: linearly over
    `epsilon_decay_period` steps, or exponentially with that time constant. With `epsilon_fn`
    'constant' it is `epsilon_train` throughout. Noisy layers are noisy only in training.
    """

    network: Fixed[Network | None] = None
    dueling: Fixed[bool] = False
    noisy: Fixed[bool] = False
    noise_scale: Fixed[NonNegative] = 0.5
    epsilon_fn: Literal["linear", "exponential", "constant"] = "linear"
    epsilon_train: Traced[Fraction | Schedule] = 0.01
    epsilon_eval: Fraction = 0.001
    epsilon_decay_period: Natural = 250_000

    def __post_init__(self) -> None:
        super().__post_init__()
        self._resolve(
            "network", choose_network(self.network, self.observation_space, self.default_torso)
        )

    @classmethod
    def misfit(cls, action_space: Space[Any]) -> str | None:
        return None if isinstance(action_space, Discrete) else "needs Discrete actions"

    @property
    @abc.abstractmethod
    def warm_up(self) -> int:
        """The steps before epsilon starts to fall."""

    def default_torso(self, cls: type[Network]) -> Network:
        return cls()

    @property
    def q_network(self) -> QNetwork:
        assert isinstance(self.action_space, Discrete) and self.network is not None
        return QNetwork(
            torso=self.network,
            observation_space=self.observation_space,
            stack_size=self.stack_size,
            num_actions=int(self.action_space.n),
            dueling=self.dueling,
            noise_scale=self.noise_scale if self.noisy else None,
        )

    def init_params(self, key: jax.Array) -> Tree:
        observation = spaces.zeros(self.observation_space, 1, self.stack_size)
        return self.q_network.with_statistics(init_params(self.q_network, key, observation))

    def predict(self, params: Tree, observation: Tree, key: jax.Array | None) -> Tree:
        """Returns what is learnt for each action, with leaves [batch, action, ...].

        Without a key, the prediction is deterministic.
        """
        return self.q_network.run(params, key, observation)[..., 0]

    def expectation(self, prediction: Tree) -> jax.Array:
        """Returns the expected return that a prediction stands for."""
        return jnp.asarray(prediction)

    def q_values(self, params: Tree, observation: Tree, key: jax.Array | None = None) -> jax.Array:
        return self.expectation(self.predict(params, observation, key))

    def mask(self, scores: jax.Array, observation: Tree) -> jax.Array:
        """Puts illegal actions' scores below all others."""
        legal = self.legal_actions(observation)
        return scores if legal is None else jnp.where(legal, scores, ILLEGAL)

    def epsilon(self, step: jax.Array) -> jax.Array:
        final = value_at(self.epsilon_train, step)
        if self.epsilon_fn == "constant":
            return jnp.asarray(final)
        excess = undecayed if self.epsilon_fn == "exponential" else remaining
        return final + (1 - final) * excess(step, self.warm_up, self.epsilon_decay_period)

    def extras(self, best_value: jax.Array) -> Tree:
        """Returns what to store with a step."""
        return ()

    def act(
        self,
        params: Tree,
        carry: Tree,
        observation: Tree,
        is_first: jax.Array,
        key: jax.Array,
        step: jax.Array,
        mode: Mode = Mode.TRAIN,
    ) -> tuple[Tree, Tree, Tree]:
        network_key = jax.random.fold_in(key, 1 << 31) if mode is Mode.TRAIN else None
        scores = self.q_values(params, observation, network_key)
        extras = self.extras(self.mask(scores, observation).max(-1))
        if mode is not Mode.GREEDY:
            epsilon = self.epsilon(step) if mode is Mode.TRAIN else self.epsilon_eval
            draws = jax.random.uniform(key, (len(scores), 1 + scores.shape[1]))
            scores = jnp.where(draws[:, :1] < epsilon, draws[:, 1:], scores)
        return self.mask(scores, observation).argmax(-1), carry, extras

    def readouts(self, params: Tree, carry: Tree, observation: Tree) -> dict[str, Tree]:
        q = self.q_values(params, observation)
        masked = self.mask(q, observation)
        greedy = jax.nn.one_hot(masked.argmax(-1), q.shape[-1])
        uniform = jax.nn.softmax(self.mask(jnp.zeros_like(q), observation))
        probabilities = greedy + self.epsilon_eval * (uniform - greedy)
        return {"q_values": q, "value": masked.max(-1), "probabilities": probabilities}

    def networks(self, params: Tree) -> dict[str, tuple[Network, Tree]]:
        return {"q_network": (self.q_network, params)}


def take(prediction: Tree, action: jax.Array) -> Tree:
    """Picks each example's action from leaves shaped [batch, action, ...]."""

    def pick(leaf: jax.Array) -> jax.Array:
        # A select has a cheaper gradient than a gather, whose gradient is a scatter.
        chosen = jax.nn.one_hot(action, leaf.shape[1], dtype=bool)
        return jnp.where(jnp.expand_dims(chosen, tuple(range(2, leaf.ndim))), leaf, 0.0).sum(1)

    return jax.tree.map(pick, prediction)
