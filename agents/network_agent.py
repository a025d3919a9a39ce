"""What value agents and actor-critics share: an encoder below their heads, and auxiliary losses."""

import abc
import dataclasses
from typing import Annotated

import jax
import jax.numpy as jnp

from agents.agent import Agent, AgentState, Memory, Metrics
from agents.components import statistics
from agents.components.schedules import final_value
from agents.components.statistics import OBSERVATIONS
from agents.errors import InputError
from agents.networks.encoder import Cell
from agents.networks.normalizers import Normalizer, VectorNormalizer, vector_positions
from agents.off_policy import OffPolicyAgent
from agents.on_policy import OnPolicyAgent
from agents.replay import Replay
from agents.settings import Fixed, Limit, Multiplier, Natural, Size
from replay_memory import Step, Transitions, views
from replay_memory.records import Tree

# Keeps an auxiliary loss's draws apart from those of the agent's own.
_AUXILIARY_STREAM = 1 << 30


@dataclasses.dataclass(frozen=True, kw_only=True)
class NetworkAgent(Agent):
    """An agent whose heads read an `Encoder`.

    Attributes:
        normalize_observations: Standardises vectors by the running statistics of training.
        recurrent: Ends each encoder in a cell of `memory_size` units, which is trained on
            sequences of `sequence_length` steps.
        future_steps: How many steps `auxiliary_loss` finds in `batch.future`.
    """

    normalize_observations: Fixed[bool] = False
    recurrent: Fixed[Cell | None] = None
    memory_size: Fixed[Size] = 64
    sequence_length: Fixed[Multiplier] = 16
    future_steps: Fixed[Annotated[Natural, Limit(1_000)]] = 0

    @property
    def normalizer(self) -> Normalizer | None:
        return VectorNormalizer() if self.normalize_observations else None

    def normalize(self, params: Tree, observation: Tree) -> Tree:
        if not isinstance(normalizer := self.normalizer, VectorNormalizer):
            return observation
        moments = statistics.get(params, OBSERVATIONS)
        return normalizer.normalize(self.observation_space, moments, observation)

    @abc.abstractmethod
    def embed(self, params: Tree, observation: Tree) -> jax.Array:
        """Returns the output of the torso below the values, before any recurrent cell."""

    def auxiliary_loss(
        self, params: Tree, state: AgentState, batch: Transitions, key: jax.Array
    ) -> tuple[jax.Array | float, Metrics]:
        """Returns a loss to add to the agent's own, and metrics. Its gradient is in `params`.

        The loss is one number, or one for each example, which the importance weights then weigh.
        Add any parameters of its own in `init_params`, as `params["auxiliary"]`.
        """
        return 0.0, {}

    @property
    def has_auxiliary_loss(self) -> bool:
        return type(self).auxiliary_loss is not NetworkAgent.auxiliary_loss

    def weighted_auxiliary_loss(
        self, params: Tree, state: AgentState, batch: Transitions | None, key: jax.Array
    ) -> tuple[jax.Array | float, Metrics]:
        if batch is None or not self.has_auxiliary_loss:
            return 0.0, {}
        key = jax.random.fold_in(key, _AUXILIARY_STREAM)
        result = self.auxiliary_loss(params, state, batch, key)
        if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)):
            raise InputError(
                f"{type(self).__name__}.auxiliary_loss must return a loss and a dict of metrics, "
                "as in `return loss, {}`."
            )
        losses, metrics = result
        if jnp.shape(losses) not in ((), batch.weight.shape):
            raise InputError(
                f"{type(self).__name__}.auxiliary_loss gave a loss of shape {jnp.shape(losses)}. "
                f"Return one number, or one for each of the {len(batch.weight)} examples."
            )
        loss = (batch.weight * losses).mean() if jnp.ndim(losses) else jnp.asarray(losses)
        return loss, {"auxiliary_loss": loss, **metrics}


@dataclasses.dataclass(frozen=True, kw_only=True)
class ReplayNetworkAgent(OffPolicyAgent, NetworkAgent):
    """A replayed sequence follows `burn_in` steps that only refresh the stored hidden state."""

    burn_in: Fixed[Annotated[Natural, Limit(100_000)]] = 0

    @property
    def memory(self) -> Memory:
        memory = super().memory
        assert isinstance(memory, Replay)
        return dataclasses.replace(
            memory,
            sequence_length=self.sequence_length if self.recurrent else None,
            burn_in=self.burn_in if self.recurrent else 0,
            future_steps=self.future_steps,
            measured=vector_positions(self.observation_space) if self.normalizer else (),
        )


@dataclasses.dataclass(frozen=True, kw_only=True)
class RolloutNetworkAgent(OnPolicyAgent, NetworkAgent):
    """A recurrent agent cuts its rollout into sequences."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.recurrent and self.rollout_length % self.sequence_length:
            name = type(self).__name__
            raise InputError(
                f"{name}.rollout_length = {self.rollout_length} must be a multiple of "
                f"{name}.sequence_length = {self.sequence_length} in a recurrent agent."
            )

    def as_sequences(self, rollout: Tree) -> Tree:
        """Cuts [time, env] leaves into [sequence, time]. Without a cell, a sequence is one step."""
        length = self.sequence_length if self.recurrent else 1

        def cut(leaf: jax.Array) -> jax.Array:
            time, envs, *rest = leaf.shape
            return leaf.swapaxes(0, 1).reshape(time * envs // length, length, *rest)

        return jax.tree.map(cut, rollout)

    def auxiliary_batch(self, rollout: Step) -> Transitions | None:
        """Returns the [time, env] steps as a replay would give them, if a loss is to read them."""
        if not self.has_auxiliary_loss:
            return None
        return views.of_rollout(rollout, final_value(self.gamma), self.future_steps)
