"""A reward for steps whose outcome the agent cannot yet predict."""

import jax
import jax.numpy as jnp

from agents.agent import Metrics
from agents.components.actions import ILLEGAL, ActionLayout
from agents.imitation.signal import Experience, NoveltySignal
from agents.networks.embedding import Dynamics
from agents.networks.modes import init_params
from agents.settings import configurable
from replay_memory.records import Tree


@configurable
class Curiosity(NoveltySignal):
    """The intrinsic curiosity module (Pathak et al. 2017).

        error = |forward(phi(s), a) - phi(s')|^2 / 2
        loss = 10 (0.2 error + 0.8 the error of inverse(phi(s), phi(s')) in guessing a)

    The reward is the error, from the first update on. A step pays 1 at most.
    """

    def init(self, key: jax.Array, example: Experience) -> Tree:
        params = init_params(Dynamics(self.hidden_sizes), key, *example[:3])
        return {**self.with_optimizer(params), "has_learnt": jnp.zeros((), bool)}

    def predict(self, params: Tree, batch: Experience) -> Tree:
        return Dynamics(self.hidden_sizes).apply({"params": params}, *batch[:3])

    def reward(self, state: Tree, batch: Experience) -> jax.Array:
        error, _ = self.predict(state["params"], batch)
        return state["has_learnt"] * jnp.minimum(error, 1 / jnp.float32(self.strength))

    def loss(
        self, params: Tree, batch: Experience, layout: ActionLayout
    ) -> tuple[jax.Array, Metrics]:
        error, guess = self.predict(params, batch)
        continuous, chosen = jnp.split(batch.action, [layout.num_continuous], -1)
        mean, logits = jnp.split(guess, [layout.num_continuous], -1)
        log_p = layout.flat(jax.nn.log_softmax(layout.by_branch(logits, ILLEGAL)))
        inverse = (jnp.square(mean - continuous).sum(-1) - (chosen * log_p).sum(-1)).mean()
        loss = 10 * (0.2 * error.mean() + 0.8 * inverse)
        return loss, {"forward_loss": error.mean(), "inverse_loss": inverse}

    def update(
        self,
        state: Tree,
        batch: Experience,
        expert: Experience,
        layout: ActionLayout,
        key: jax.Array,
    ) -> tuple[Tree, Metrics]:
        state, metrics = self.gradient_step(state, lambda params: self.loss(params, batch, layout))
        return {**state, "has_learnt": jnp.ones((), bool)}, metrics
