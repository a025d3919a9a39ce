"""A reward for reaching observations that are rarely seen."""

import jax
import jax.numpy as jnp

from agents.agent import Metrics
from agents.components.actions import ActionLayout
from agents.imitation.signal import Experience, NoveltySignal
from agents.networks.embedding import Embedding
from agents.networks.modes import init_params
from agents.settings import NonNegative, Traced, configurable
from replay_memory.records import Tree


@configurable
class RND(NoveltySignal):
    """Random network distillation (Burda et al. 2019), of the observation that a step reaches.

    reward = loss = |predictor(s') - random_network(s')|^2
    """

    learning_rate: Traced[NonNegative] = 1e-4

    def init(self, key: jax.Array, example: Experience) -> Tree:
        network = Embedding(self.hidden_sizes)
        params, frozen = (
            init_params(network, own, example.inputs) for own in jax.random.split(key)
        )
        return {**self.with_optimizer(params), "frozen": frozen}

    def reward(self, state: Tree, batch: Experience) -> jax.Array:
        learnt, frozen = (
            jnp.asarray(Embedding(self.hidden_sizes).apply({"params": params}, batch.next_inputs))
            for params in (state["params"], state["frozen"])
        )
        return jnp.square(learnt - frozen).sum(-1)

    def update(
        self,
        state: Tree,
        batch: Experience,
        expert: Experience,
        layout: ActionLayout,
        key: jax.Array,
    ) -> tuple[Tree, Metrics]:
        return self.gradient_step(
            state, lambda params: (self.reward({**state, "params": params}, batch).mean(), {})
        )
