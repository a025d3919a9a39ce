"""A reward for looking like the expert."""

from typing import ClassVar

import jax
import jax.numpy as jnp

from agents.agent import Metrics
from agents.components.actions import ActionLayout
from agents.imitation.signal import Experience, LearntSignal
from agents.networks.embedding import Discriminator
from agents.networks.modes import init_params
from agents.settings import Fixed, NonNegative, configurable
from replay_memory.records import Tree

_EPSILON = 1e-7
_MOST_INFORMATION, _BETA_RATE = 0.5, 5e-4


@configurable
class GAIL(LearntSignal):
    """GAIL (Ho and Ermon 2016). D is the chance that a step is the expert's.

        loss = -log D(expert's step) - log(1 - D(own step)) + gradient_penalty (|grad D| - 1)^2

    Attributes:
        use_actions: Whether D sees the action and the termination beside the observation.
        unbiased: The reward is log D - log(1 - D), and a termination leads to an absorbing state
            that D scores too (Kostrikov et al. 2019). Otherwise it is -log(1 - D), which pays for
            staying alive.
        gradient_penalty: The weight that holds D's slope near 1 between the two batches.
        variational: Adds the information bottleneck of Peng et al. 2019.
    """

    use_actions: Fixed[bool] = False
    unbiased: bool = True
    gradient_penalty: NonNegative = 10.0
    variational: Fixed[bool] = False

    needs_demonstrations: ClassVar[bool] = True

    @property
    def network(self) -> Discriminator:
        return Discriminator(self.hidden_sizes, self.variational)

    def init(self, key: jax.Array, example: Experience) -> Tree:
        params = init_params(self.network, key, _flagged(self.inputs(example), 0.0))
        return {**self.with_optimizer(params), "beta": jnp.zeros(())}

    def inputs(self, batch: Experience) -> Tree:
        ended = batch.terminated[:, None].astype(jnp.float32)
        return (batch.inputs, batch.action, ended) if self.use_actions else batch.inputs

    def discriminate(self, params: Tree, inputs: Tree, key: jax.Array | None = None) -> Tree:
        return self.network.apply({"params": params}, _flagged(inputs, 0.0), key)

    def absorbing_logit(self, params: Tree, inputs: Tree, key: jax.Array | None = None) -> Tree:
        blank = jax.tree.map(lambda leaf: jnp.zeros_like(leaf[:1]), inputs)
        logits, _ = self.network.apply({"params": params}, _flagged(blank, 1.0), key)
        return jnp.asarray(logits)[0]

    def reward(self, state: Tree, batch: Experience) -> jax.Array:
        logit: jax.Array = self.discriminate(state["params"], self.inputs(batch))[0]
        return logit if self.unbiased else -jnp.log1p(-jax.nn.sigmoid(logit) * (1 - _EPSILON))

    def reward_after_ending(self, state: Tree, batch: Experience, rewards: jax.Array) -> jax.Array:
        if not self.unbiased:
            return jnp.zeros(())
        return jnp.asarray(self.absorbing_logit(state["params"], self.inputs(batch)))

    def loss(
        self, params: Tree, beta: jax.Array, batch: Experience, expert: Experience, key: jax.Array
    ) -> tuple[jax.Array, Metrics]:
        keys = iter(jax.random.split(key, 6))
        loss, information, metrics = jnp.zeros(()), jnp.zeros(()), {}
        for name, steps, sign in (("policy", batch, 1.0), ("expert", expert, -1.0)):
            inputs = self.inputs(steps)
            logit, mu = self.discriminate(params, inputs, next(keys))
            # Each termination adds one visit to the absorbing state.
            visits = steps.terminated.mean() * self.unbiased
            absorbed = jax.nn.softplus(sign * self.absorbing_logit(params, inputs, next(keys)))
            loss += (jax.nn.softplus(sign * logit).mean() + visits * absorbed) / (1 + visits)
            information += 0.5 * jnp.square(mu).sum(-1).mean()
            metrics[f"{name}_estimate"] = jax.nn.sigmoid(logit).mean()
        if self.variational:
            variance = jnp.square(params["sigma"])
            metrics["kl"] = information + (variance - jnp.log(variance) - 1).sum()
            loss += beta * (metrics["kl"] - _MOST_INFORMATION)
        between = _mix(self.inputs(batch), self.inputs(expert), next(keys))
        return loss + self.gradient_penalty * self.gradient_penalty_loss(
            params, between, next(keys)
        ), metrics

    def gradient_penalty_loss(self, params: Tree, inputs: Tree, key: jax.Array) -> jax.Array:
        slopes = jax.grad(lambda x: jax.nn.sigmoid(self.discriminate(params, x, key)[0]).sum())(
            inputs
        )
        squares = sum(jnp.square(x).reshape(len(x), -1).sum(-1) for x in jax.tree.leaves(slopes))
        return jnp.square(jnp.sqrt(squares + _EPSILON) - 1).mean()

    def update(
        self,
        state: Tree,
        batch: Experience,
        expert: Experience,
        layout: ActionLayout,
        key: jax.Array,
    ) -> tuple[Tree, Metrics]:
        beta = state["beta"]
        state, metrics = self.gradient_step(
            state, lambda own: self.loss(own, beta, batch, expert, key)
        )
        if self.variational:
            beta = jnp.maximum(beta + _BETA_RATE * (metrics["kl"] - _MOST_INFORMATION), 0.0)
        return {**state, "beta": beta}, metrics


def _flagged(inputs: Tree, is_absorbing: float) -> Tree:
    return inputs, jnp.full((len(jax.tree.leaves(inputs)[0]), 1), is_absorbing)


def _mix(first: Tree, second: Tree, key: jax.Array) -> Tree:
    """Interpolates each element by a share of its own."""
    keys = iter(jax.random.split(key, len(jax.tree.leaves(first))))
    return jax.tree.map(
        lambda a, b: b + jax.random.uniform(next(keys), a.shape) * (a - b), first, second
    )
