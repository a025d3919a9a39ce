"""What value agents share: a Q-network, action masks and epsilon-greedy acting."""

import abc
import dataclasses
from typing import Any, ClassVar, Literal, NamedTuple

import jax
import jax.numpy as jnp
from gymnasium.spaces import Discrete, Space

from agents.agent import Mode
from agents.components import statistics
from agents.components.actions import ILLEGAL
from agents.components.schedules import Schedule, remaining, undecayed, value_at
from agents.components.statistics import OBSERVATIONS, TARGET
from agents.errors import InputError
from agents.network_agent import NetworkAgent
from agents.networks import Network, QNetwork, choose_network, modes
from agents.networks.q_network import QNetworkCarry, RecurrentInputs
from agents.settings import Fixed, Fraction, Natural, NonNegative, Traced
from replay_memory.records import Tree
from replay_memory.views import zero_where


class RecurrentExtras(NamedTuple):
    """What a recurrent agent stores with a step. The carry is from before its observation."""

    own: Tree
    carry: QNetworkCarry


@dataclasses.dataclass(frozen=True, kw_only=True)
class ValueAgent(NetworkAgent):
    """Acts epsilon-greedily on `q_values`.

    Epsilon is 1 during warm-up, then moves to `epsilon_train`: linearly over
    `epsilon_decay_period` steps, or exponentially with that time constant. With `epsilon_fn`
    'constant' it is `epsilon_train` throughout. Noisy layers are noisy only in training. A
    recurrent cell may also read the `previous_action` and the `previous_reward`.
    """

    network: Fixed[Network | None] = None
    dueling: Fixed[bool] = False
    noisy: Fixed[bool] = False
    noise_scale: Fixed[NonNegative] = 0.5
    epsilon_fn: Literal["linear", "exponential", "constant"] = "linear"
    epsilon_train: Traced[Fraction | Schedule] = 0.01
    epsilon_eval: Fraction = 0.001
    epsilon_decay_period: Natural = 250_000
    previous_action: Fixed[bool] = False
    previous_reward: Fixed[bool] = False

    encoder_names: ClassVar[tuple[str, ...]] = ("torso", "cell_input", "cell_kernel")

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("previous_action", "previous_reward"):
            if getattr(self, name) and not self.recurrent:
                raise InputError(
                    f"{type(self).__name__}.{name} is an input of the recurrent cell, and there is "
                    "none. Set it to False, or bind recurrent to a cell such as 'gru'."
                )
        self.set_field(
            "network", choose_network(self.network, self.observation_space, self.default_torso)
        )

    @classmethod
    def unmet_need(cls, action_space: Space[Any]) -> str | None:
        return None if isinstance(action_space, Discrete) else "needs Discrete actions"

    @property
    @abc.abstractmethod
    def warm_up(self) -> int:
        """The steps before epsilon starts to fall."""

    def default_torso(self, cls: type[Network]) -> Network:
        return cls()

    @property
    def num_actions(self) -> int:
        return self.layout.num_logits

    @property
    def q_network(self) -> QNetwork:
        assert self.network is not None
        return QNetwork(
            torso=self.network,
            observation_space=self.observation_space,
            stack_size=self.stack_size,
            num_actions=self.num_actions,
            dueling=self.dueling,
            noise_scale=self.noise_scale if self.noisy else None,
            normalizer=self.normalizer,
            cell=self.cell,
            reads_action=self.previous_action,
            reads_reward=self.previous_reward,
        )

    @property
    def reads_rewards(self) -> bool:
        return self.previous_reward

    def example_inputs(self) -> tuple[Tree, ...]:
        """Returns what the Q-network is initialised on."""
        return (self.blank_observation(),)

    def init_params(self, key: jax.Array) -> Tree:
        params = modes.init_params(self.q_network, key, *self.example_inputs())
        return self.q_network.with_statistics(params)

    def init_carry(self, num_envs: int) -> Tree:
        return self.q_network.initial_carry(num_envs) if self.recurrent else ()

    def embed(self, params: Tree, observation: Tree) -> jax.Array:
        inputs = observation, statistics.get(params, OBSERVATIONS)
        return jnp.asarray(modes.apply(self.q_network, params, None, *inputs, method="embed"))

    def legal_actions(self, observation: Tree) -> jax.Array | None:
        is_wrapped = isinstance(observation, RecurrentInputs)
        return super().legal_actions(observation.observation if is_wrapped else observation)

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

    def epsilons(self, step: jax.Array, num_envs: int) -> jax.Array:
        """Returns each environment's epsilon in training."""
        return jnp.broadcast_to(self.epsilon(step), num_envs)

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
        params, inputs = acting_params(params), observation
        if self.recurrent:
            inputs = RecurrentInputs(observation, carry := zero_where(is_first, carry))
        network_key = jax.random.fold_in(key, 1 << 31) if mode is Mode.TRAIN else None
        scores = self.q_values(params, inputs, network_key)
        extras = self.extras(self.mask(scores, observation).max(-1))
        if mode is not Mode.GREEDY:
            in_training = mode is Mode.TRAIN
            epsilon = (
                self.epsilons(step, len(scores))[:, None] if in_training else self.epsilon_eval
            )
            draws = jax.random.uniform(key, (len(scores), 1 + scores.shape[1]))
            scores = jnp.where(draws[:, :1] < epsilon, draws[:, 1:], scores)
        action = self.mask(scores, observation).argmax(-1)
        if not self.recurrent:
            return action, carry, extras
        after = self.carry_after(params, observation, carry, action, jnp.zeros(len(action)))
        stored = carry._replace(memories=self.stored_hidden_state(carry.memories))
        return action, after, RecurrentExtras(extras, stored)

    def carry_after(
        self,
        params: Tree,
        observation: Tree,
        carry: QNetworkCarry,
        action: jax.Array,
        reward: jax.Array,
    ) -> QNetworkCarry:
        _, hidden = self.q_network.advance(params, observation, carry)
        return self.q_network.carry_after(hidden, action, reward)

    def with_action(self, carry: Tree, action: jax.Array) -> Tree:
        if not self.previous_action:
            return carry
        return carry._replace(previous_action=self.layout.one_hot(action[:, None]))

    def observe(self, carry: Tree, reward: jax.Array) -> Tree:
        return carry._replace(previous_reward=reward[:, None]) if self.previous_reward else carry

    def readouts(self, params: Tree, carry: Tree, observation: Tree) -> dict[str, Tree]:
        inputs = RecurrentInputs(observation, carry) if self.recurrent else observation
        q = self.q_values(acting_params(params), inputs)
        masked = self.mask(q, observation)
        greedy = jax.nn.one_hot(masked.argmax(-1), q.shape[-1])
        uniform = jax.nn.softmax(self.mask(jnp.zeros_like(q), observation))
        probabilities = greedy + self.epsilon_eval * (uniform - greedy)
        return {"q_values": q, "value": masked.max(-1), "probabilities": probabilities}

    def networks(self, params: Tree) -> dict[str, tuple[Network, Tree]]:
        return {"q_network": (self.q_network, acting_params(params))}


def acting_params(params: Tree) -> Tree:
    """Returns the parameters to act with, which are the target network's if they hold a copy."""
    if (target := statistics.get(params, TARGET)) is None:
        return params
    return {**statistics.without(params, TARGET), **target}


def take(prediction: Tree, action: jax.Array) -> Tree:
    """Picks each example's action from leaves shaped [batch, action, ...]."""

    def pick(leaf: jax.Array) -> jax.Array:
        # A select has a cheaper gradient than a gather, whose gradient is a scatter.
        chosen = jax.nn.one_hot(action, leaf.shape[1], dtype=bool)
        return jnp.where(jnp.expand_dims(chosen, tuple(range(2, leaf.ndim))), leaf, 0.0).sum(1)

    return jax.tree.map(pick, prediction)
