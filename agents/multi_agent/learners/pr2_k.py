"""Level-k reasoning: my answer to their answer to my answer, down to a prior at level 0."""

import math
from typing import Annotated, NamedTuple

import jax
import jax.numpy as jnp

from agents.agent import register_agent
from agents.components.schedules import value_at
from agents.multi_agent.learners.joint_learner import SoftLearner
from agents.multi_agent.learners.parts import Batch, Nets, Observations, Part
from agents.settings import Count, Limit, NonNegative


class Reasoning(NamedTuple):
    """A chain's last move, its log-density, and by how much each level trails the one two below."""

    move: jax.Array
    log_pi: jax.Array
    regret: jax.Array


@register_agent("pr2_k")
class PR2K(SoftLearner):
    """PR2-K, or GR2 (Wen et al. 2020).

        a = the last move of a chain of k answers,  b ~ rho(.|o, a)
        y = r + gamma (Q_target(o', a', b') - temperature log pi(a') - log rho(b'))
        opponent_loss = log rho(b) - log prior(b) - Q(o, a, b)
        actor_loss = temperature log pi(a) - Q(o, a, b) + each level's regret to the one two below

    With `mu` 0 it reasons to the depth `k`. Otherwise each move draws its depth, from 1 to `k`,
    from a Poisson distribution of that rate, and a greedy move takes the likeliest.
    """

    k: Annotated[Count, Limit(16)] = 2
    mu: NonNegative = 0.0

    @property
    def parts(self) -> dict[str, Part]:
        return {
            "own_prior": Part("o->a", self.own_prior_loss, on_recent=True),
            "prior": Part("o->b", self.prior_loss, on_recent=True),
            "opponent": Part("oa->b", self.opponent_loss),
            "critic": Part("oab->q", self.critic_loss, has_target=True),
            "actor": Part("ob->a", self.actor_loss),
        }

    @property
    def depth_weights(self) -> list[float]:
        weights = [self.mu**j / math.factorial(j) for j in range(1, self.k + 1)]
        return [weight / sum(weights) for weight in weights]

    def chain(self, nets: Nets, o: Observations, depth: int, key: jax.Array | None) -> Reasoning:
        first_key, last_key = (None, None) if key is None else jax.random.split(key)
        x = [nets.moves("prior" if depth % 2 else "own_prior", o).pick(first_key)]
        for level in range(1, depth):
            if (depth - level) % 2:
                x.append(jax.lax.stop_gradient(nets.moves("opponent", o, x[-1]).greedy()))
            else:
                x.append(nets.moves("actor", o, x[-1]).greedy())
        pi, zero = nets.moves("actor", o, x[-1]), jnp.zeros(len(x[0]))
        if last_key is None:
            return Reasoning(pi.greedy(), zero, zero)
        last = pi.draw(last_key)
        x.append(last.move)
        regrets = (
            nets.q("critic", o, x[j - 2], x[j - 1]) - nets.q("critic", o, x[j], x[j - 1])
            for j in range(depth, 1, -2)
        )
        return Reasoning(last.move, pi.log_density(last), sum(regrets, zero))

    def reason(self, nets: Nets, o: Observations, key: jax.Array | None) -> Reasoning:
        if not self.mu:
            return self.chain(nets, o, self.k, key)
        weights = self.depth_weights
        if key is None:
            return self.chain(nets, o, 1 + weights.index(max(weights)), key)
        depth_key, key = jax.random.split(key)
        rows = jnp.arange(len(o.features))
        drawn = jax.random.choice(depth_key, self.k, rows.shape, p=jnp.array(weights))
        chains = [self.chain(nets, o, depth, key) for depth in range(1, self.k + 1)]
        return Reasoning(*(jnp.stack(each)[drawn, rows] for each in zip(*chains, strict=True)))

    def choose(self, nets: Nets, o: Observations, key: jax.Array | None) -> jax.Array:
        return self.reason(nets, o, key).move

    def own_prior_loss(
        self, nets: Nets, batch: Batch, key: jax.Array, step: jax.Array
    ) -> jax.Array:
        return -nets.moves("own_prior", batch.o).log_likelihood(batch.a)

    def opponent_loss(self, nets: Nets, batch: Batch, key: jax.Array, step: jax.Array) -> jax.Array:
        o, (own_key, others_key) = batch.o, jax.random.split(key)
        a = jax.lax.stop_gradient(self.choose(nets, o, own_key))
        rho = nets.moves("opponent", o, a)
        b = rho.draw(others_key)
        divergence = rho.log_density(b) - nets.moves("prior", o).log_density(b)
        return divergence - nets.q("critic", o, a, b.move)

    def next_value(self, nets: Nets, batch: Batch, key: jax.Array, step: jax.Array) -> jax.Array:
        o, (own_key, others_key) = batch.next_o, jax.random.split(key)
        a, log_pi, _ = self.reason(nets, o, own_key)
        rho = nets.moves("opponent", o, a)
        b = rho.draw(others_key)
        q = nets.target.q("critic", o, a, b.move)
        return q - value_at(self.temperature, step) * log_pi - rho.log_density(b)

    def actor_loss(self, nets: Nets, batch: Batch, key: jax.Array, step: jax.Array) -> jax.Array:
        o, (own_key, others_key) = batch.o, jax.random.split(key)
        a, log_pi, regret = self.reason(nets, o, own_key)
        q = nets.q("critic", o, a, nets.moves("opponent", o, a).pick(others_key))
        return value_at(self.temperature, step) * log_pi - q + regret
