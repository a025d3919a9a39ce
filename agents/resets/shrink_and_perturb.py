"""Moves all the weights part of the way to fresh ones."""

from typing import Any

import jax
import optax

from agents.agent import Agent, AgentState
from agents.components.statistics import STATISTICS
from agents.resets.resets import Resets
from agents.settings import Count32, Fraction, Traced, configurable
from replay_memory.records import Tree


@configurable
class ShrinkAndPerturb(Resets):
    """Shrink and perturb (Ash and Adams 2020), as Schwarzer et al. 2023 use it.

        weights = keep weights + (1 - keep) fresh weights

    `keep` is `encoder_keep` below the heads, and `head_keep` elsewhere. With both at 0 these are
    the plain resets of Nikishin et al. 2022. The targets get the same with a draw of their own. The
    optimizers restart. The replay and the running statistics stay.
    """

    period: Count32 = 40_000
    encoder_keep: Traced[Fraction] = 0.5
    head_keep: Traced[Fraction] = 0.0

    def reset(
        self, agent: Agent, state: AgentState, batch: Any, key: jax.Array
    ) -> tuple[AgentState, dict[str, jax.Array]]:
        online_key, target_key = jax.random.split(key)
        params = self._blend(agent, state.params, online_key)
        targets = state.target_params and self._blend(agent, state.target_params, target_key)
        optimizer_state = agent.init_state(params).optimizer_state
        return AgentState(params, targets, optimizer_state, state.counters), {}

    def _blend(self, agent: Agent, old: Tree, key: jax.Array) -> Tree:
        fresh, blended = agent.init_params(key), dict(old)
        for name in old.keys() & fresh.keys() - {STATISTICS}:
            keep = self.encoder_keep if name in agent.encoder_names else self.head_keep
            blended[name] = optax.incremental_update(old[name], fresh[name], keep)
        return blended
