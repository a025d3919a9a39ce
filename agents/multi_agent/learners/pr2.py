"""Probabilistic recursive reasoning: a model of how the others answer this player's move."""

import math
from typing import Annotated, Literal

import jax
import jax.numpy as jnp

from agents.agent import register_agent
from agents.components.actions import ActionLayout
from agents.components.schedules import Schedule, value_at
from agents.errors import InputError
from agents.multi_agent.learners.joint_learner import JointLearner, SoftLearner
from agents.multi_agent.learners.parts import Batch, Nets, Observations, Part
from agents.settings import Fixed, Limit, Multiplier, Positive, Range


@register_agent("pr2")
class PR2(JointLearner):
    """PR2 (Wen et al. 2019).

        rho(b|o, a) is drawn towards exp(Q(o, a, b) / temperature)
        y = r + gamma temperature log integral_b exp(Q_target(o', mu_target(o'), b) / temperature)
        actor_loss = -temperature log sum_b exp(Q(o, mu(o), b) / temperature),  b ~ rho(.|o, a)

    With `variant` 'svgd', the published one, the model is a sampler that Stein's method draws
    towards the answers that pay this player. With 'regression' it is fitted to the newest answers,
    and has no optimism: y and the actor's loss then take a plain mean over rho. The marginal critic
    cancels out of every gradient, so it is a diagnostic.
    """

    variant: Fixed[Literal["svgd", "regression"]] = "svgd"
    temperature: Positive | Schedule = 0.1
    num_value_samples: Multiplier = 16
    num_particles: Annotated[int, Range(lambda x: x >= 2, "of 2 or more"), Limit(100_000)] = 16

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.variant == "svgd" and ActionLayout(self.others_action_space).branches:
            raise InputError(
                "Stein's method needs the other players' actions to be Boxes, but they are "
                f"{self.others_action_space}. Bind PR2.variant = 'regression'."
            )

    @property
    def parts(self) -> dict[str, Part]:
        stein = Part("oab->b", self.stein_loss)
        regression = Part("oa->b", self.regression_loss, on_recent=True)
        return {
            "opponent": stein if self.variant == "svgd" else regression,
            "critic": Part("oab->q", self.critic_loss, has_target=True),
            "marginal": Part("oa->q", self.marginal_loss),
            "actor": Part("o->a", self.actor_loss, has_target=True),
        }

    def marginal_loss(self, nets: Nets, batch: Batch, key: jax.Array, step: jax.Array) -> jax.Array:
        return self.regress(nets.q("marginal", batch.o, batch.a), nets, batch, key, step)

    def next_value(self, nets: Nets, batch: Batch, key: jax.Array, step: jax.Array) -> jax.Array:
        o, alpha, count = batch.next_o, value_at(self.temperature, step), self.num_value_samples
        if self.variant == "regression":
            return self._expected_q(nets.target, nets, o, key)
        own_key, others_key = jax.random.split(key)
        a = self.choose(nets.target, o, own_key)
        uniform = jax.random.uniform(others_key, (count, *batch.b.shape), minval=-1.0)
        q = jax.vmap(lambda b: nets.target.q("critic", o, a, b))(uniform)
        log_volume = batch.b.shape[1] * math.log(2)
        return alpha * (jax.nn.logsumexp(q / alpha, 0) - math.log(count) + log_volume)

    def actor_loss(self, nets: Nets, batch: Batch, key: jax.Array, step: jax.Array) -> jax.Array:
        if self.variant == "regression":
            return -self._expected_q(nets, nets, batch.o, key)
        own_key, others_key = jax.random.split(key)
        a, alpha = self.choose(nets, batch.o, own_key), value_at(self.temperature, step)
        answers = self.answers(nets, batch, others_key, self.num_value_samples)
        q = jax.vmap(lambda b: nets.q("critic", batch.o, a, b))(answers)
        return -alpha * jax.nn.logsumexp(q / alpha, 0)

    def answers(self, nets: Nets, batch: Batch, key: jax.Array, count: int) -> jax.Array:
        """Returns [sample, batch, dimension] answers to the replayed moves."""
        # One long batch has a faster weight gradient than `vmap` gives.
        o, a, b = jax.tree.map(lambda x: jnp.tile(x, (count, 1)), (batch.o, batch.a, batch.b))
        sampler = nets.moves("opponent", o, a, jax.random.normal(key, b.shape))
        return sampler.greedy().reshape(count, *batch.b.shape)

    def stein_loss(self, nets: Nets, batch: Batch, key: jax.Array, step: jax.Array) -> jax.Array:
        def f(x: jax.Array) -> jax.Array:
            q = nets.q("critic", batch.o, batch.a, x)
            return q.sum() / value_at(self.temperature, step) + jnp.log(1 - x**2 + 1e-6).sum()

        x, z = (self.answers(nets, batch, k, self.num_particles) for k in jax.random.split(key))
        x, still = jax.lax.stop_gradient((x, z))
        direction = jax.vmap(stein_direction, 1, 1)(x, jax.vmap(jax.grad(f))(x), still)
        return -(direction * z).sum((0, 2))

    def regression_loss(
        self, nets: Nets, batch: Batch, key: jax.Array, step: jax.Array
    ) -> jax.Array:
        return ((nets.moves("opponent", batch.o, batch.a).pick(key) - batch.b) ** 2).mean(-1)

    def _expected_q(self, own: Nets, model: Nets, o: Observations, key: jax.Array) -> jax.Array:
        def q(key: jax.Array) -> jax.Array:
            own_key, others_key = jax.random.split(key)
            a = self.choose(own, o, own_key)
            return own.q("critic", o, a, model.moves("opponent", o, a).pick(others_key))

        return jax.vmap(q)(jax.random.split(key, self.num_value_samples)).mean(0)


def stein_direction(x: jax.Array, slope: jax.Array, z: jax.Array) -> jax.Array:
    """Returns where to move each particle `z`, from others at `x` (Liu and Wang 2016).

    `slope` is the gradient of the wanted log-density at `x`. All three are [particle, dimension].
    """
    distance = ((x[:, None] - z) ** 2).sum(-1)
    h = jnp.maximum(_median(distance.ravel()) / math.log(len(x)), 1e-3)
    kappa = jnp.exp(-distance / h).T
    return (kappa @ (slope - 2 * x / h) + 2 * z / h * (kappa @ jnp.ones_like(x))) / len(x)


def _median(values: jax.Array) -> jax.Array:
    """Finds the middle two of values of 0 or more bit by bit, since a CPU sorts very slowly."""
    bits = jax.lax.bitcast_convert_type(values.astype(jnp.float32), jnp.int32)
    ranks = jnp.array([(len(values) - 1) // 2, len(values) // 2])

    def refine(index: jax.Array, found: jax.Array) -> jax.Array:
        higher = found | 1 << (30 - jnp.int32(index))
        return jnp.where((bits < higher[:, None]).sum(-1) <= ranks, higher, found)

    middle = jax.lax.fori_loop(0, 31, refine, jnp.zeros(2, jnp.int32))
    return jax.lax.bitcast_convert_type(middle, jnp.float32).mean()


@register_agent("pr2_soft")
class PR2Soft(SoftLearner):
    """A maximum-entropy form of PR2 (Wen et al. 2019).

        a ~ pi(.|o),  b ~ rho(.|o, a),  D = log rho(b|o, a) - log prior(b|o, a)
        y = r + gamma (Q_target(o', a', b') - temperature log pi(a'|o') - D')
        opponent_loss = D - Q(o, a, b)
        actor_loss = temperature log pi(a|o) - Q(o, a, b)

    It has no published results.
    """

    @property
    def parts(self) -> dict[str, Part]:
        return {
            "prior": Part("oa->b", self.prior_loss, on_recent=True),
            "opponent": Part("oa->b", self.opponent_loss),
            "critic": Part("oab->q", self.critic_loss, has_target=True),
            "actor": Part("o->a", self.actor_loss),
        }

    def imagine(self, nets: Nets, o: Observations, key: jax.Array) -> tuple[jax.Array, ...]:
        """Returns a move, the answer to it, the move's log-density, and the model's divergence."""
        own_key, others_key = jax.random.split(key)
        pi = nets.moves("actor", o)
        a = pi.draw(own_key)
        rho, prior = (nets.moves(name, o, a.move) for name in ("opponent", "prior"))
        b = rho.draw(others_key)
        return a.move, b.move, pi.log_density(a), rho.log_density(b) - prior.log_density(b)

    def prior_loss(self, nets: Nets, batch: Batch, key: jax.Array, step: jax.Array) -> jax.Array:
        return -nets.moves("prior", batch.o, batch.a).log_likelihood(batch.b)

    def opponent_loss(self, nets: Nets, batch: Batch, key: jax.Array, step: jax.Array) -> jax.Array:
        a, b, _, divergence = self.imagine(nets, batch.o, key)
        return divergence - nets.q("critic", batch.o, a, b)

    def next_value(self, nets: Nets, batch: Batch, key: jax.Array, step: jax.Array) -> jax.Array:
        a, b, log_pi, divergence = self.imagine(nets, batch.next_o, key)
        q = nets.target.q("critic", batch.next_o, a, b)
        return q - value_at(self.temperature, step) * log_pi - divergence

    def actor_loss(self, nets: Nets, batch: Batch, key: jax.Array, step: jax.Array) -> jax.Array:
        a, b, log_pi, _ = self.imagine(nets, batch.o, key)
        return value_at(self.temperature, step) * log_pi - nets.q("critic", batch.o, a, b)
