"""SPR with a larger network, resets, and returns that lengthen their discount after each."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from agents.agent import AgentState, Lookahead, register_agent
from agents.components.optimizers import AdamW, Optimizer
from agents.networks import MLP, ImpalaCNN
from agents.resets.resets import Resets
from agents.resets.shrink_and_perturb import ShrinkAndPerturb
from agents.settings import (
    Count,
    Fixed,
    Fraction,
    Multiplier,
    Size,
    Stateful,
    Traced,
    with_defaults,
)
from agents.value.spr import SPRAgent

_adamw = with_defaults(
    AdamW, learning_rate=1e-4, epsilon=1.5e-4, weight_decay=0.1, decay_biases=False
)


@register_agent("bbf")
class BBFAgent(SPRAgent):
    """BBF (Schwarzer et al. 2023, "Bigger, Better, Faster"). The loss is SPR's.

        f = min(1, updates since the start or the last shrink and perturb / annealing_updates)
        n = round(initial_update_horizon^(1 - f) update_horizon^f)
        1 - discount = (1 - initial_gamma)^(1 - f) (1 - gamma)^f

    The target network follows by Polyak averaging, and is the one that acts.
    """

    projection_size: Fixed[Size] = 2_048
    noisy: Fixed[bool] = False
    tau: Traced[Fraction | None] = 0.005
    act_with_target: Fixed[bool] = True
    optimizer: Optimizer = dataclasses.field(default_factory=_adamw)
    resets: Stateful[Resets | None] = dataclasses.field(default_factory=ShrinkAndPerturb)
    gamma: Traced[Fraction] = 0.997
    initial_gamma: Traced[Fraction] = 0.97
    update_horizon: Fixed[Multiplier] = 3
    initial_update_horizon: Fixed[Multiplier] = 10
    annealing_updates: Count = 10_000

    def default_torso(self, cls: type[Any]) -> Any:
        return cls() if cls is MLP else with_defaults(ImpalaCNN, channels=(64, 128, 128))()

    @property
    def longest_horizon(self) -> int:
        return max(self.initial_update_horizon, self.update_horizon)

    def lookahead(self, state: AgentState, step: jax.Array) -> Lookahead:
        if isinstance(self.resets, ShrinkAndPerturb):
            updates = state.counters["updates_since_reset"]
        else:
            periods = (step - float(self.min_replay_history)) / float(self.update_period)
            updates = periods * self.updates_per_period
        f = jnp.clip(updates / float(self.annealing_updates), 0.0, 1.0)
        horizon = self.initial_update_horizon ** (1 - f) * self.update_horizon**f
        gamma = 1 - (1 - self.initial_gamma) ** (1 - f) * (1 - self.gamma) ** f
        return Lookahead(gamma, jnp.round(horizon).astype(jnp.int32))
