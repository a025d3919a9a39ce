"""What value agents and actor-critics share: an encoder below their heads, and auxiliary losses."""

import abc
import dataclasses
from collections.abc import Callable
from typing import Annotated

import jax
import jax.numpy as jnp

from agents.agent import Agent, AgentState, Memory, Metrics
from agents.components import statistics
from agents.components.schedules import final_value
from agents.components.statistics import OBSERVATIONS
from agents.errors import InputError
from agents.networks.cells import Cell
from agents.networks.normalizers import Normalizer, VectorNormalizer, vector_positions
from agents.networks.recurrence import CELLS, CellName, Windows
from agents.off_policy import OffPolicyAgent
from agents.on_policy import OnPolicyAgent, Rollout, next_values
from agents.replay import Replay
from agents.settings import Fixed, Limit, Multiplier, Natural, Size, annotations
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
    recurrent: Fixed[CellName | Cell | None] = None
    memory_size: Fixed[Size] = 64
    sequence_length: Fixed[Multiplier] = 16
    future_steps: Fixed[Annotated[Natural, Limit(1_000)]] = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        if isinstance(self.recurrent, str):
            cell = CELLS[self.recurrent]()
            # A name stays a name, unless its cell has settings to record.
            if any(getattr(cell, name) is not None for name in annotations(type(cell))):
                self.set_field("recurrent", cell)

    @property
    def cell(self) -> Cell | None:
        if isinstance(cell := self.recurrent, str):
            return CELLS[cell](size=self.memory_size)
        return cell and cell.clone(size=cell.size or self.memory_size)

    @property
    def window(self) -> int:
        return cell.window if (cell := self.cell) else 0

    @abc.abstractmethod
    def stored_hidden_state(self, hidden_state: Tree) -> Tree:
        """Returns as much of a cell's state as is stored with the step that it precedes."""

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
    """A replayed sequence follows `burn_in` steps that only refresh the stored hidden state.

    A cell with a window has no stored state, and burns in for at least the steps that it needs.
    """

    burn_in: Fixed[Annotated[Natural, Limit(100_000)]] = 0

    @property
    def burn_in_steps(self) -> int:
        return max(self.burn_in, cell.burn_in) if (cell := self.cell) else 0

    def stored_hidden_state(self, hidden_state: Tree) -> Tree:
        return None if self.window else hidden_state

    @property
    def memory(self) -> Memory:
        memory = super().memory
        assert isinstance(memory, Replay)
        return dataclasses.replace(
            memory,
            sequence_length=self.sequence_length if self.recurrent else None,
            burn_in=self.burn_in_steps,
            future_steps=self.future_steps,
            measured=vector_positions(self.observation_space) if self.normalizer else (),
        )


@dataclasses.dataclass(frozen=True, kw_only=True)
class RolloutNetworkAgent(OnPolicyAgent, NetworkAgent):
    """A recurrent agent cuts its rollout into sequences. Its extras have `carry.memories`."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.recurrent and self.rollout_length % self.sequence_length:
            name = type(self).__name__
            raise InputError(
                f"{name}.rollout_length = {self.rollout_length} must be a multiple of "
                f"{name}.sequence_length = {self.sequence_length} in a recurrent agent."
            )

    @property
    def memory(self) -> Memory:
        return Rollout(self.rollout_length, earlier_steps=max(self.window - 1, 0))

    def stored_hidden_state(self, hidden_state: Tree) -> Tree:
        return jax.tree.map(lambda leaf: leaf[:, -1] if self.window else leaf, hidden_state)

    def rollout_in(self, steps: Step) -> Step:
        if not self.window:
            return steps
        if len(steps.reward) != self.window - 1 + self.rollout_length:
            raise InputError(
                f"The cell of {type(self).__name__} needs the {self.window - 1} steps before each "
                "rollout. Build its memory from the parent's: MyRollout(**vars(super().memory))."
            )
        windows = Windows(steps.extras.carry.memories, steps.ended)
        return with_memories(jax.tree.map(lambda leaf: leaf[self.window - 1 :], steps), windows)

    def next_values(self, rollout: Step, values: Tree, value_after: Callable[[Step], Tree]) -> Tree:
        """Is `on_policy.next_values`. `value_after` finds whole hidden states in its row."""
        if not self.window:
            return next_values(rollout, values, value_after)

        def with_states(step: Step) -> Tree:
            states = rollout.extras.carry.memories.at(step.extras.carry.memories, self.window)
            return value_after(with_memories(step, states))

        rows = with_memories(rollout, jnp.arange(len(rollout.reward)))
        return next_values(rows, values, with_states)

    def first_hidden_states(self, rollout: Step) -> Tree:
        """Returns the states from before each of the sequences that `as_sequences` cuts."""
        if not self.recurrent:
            return None
        stored, length = rollout.extras.carry.memories, self.sequence_length
        if self.window:
            rows = jnp.arange(0, len(rollout.reward), length)
            states = jax.vmap(lambda row: stored.at(row, self.window))(rows)
        else:
            states = jax.tree.map(lambda leaf: leaf[::length], stored)
        return jax.tree.map(lambda leaf: jax.lax.collapse(leaf.swapaxes(0, 1), 0, 2), states)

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


def with_memories(steps: Step, memories: Tree) -> Step:
    carry = steps.extras.carry._replace(memories=memories)
    return steps._replace(extras=steps.extras._replace(carry=carry))
