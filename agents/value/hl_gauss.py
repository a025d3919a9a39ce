"""Q-learning by classification, with Gaussian labels on a histogram."""

import dataclasses

import jax
import jax.numpy as jnp
import optax

from agents.agent import AgentState, Metrics, register_agent
from agents.components.optimizers import Adam, Optimizer
from agents.errors import InputError
from agents.networks import QNetwork
from agents.settings import Fixed, Multiplier, Positive, Real, Traced, with_defaults
from agents.value.dqn import DQNAgent
from agents.value.support import clipped_share
from replay_memory.records import Transitions, Tree


@register_agent("hl_gauss")
class HLGaussAgent(DQNAgent):
    """HL-Gauss (Farebrother et al. 2024, "Stop Regressing").

        y = clip(DQN's target, vmin, vmax)
        label_i ~ Phi((edge_i+1 - y) / sigma) - Phi((edge_i - y) / sigma),  summing to 1
        loss = -sum_i label_i log p_i(s, a),  Q(s, a) = sum_i p_i(s, a) centre_i

    `num_atoms` bins divide the range, and sigma is `sigma_ratio` of a bin's width. `vmin` defaults
    to `-vmax`. The loss never reaches zero, so a step's priority is |Q(s, a) - y|.
    """

    num_atoms: Fixed[Multiplier] = 51
    vmin: Fixed[Real | None] = None
    vmax: Fixed[Real] = 10.0
    sigma_ratio: Traced[Positive] = 0.75
    optimizer: Optimizer = dataclasses.field(
        default_factory=with_defaults(Adam, learning_rate=6.25e-5, epsilon=3.125e-4)
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        self.set_field("vmin", vmin := -self.vmax if self.vmin is None else self.vmin)
        if vmin >= self.vmax or self.num_atoms < 2:
            raise InputError(
                f"HLGaussAgent has num_atoms = {self.num_atoms} bins from vmin = {vmin} to vmax = "
                f"{self.vmax}. It needs two bins or more, and vmin below vmax."
            )

    @property
    def edges(self) -> jax.Array:
        assert self.vmin is not None
        return jnp.linspace(self.vmin, self.vmax, self.num_atoms + 1)

    @property
    def q_network(self) -> QNetwork:
        return super().q_network.clone(num_outputs=self.num_atoms)

    def predict(self, params: Tree, observation: Tree, key: jax.Array | None) -> jax.Array:
        """Returns logits over the bins."""
        return self.q_network.run(params, key, observation)

    def expectation(self, prediction: jax.Array) -> jax.Array:
        centres = (self.edges[:-1] + self.edges[1:]) / 2
        return (jax.nn.softmax(prediction) * centres).sum(-1)

    def next_prediction(self, *arguments: Tree) -> jax.Array:
        """DQN's target needs only the mean."""
        return self.expectation(super().next_prediction(*arguments))

    def label(self, target: jax.Array) -> jax.Array:
        sigma = self.sigma_ratio * (self.edges[1] - self.edges[0])
        y = jnp.clip(target, self.vmin, self.vmax)
        masses = jnp.diff(jax.scipy.special.erf((self.edges - y) / (2**0.5 * sigma)))
        return masses / masses.sum()

    def loss(self, prediction: jax.Array, target: jax.Array) -> jax.Array:
        return jnp.asarray(optax.softmax_cross_entropy(prediction, self.label(target)))

    def target_metrics(
        self, state: AgentState, batch: Transitions, key: jax.Array, target: jax.Array
    ) -> Metrics:
        return clipped_share(target[:, None], jnp.ones(1), batch.reward, self.edges)

    def priority(self, loss: jax.Array, prediction: jax.Array, target: jax.Array) -> jax.Array:
        return jnp.abs(self.expectation(prediction) - jnp.clip(target, self.vmin, self.vmax))
