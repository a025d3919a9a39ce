"""An optimistic model of the other players, held near what they really do, and an answer to it."""

import jax

from agents.agent import register_agent
from agents.components.schedules import value_at
from agents.multi_agent.learners.joint_learner import SoftLearner
from agents.multi_agent.learners.parts import Batch, Nets, Observations, Part
from agents.settings import NonNegative


@register_agent("rommeo")
class ROMMEO(SoftLearner):
    """ROMMEO (Tian et al. 2019), for cooperative games.

        b ~ rho(.|o),  a ~ pi(.|o, b),  D = log rho(b|o) - log prior(b|o)
        y = r + gamma (Q_target(o', a', b') - temperature log pi(a'|o', b') - D')
        actor_loss = temperature log pi(a|o, b) - Q(o, a, b)
        opponent_loss = D + actor_loss

    `uniform` makes the prior flat. `custom_b` overrides that, and weighs the policy's entropy by
    `bi`, in place of the temperature, and the model's divergence by `bj`.
    """

    uniform: bool = False
    custom_b: bool = False
    bi: NonNegative = 1.0
    bj: NonNegative = 1.0

    @property
    def parts(self) -> dict[str, Part]:
        return {
            "prior": Part("o->b", self.prior_loss, on_recent=True),
            "opponent": Part("o->b", self.opponent_loss),
            "critic": Part("oab->q", self.critic_loss, has_target=True),
            "actor": Part("ob->a", self.actor_loss),
        }

    def choose(self, nets: Nets, o: Observations, key: jax.Array | None) -> jax.Array:
        own_key, others_key = (None, None) if key is None else jax.random.split(key)
        return nets.moves("actor", o, nets.moves("opponent", o).pick(others_key)).pick(own_key)

    def imagine(
        self, nets: Nets, o: Observations, key: jax.Array, step: jax.Array
    ) -> tuple[jax.Array, ...]:
        """Returns a move, what it answers, and the weighted costs of the policy and the model."""
        own_key, others_key = jax.random.split(key)
        rho = nets.moves("opponent", o)
        b = rho.draw(others_key)
        pi = nets.moves("actor", o, b.move)
        a = pi.draw(own_key)
        divergence = rho.log_density(b)
        if self.custom_b or not self.uniform:
            divergence -= nets.moves("prior", o).log_density(b)
        bi, bj = (self.bi, self.bj) if self.custom_b else (value_at(self.temperature, step), 1.0)
        return a.move, b.move, bi * pi.log_density(a), bj * divergence

    def opponent_loss(self, nets: Nets, batch: Batch, key: jax.Array, step: jax.Array) -> jax.Array:
        a, b, policy_cost, model_cost = self.imagine(nets, batch.o, key, step)
        return model_cost - nets.q("critic", batch.o, a, b) + policy_cost

    def next_value(self, nets: Nets, batch: Batch, key: jax.Array, step: jax.Array) -> jax.Array:
        a, b, policy_cost, model_cost = self.imagine(nets, batch.next_o, key, step)
        return nets.target.q("critic", batch.next_o, a, b) - policy_cost - model_cost

    def actor_loss(self, nets: Nets, batch: Batch, key: jax.Array, step: jax.Array) -> jax.Array:
        a, b, policy_cost, _ = self.imagine(nets, batch.o, key, step)
        return policy_cost - nets.q("critic", batch.o, a, b)
