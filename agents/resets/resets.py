"""When a reset is due."""

import abc
import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp

from agents.agent import Agent, AgentState
from agents.components.control import update_if
from agents.components.metrics import Mean, Metric
from agents.settings import Count32, Natural, Settings
from replay_memory.records import Tree, cast_like

UPDATES_SINCE_RESET = "updates_since_reset"
# Keeps a reset's draws apart from those of the update before it.
_STREAM = (1 << 30) + 1


@dataclasses.dataclass(frozen=True, kw_only=True)
class Resets(Settings, abc.ABC):
    """Resets after every `period` updates, but not after `last_step` environment steps."""

    period: Count32
    last_step: Natural | None = None

    @abc.abstractmethod
    def reset(
        self, agent: Agent, state: AgentState, batch: Any, key: jax.Array
    ) -> tuple[AgentState, dict[str, jax.Array]]:
        """Returns the new state, and numbers to average over an iteration's resets."""

    def after_update(
        self, agent: Agent, state: AgentState, batch: Any, key: jax.Array, step: jax.Array
    ) -> tuple[AgentState, dict[str, Metric]]:
        updates = jnp.minimum(state.counters[UPDATES_SINCE_RESET], 2**31 - 2) + 1
        is_due = updates >= self.period
        if self.last_step is not None:
            is_due &= step <= float(self.last_step)
        counters = {**state.counters, UPDATES_SINCE_RESET: jnp.where(is_due, 0, updates)}
        state, key = state._replace(counters=counters), jax.random.fold_in(key, _STREAM)
        reset = jax.jit(functools.partial(self.reset, agent), inline=True)

        def turn(before: Tree, *inputs: Tree) -> Tree:
            after, numbers = reset(before[0], *inputs)
            return cast_like(before, (agent.keep_frozen(before[0], after), numbers))

        zeros = jax.tree.map(jnp.zeros_like, reset.eval_shape(state, batch, key)[1])
        state, numbers = update_if(is_due, turn, (state, zeros), batch, key)
        turns = is_due.astype(jnp.int32)
        return state, {name: Mean(value, turns) for name, value in numbers.items()}
