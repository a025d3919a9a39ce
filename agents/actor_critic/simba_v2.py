"""The soft actor-critic on the hypersphere, with categorical critics and scaled rewards."""

import dataclasses
from collections.abc import Mapping
from typing import Annotated, ClassVar

import jax
import jax.numpy as jnp
import optax

from agents.actor_critic.sac import SACAgent
from agents.agent import AgentState, Metrics, register_agent
from agents.components.optimizers import Adam, Optimizer
from agents.components.schedules import LinearSchedule, final_value
from agents.losses import project_distribution
from agents.networks import Network
from agents.networks.simba import SimBaV2, SimBaV2Head
from agents.settings import (
    Count,
    Fixed,
    Limit,
    Natural,
    Positive,
    Range,
    Real,
    Traced,
    with_defaults,
)
from replay_memory.records import Step, Transitions, Tree

_adam = with_defaults(Adam, learning_rate=LinearSchedule(start=1e-4, end=5e-5))
_DIVISOR = "reward_divisor"


def _with_divisor(params: Tree, divisor: jax.Array) -> Tree:
    return {**params, "statistics": {**params.get("statistics", {}), _DIVISOR: divisor}}


@register_agent("simba_v2")
class SimbaV2Agent(SACAgent):
    """SimbaV2 (Lee et al. 2025, "Hyperspherical Normalization for Scalable Deep RL").

        G = gamma G + r along each episode,  c = max(deviation of G, max |G| / vmax)
        p = the distribution of the target critic with the lowest mean at (s', a'),  a' ~ pi(.|s')
        m = project(r / c + gamma (z - alpha log pi(a'|s')), p)
        critic_loss = -sum_i sum_j m_j log p_i(s, a)_j

    The `num_atoms` returns z span -`vmax` to `vmax`. The actor and the temperature take SAC's
    steps. After each step, every unit's incoming weights are scaled back to length 1.
    """

    num_atoms: Fixed[Annotated[int, Range(lambda x: x >= 2, "of 2 or more"), Limit(100_000)]] = 101
    vmax: Fixed[Positive] = 5.0
    actor_network: Fixed[Network | None] = dataclasses.field(
        default_factory=with_defaults(SimBaV2, width=128, num_blocks=1)
    )
    critic_network: Fixed[Network | None] = dataclasses.field(
        default_factory=with_defaults(SimBaV2, width=512, num_blocks=2)
    )
    optimizer: Optimizer = dataclasses.field(default_factory=_adam)
    normalize_observations: Fixed[bool] = True
    observation_clip: Fixed[Positive] = 1e6
    log_std_range: Fixed[tuple[Real, ...]] = (-10.0, 2.0)
    initial_temperature: Fixed[Positive] = 0.01
    target_entropy_per_dimension: Traced[Real] = -0.5
    min_replay_history: Natural = 5_000
    updates_per_period: Annotated[Count, Limit(1_000_000)] = 2

    takes_discrete_actions: ClassVar[bool] = False

    @property
    def critic_outputs(self) -> int:
        return self.num_atoms

    def critic_head(self, size: int) -> Network:
        return SimBaV2Head(size)

    def actor_head(self, size: int) -> Network:
        return SimBaV2Head(size, parts=2)

    @property
    def support(self) -> jax.Array:
        return jnp.linspace(-self.vmax, self.vmax, self.num_atoms)

    def expectation(self, q: jax.Array) -> jax.Array:
        return (jax.nn.softmax(q) * self.support).sum(-1)

    def init_params(self, key: jax.Array) -> Tree:
        return _with_divisor(self.after_optimizer(super().init_params(key)), jnp.ones(()))

    def after_optimizer(self, weights: Tree) -> Tree:
        def normalize(path: Tree, leaf: jax.Array) -> jax.Array:
            is_matrix = path[0].key in ("actor", "critic") and leaf.ndim == 2
            return leaf / jnp.linalg.norm(leaf, axis=0) if is_matrix else leaf

        return jax.tree.map_with_path(normalize, weights)

    def measure(self, before: Mapping[str, jax.Array], step: Step) -> dict[str, jax.Array]:
        reward = self.learnt_reward(step.reward)
        return {"return": final_value(self.gamma) * before["return"] + reward}

    def update(
        self, state: AgentState, batch: Transitions, key: jax.Array, step: jax.Array
    ) -> tuple[AgentState, jax.Array, Metrics]:
        returns = state.running_statistics["return"]
        largest = jnp.maximum(returns["max"], -returns["min"])
        divisor = jnp.maximum(jnp.sqrt(returns["variance"] + 1e-8), largest / self.vmax)
        state = state._replace(params=_with_divisor(state.params, divisor))
        state, priorities, metrics = super().update(state, batch, key, step)
        return state, priorities, {**metrics, _DIVISOR: divisor}

    def readouts(self, params: Tree, carry: Tree, observation: Tree) -> dict[str, Tree]:
        value = super().readouts(params, carry, observation)["value"]
        return {"value": value * params["statistics"][_DIVISOR]}

    def next_value(self, state: AgentState, batch: Transitions, key: jax.Array) -> Tree:
        logits, entropy_cost = self.next_prediction(state, batch, key)
        lowest = logits[jnp.arange(len(logits)), self.expectation(logits).argmin(1)]
        return self.support - entropy_cost[:, None], jax.nn.softmax(lowest)

    def target(self, state: AgentState, batch: Transitions, next_value: Tree) -> jax.Array:
        (next_z, p), divisor = next_value, state.params["statistics"][_DIVISOR]
        z = batch.reward[:, None] / divisor + batch.discount[:, None] * next_z
        return jax.vmap(project_distribution, (0, 0, None))(z, p, self.support)

    def critic_loss(self, q: jax.Array, target: jax.Array) -> jax.Array:
        return jnp.asarray(optax.softmax_cross_entropy(q, target)).sum()
