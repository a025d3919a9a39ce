"""PR2 with Gaussian heads, and a prior that holds the model near what the others really do."""

import jax

from agents.agent import register_agent
from agents.components.schedules import value_at
from agents.multi_agent.learners.nets import Nets, Seen
from agents.multi_agent.learners.parts import Batch, Part
from agents.multi_agent.learners.soft import SoftLearner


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

    def imagine(self, nets: Nets, o: Seen, key: jax.Array) -> tuple[jax.Array, ...]:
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
