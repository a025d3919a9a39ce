"""Categorical distributional Q-learning."""

import dataclasses
from typing import Literal

import jax
import jax.numpy as jnp
import optax

from agents.agent import AgentState, Metrics, register_agent
from agents.components.optimizers import Adam, Optimizer
from agents.errors import InputError
from agents.losses import project_distribution
from agents.networks import QNetwork
from agents.off_policy import Horizon
from agents.settings import Fixed, Multiplier, Real, with_defaults
from agents.value.dqn import DQNAgent
from agents.value.support import clipped_share
from replay_memory.records import Transitions, Tree


@register_agent("rainbow")
class RainbowAgent(DQNAgent):
    """Rainbow (Hessel et al. 2018): C51 (Bellemare et al. 2017), n-step returns and priorities.

        m = project(r + gamma z, p_target(s', a')),  a' = argmax_a sum_i z_i p_target_i(s', a)
        loss = -sum_i m_i log p_i(s, a)

    `noisy`, `dueling` and `double_dqn` add the paper's other three parts. `vmin` defaults to
    `-vmax`.
    """

    num_atoms: Fixed[Multiplier] = 51
    vmin: Fixed[Real | None] = None
    vmax: Fixed[Real] = 10.0
    update_horizon: Horizon = 3
    replay_scheme: Fixed[Literal["uniform", "prioritized"]] = "prioritized"
    optimizer: Optimizer = dataclasses.field(
        default_factory=with_defaults(Adam, learning_rate=6.25e-5, epsilon=1.5e-4)
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        vmin = -self.vmax if self.vmin is None else self.vmin
        if vmin >= self.vmax or self.num_atoms < 2:
            raise InputError(
                f"RainbowAgent's support has num_atoms = {self.num_atoms} from vmin = {vmin} to "
                f"vmax = {self.vmax}. It needs two atoms or more, and vmin below vmax."
            )
        self.set_field("vmin", vmin)

    @property
    def support(self) -> jax.Array:
        assert self.vmin is not None
        return jnp.linspace(self.vmin, self.vmax, self.num_atoms)

    @property
    def q_network(self) -> QNetwork:
        return super().q_network.clone(num_outputs=self.num_atoms)

    def predict(self, params: Tree, observation: Tree, key: jax.Array | None) -> jax.Array:
        """Returns logits over the support."""
        return self.q_network.run(params, key, observation)

    def expectation(self, prediction: jax.Array) -> jax.Array:
        return (jax.nn.softmax(prediction) * self.support).sum(-1)

    def target(self, state: AgentState, batch: Transitions, key: jax.Array) -> jax.Array:
        p = jax.nn.softmax(self.next_prediction(state, batch, key))
        z = batch.reward[:, None] + batch.discount[:, None] * self.support
        return jax.vmap(project_distribution, (0, 0, None))(z, p, self.support)

    def loss(self, prediction: jax.Array, target: jax.Array) -> jax.Array:
        return jnp.asarray(optax.softmax_cross_entropy(prediction, target))

    def target_metrics(
        self, state: AgentState, batch: Transitions, key: jax.Array, target: jax.Array
    ) -> Metrics:
        """The compiler shares p with `target`. Of a subclass's own target, nothing is known."""
        if type(self).target is not RainbowAgent.target:
            return {}
        p = jax.nn.softmax(self.next_prediction(state, batch, key))
        z = batch.reward[:, None] + batch.discount[:, None] * self.support
        return clipped_share(z, p, batch.reward, self.support)
